"""Scores and samples in the plain form that every reader gives, and that all else reads."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from peft_materialize.common.findings import Finding, finding

Id = int | str
Items = dict[str, list[Id]]  # by task
Floats = NDArray[np.floating[Any]]
Hashes = NDArray[np.uint64]
# How a score follows from its samples. For the last two, each sample is a loss in nats over its `sizes` words or bytes.
Formula = Literal["mean", "percent", "perplexity", "bits"]


def hash_of(*parts: object) -> int:
    """Return a 64-bit hash that is the same in every process, so that it can be stored."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def sorted_ids(ids: Iterable[Id]) -> list[Id]:
    """Return the distinct ids, the numbers first."""
    return sorted(set(ids), key=lambda item: (isinstance(item, str), item))


class Samples(Struct, frozen=True, eq=False):
    """One metric's values, with an entry in each array for each id."""

    task: str
    ids: list[Id]
    keys: Hashes  # of the task and the id
    prompts: Hashes  # two rows are paired only if these agree
    questions: Hashes  # shared by the tries of one question
    values: Floats  # NaN for one that has no score
    sizes: Floats

    def take(self, chosen: NDArray[Any]) -> "Samples":
        """Return the samples that a mask or a list of positions chooses."""
        ids = [self.ids[place] for place in np.arange(len(self.ids))[chosen]]
        return Samples(self.task, ids, *(array[chosen] for array in self._arrays))

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self.keys, self.prompts, self.questions, self.values, self.sizes

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        """Concatenate samples in the order of their keys. If several parts have an id, the first one wins."""
        arrays: list[Any] = [np.concatenate(same) for same in zip(*(part._arrays for part in parts), strict=True)]
        whole = cls(parts[0].task, [item for part in parts for item in part.ids], *arrays)
        return whole.take(np.unique(whole.keys, return_index=True)[1])

    def evaluate(self, formula: Formula) -> tuple[float, float]:
        """The score of the finite samples, and how much it moves when their mean moves by 1."""
        if not (finite := np.isfinite(self.values)).any():
            return math.nan, 1.0
        mean = float(self.values[finite].mean())
        size = float(self.sizes[finite].mean()) or 1.0
        if formula == "perplexity":
            perplexity = math.exp(min(mean / size, 600))
            return perplexity, perplexity / size
        slope = {"mean": 1.0, "percent": 100.0, "bits": 1 / (size * math.log(2))}[formula]
        return slope * mean, slope

    def noise(self) -> tuple[float | None, int]:
        """The standard error of the mean, with each question as one draw, and the number of questions."""
        finite = np.isfinite(self.values)
        values = self.values[finite]
        question = np.unique(self.questions[finite], return_inverse=True)[1]
        if (count := int(question.max(initial=-1)) + 1) < 2:
            return None, count
        residuals = np.bincount(question, values - values.mean())
        return math.sqrt(count / (count - 1) * float(residuals @ residuals)) / len(values), count


class Score(Struct, frozen=True):
    """One row's value on one metric, with its samples if they are known."""

    value: int | float
    stderr: float | None = None
    n: int | None = None
    is_lower: bool | None = None  # where the harness says so
    samples: Samples | None = None
    formula: Formula = "mean"
    members: tuple[str, ...] = ()  # the metrics that a harness's group is the mean of
    by_size: bool = True  # whether each member weighs as much as it has samples


class AnswerCounts(Struct, frozen=True):
    """How many generated answers there were, and how many of them could not be right."""

    total: int = 0
    empty: int = 0
    cut_off: int | None = None  # by the token limit. None: the harness does not log why an answer ended
    token_limit: int | None = None

    def __add__(self, other: "AnswerCounts") -> "AnswerCounts":
        known = [count for count in (self.cut_off, other.cut_off) if count is not None]
        # Tasks may have different limits. The one that matters is that of the task with more lost answers.
        worse, better = sorted([self, other], key=lambda counts: -counts.lost)
        return AnswerCounts(
            self.total + other.total,
            self.empty + other.empty,
            sum(known) if known else None,
            worse.token_limit or better.token_limit,
        )

    @property
    def lost(self) -> int:
        """The least number that were empty or cut off. An answer may be both."""
        return max(self.empty, self.cut_off or 0)


