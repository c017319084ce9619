"""Whether two evaluations asked the same questions, going by what their harness logged."""

import numpy as np

from peft_materialize.evaluate.results.scores import Samples, Scores


def harness_difference(ours: Scores, theirs: Scores) -> str | None:
    """Say which harness had another version in `ours` than in `theirs`, or return None."""
    for harness, version in ours.harnesses.items():
        other_version = theirs.harnesses.get(harness, version)
        if other_version != version:
            return f"it ran {harness} {version}, not {other_version}"
    return None


def question_difference(ours: Scores, theirs: Scores) -> str | None:
    """Say how the questions of `ours` differ from those of `theirs`, or return None.

    Only the tasks and ids that both have are compared, so either may be one round of a race.
    """
    for task, settings in ours.tasks.items():
        for name, value in settings.items():
            other_value = theirs.tasks.get(task, {}).get(name, value)
            if other_value == value:
                continue
            if value.startswith("#") or other_value.startswith("#"):  # the digest of a long setting
                return f"its task {task} had another {name}"
            return f"its task {task} had {name} {value}, not {other_value}"
    for metric, score in ours.metrics.items():
        other = theirs.metrics.get(metric)
        if score.samples and other and other.samples:
            count = _count_other_prompts(score.samples, other.samples)
            if count:
                return f"{count} of its questions in {score.samples.task or metric} had another prompt or target"
    return None


def _count_other_prompts(ours: Samples, theirs: Samples) -> int:
    """A sample that failed may have been logged without its prompt, so only scored ones count."""
    _, here, there = np.intersect1d(ours.keys, theirs.keys, assume_unique=True, return_indices=True)
    is_scored = ~np.isnan(ours.values[here]) & ~np.isnan(theirs.values[there])
    is_logged = (ours.prompts[here] != 0) & (theirs.prompts[there] != 0)
    return int(((ours.prompts[here] != theirs.prompts[there]) & is_scored & is_logged).sum())
