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
    """The same in every process, so that it can be stored."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def sorted_ids(ids: Iterable[Id]) -> list[Id]:
    return sorted(set(ids), key=lambda one: (isinstance(one, str), one))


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
        """`chosen` is a mask, or a list of places."""
        ids = [self.ids[place] for place in np.arange(len(self.ids))[chosen]]
        return Samples(self.task, ids, *(array[chosen] for array in self._arrays))

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self.keys, self.prompts, self.questions, self.values, self.sizes

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        """In the order of their keys. Of an id that several parts have, the first counts."""
        arrays: list[Any] = [np.concatenate(same) for same in zip(*(part._arrays for part in parts), strict=True)]
        whole = cls(parts[0].task, [one for part in parts for one in part.ids], *arrays)
        return whole.take(np.unique(whole.keys, return_index=True)[1])

    def evaluate(self, formula: Formula) -> tuple[float, float]:
        """The score of the finite samples, and how much it moves when their mean moves by 1."""
        if not (finite := np.isfinite(self.values)).any():
            return math.nan, 1.0
        mean, size = float(self.values[finite].mean()), float(self.sizes[finite].mean()) or 1.0
        if formula == "perplexity":
            perplexity = math.exp(min(mean / size, 600))
            return perplexity, perplexity / size
        slope = {"mean": 1.0, "percent": 100.0, "bits": 1 / (size * math.log(2))}[formula]
        return slope * mean, slope

    def noise(self) -> tuple[float | None, int]:
        """The standard error of the mean, with each question as one draw, and the number of questions."""
        finite = np.isfinite(self.values)
        values, question = self.values[finite], np.unique(self.questions[finite], return_inverse=True)[1]
        if (count := int(question.max(initial=-1)) + 1) < 2:
            return None, count
        residuals = np.bincount(question, values - values.mean())
        return math.sqrt(count / (count - 1) * float(residuals @ residuals)) / len(values), count


class Score(Struct, frozen=True):
    value: int | float
    stderr: float | None = None
    n: int | None = None
    is_lower: bool | None = None  # where the harness says so
    samples: Samples | None = None
    formula: Formula = "mean"
    members: tuple[str, ...] = ()  # the metrics that a harness's group is the mean of
    by_size: bool = True  # whether each member weighs as much as it has samples


class Scores(Struct):
    metrics: dict[str, Score] = {}
    findings: list[Finding] = []
    # By task or metric: a digest of dozens of distinct losses, which no two models would share.
    loss_digests: dict[str, str] = {}

    @property
    def items(self) -> Items:
        found: dict[str, set[Id]] = {}
        for score in self.metrics.values():
            if score.samples:
                found.setdefault(score.samples.task, set()).update(score.samples.ids)
        return {task: sorted_ids(ids) for task, ids in found.items()}

    def named(self, evaluation: str) -> "Scores":
        """As a named evaluation's, whose metrics are `NAME/...`."""
        metrics = {
            f"{evaluation}/{name}": replace(score, members=tuple(f"{evaluation}/{one}" for one in score.members))
            for name, score in self.metrics.items()
        }
        return replace(self, metrics=metrics)


def from_samples(samples: Samples, formula: Formula = "mean", is_lower: bool | None = None) -> Score:
    (value, slope), (stderr, count) = samples.evaluate(formula), samples.noise()
    return Score(value, stderr and stderr * slope, count, is_lower, samples, formula)


def member_weights(members: Sequence[Score], by_size: bool) -> list[float]:
    sizes = [len(one.samples.ids) if one.samples else one.n or 1 for one in members] if by_size else [1] * len(members)
    return [size / sum(sizes) for size in sizes]


def group_of(names: Sequence[str], metrics: dict[str, Score], by_size: bool) -> Score:
    members = [metrics[name] for name in names]
    weighted = list(zip(member_weights(members, by_size), members, strict=True))
    errors = [weight * one.stderr for weight, one in weighted if one.stderr is not None]
    return Score(
        sum(weight * one.value for weight, one in weighted),
        math.hypot(*errors) if len(errors) == len(members) else None,
        sum(one.n or 0 for one in members) or None,
        members[0].is_lower,
        members=tuple(names),
        by_size=by_size,
    )


def join_parts(parts: Sequence[Scores]) -> Scores:
    """The scores of a race's rounds as one. Only those that follow from samples can be put together."""
    whole = Scores(findings=list(dict.fromkeys(one for part in parts for one in part.findings)))
    for number, part in enumerate(parts):
        whole.loss_digests |= {f"{name}, round {number + 1}": digest for name, digest in part.loss_digests.items()}
    names = dict.fromkeys(name for part in parts for name in part.metrics)
    by_name = {name: [part.metrics[name] for part in parts if name in part.metrics] for name in names}
    for name, scores in by_name.items():
        if pieces := [score.samples for score in scores if score.samples]:
            # A round with no right answer does not show that its score is in per cent.
            formula: Formula = next((score.formula for score in scores if score.formula != "mean"), "mean")
            if len(pieces) == len(scores):
                whole.metrics[name] = from_samples(Samples.joined(pieces), formula, scores[0].is_lower)
    groups = {name: max(scores, key=lambda one: len(one.members)).members for name, scores in by_name.items()}
    while ready := [name for name, members in groups.items() if members and whole.metrics.keys() >= set(members)]:
        for name in ready:
            whole.metrics[name] = group_of(groups.pop(name), whole.metrics, all(one.by_size for one in by_name[name]))
    if lost := [name for name in by_name if name not in whole.metrics and not is_about_noise(name, names)]:
        message = f"{', '.join(lost[:5])} cannot be put together from a race's rounds, being no mean of samples"
        whole.findings.append(finding("metric-left-out", message, "sweep this checkpoint with --redo, and no --race"))
    return whole


def is_about_noise(name: str, metrics: Iterable[str]) -> bool:
    """Whether this number of a metrics.json is a standard error or a count. It has a column, but no best row."""
    measured, _, suffix = name.rpartition("_")
    return name.rpartition("/")[2] == "n" or (suffix in ("stderr", "n") and measured in metrics)