class Scores(Struct):
    """All that one evaluation's files say."""

    metrics: dict[str, Score] = {}
    findings: list[Finding] = []
    # By task: a digest of dozens of distinct losses, which no two models would share.
    loss_digests: dict[str, str] = {}
    harnesses: dict[str, str] = {}  # each one's version, as in {"lm-eval": "0.4.13"}
    # By task: the settings that decide what is asked, as in {"version": "3.0", "num_fewshot": "5"}.
    tasks: dict[str, dict[str, str]] = {}
    answers: AnswerCounts | None = None  # None: no generated answer was logged

    @property
    def items(self) -> Items:
        """The ids of all samples, by task."""
        found: dict[str, set[Id]] = {}
        for score in self.metrics.values():
            if score.samples:
                found.setdefault(score.samples.task, set()).update(score.samples.ids)
        return {task: sorted_ids(ids) for task, ids in found.items()}

    def named(self, evaluation: str) -> "Scores":
        """Return these scores as those of a named evaluation, whose metrics are `NAME/...`."""
        metrics = {
            f"{evaluation}/{name}": replace(score, members=tuple(f"{evaluation}/{member}" for member in score.members))
            for name, score in self.metrics.items()
        }
        return replace(self, metrics=metrics)


def from_samples(samples: Samples, formula: Formula = "mean", is_lower: bool | None = None) -> Score:
    """Return the score that these samples give, with its standard error."""
    value, slope = samples.evaluate(formula)
    stderr, count = samples.noise()
    return Score(value, stderr and stderr * slope, count, is_lower, samples, formula)


def member_weights(members: Sequence[Score], by_size: bool) -> list[float]:
    """Return each member's share in a group's mean."""
    if not by_size:
        return [1 / len(members)] * len(members)
    sizes = [len(member.samples.ids) if member.samples else member.n or 1 for member in members]
    return [size / sum(sizes) for size in sizes]


def group_of(names: Sequence[str], metrics: dict[str, Score], by_size: bool) -> Score:
    """Return the score of a harness's group, which is the mean of the named metrics."""
    members = [metrics[name] for name in names]
    weighted = list(zip(member_weights(members, by_size), members, strict=True))
    errors = [weight * member.stderr for weight, member in weighted if member.stderr is not None]
    return Score(
        sum(weight * member.value for weight, member in weighted),
        math.hypot(*errors) if len(errors) == len(members) else None,
        sum(member.n or 0 for member in members) or None,
        members[0].is_lower,
        members=tuple(names),
        by_size=by_size,
    )


def join_parts(parts: Sequence[Scores]) -> Scores:
    """Join the scores of a race's rounds. Only those that follow from samples can be put together."""
    whole = Scores(findings=list(dict.fromkeys(found for part in parts for found in part.findings)))
    counted = [part.answers for part in parts if part.answers]
    whole.answers = sum(counted, AnswerCounts()) if counted else None
    for number, part in enumerate(parts):
        whole.harnesses |= part.harnesses
        whole.tasks |= part.tasks
        whole.loss_digests |= {f"{name}, round {number + 1}": digest for name, digest in part.loss_digests.items()}
    names = dict.fromkeys(name for part in parts for name in part.metrics)
    by_name = {name: [part.metrics[name] for part in parts if name in part.metrics] for name in names}
    for name, scores in by_name.items():
        if pieces := [score.samples for score in scores if score.samples]:
            # A round with no right answer does not show that its score is in per cent.
            formula: Formula = next((score.formula for score in scores if score.formula != "mean"), "mean")
            if len(pieces) == len(scores):
                whole.metrics[name] = from_samples(Samples.joined(pieces), formula, scores[0].is_lower)
    groups = {name: max(scores, key=lambda score: len(score.members)).members for name, scores in by_name.items()}
    while ready := [name for name, members in groups.items() if members and whole.metrics.keys() >= set(members)]:
        for name in ready:
            by_size = all(score.by_size for score in by_name[name])
            whole.metrics[name] = group_of(groups.pop(name), whole.metrics, by_size)
    if lost := [name for name in by_name if name not in whole.metrics and not is_about_noise(name, names)]:
        message = f"{', '.join(lost[:5])} cannot be put together from a race's rounds, being no mean of samples"
        whole.findings.append(finding("metric-left-out", message, "sweep this checkpoint with --redo, and no --race"))
    return whole


def missing_items(asked: Items, scores: Scores) -> Finding | None:
    """Return a finding if a race's round has no sample for some of the ids that it was asked for.

    A sample that is there with a null score is not missing. It counts as the worst, as it does in a full sweep.
    """
    # {items} is one list for all of a command's tasks, so an id may come back under any of them.
    wanted = {item for ids in asked.values() for item in ids}
    returned = {item for ids in scores.items.values() for item in ids}
    missing = sorted_ids(wanted - returned)
    if not missing:
        return None
    message = (
        f"the command was given {len(wanted)} ids, and returned no sample for {len(missing)}, such as {missing[0]}"
    )
    return finding("items-missing", message)


def is_about_noise(name: str, metrics: Iterable[str]) -> bool:
    """Whether this number of a metrics.json is a standard error or a count. It has a column, but no best row."""
    measured, _, suffix = name.rpartition("_")
    return name.rpartition("/")[2] == "n" or (suffix in ("stderr", "n") and measured in metrics)


def count_items(items: Items) -> int:
    """Return the number of items over all tasks."""
    return sum(map(len, items.values()))
