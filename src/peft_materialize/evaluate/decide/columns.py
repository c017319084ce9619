"""One metric across the rows, lined up question by question so that rows can be compared in pairs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from peft_materialize.evaluate.results.directions import Directions, lower_by_name
from peft_materialize.evaluate.results.scores import Floats, Hashes, Samples, Score, member_weights


@dataclass(frozen=True, eq=False)
class Paired:
    """A value for each question, in the metric's unit. Their mean moves as the score does."""

    family: object  # equal for the rows that had the same samples
    questions: Hashes
    values: Floats  # NaN where a base has no score


@dataclass(frozen=True)
class Measurement:
    value: float
    stderr: float | None = None
    n: int | None = None
    paired: Paired | None = None
    penalty: float = 0.0  # what its missing samples, and undoing the command's rounding, add to the value
    missing: int = 0  # samples that other rows have
    diverged: bool = False  # a sample is infinitely bad, and so is its true mean

    @property
    def adjusted(self) -> float:
        """What rows are ranked by."""
        return self.value + self.penalty


@dataclass(frozen=True)
class Column:
    name: str
    is_lower: bool | None  # None: nobody has said
    rows: dict[str, Measurement]

    @property
    def sign(self) -> int:
        return -1 if self.is_lower else 1

    def ranked(self, names: Collection[str]) -> list[str]:
        """The best first. Of equal ones, the earlier."""
        scored = [name for name in names if name in self.rows]
        return sorted(
            scored, key=lambda name: (self.rows[name].diverged, -self.sign * round(self.rows[name].adjusted, 12))
        )


def _belongs_with(samples: Samples, largest: Samples) -> bool:
    """Whether at least half of its ids are the other's, with the same prompts."""
    if np.array_equal(samples.keys, largest.keys):
        ours = theirs = np.arange(len(samples.keys))
    else:
        _, ours, theirs = np.intersect1d(samples.keys, largest.keys, assume_unique=True, return_indices=True)
    is_scored = ~np.isnan(samples.values[ours]) & ~np.isnan(largest.values[theirs])
    is_same = samples.prompts[ours] == largest.prompts[theirs]
    return 2 * len(ours) >= len(samples.keys) and bool(is_same[is_scored].all())


def _families(samples: Mapping[str, Samples]) -> list[list[str]]:
    families: list[list[str]] = []
    for name in sorted(samples, key=lambda name: -len(samples[name].keys)):
        if family := next((one for one in families if _belongs_with(samples[name], samples[one[0]])), None):
            family.append(name)
        else:
            families.append([name])
    return families


def _lined_up(
    scores: Mapping[str, Score], samples: Mapping[str, Samples], is_lower: bool, bases: Collection[str], worst: float
) -> dict[str, Measurement]:
    """A checkpoint's missing sample counts as the `worst`. A base's is left out, so that it helps no checkpoint."""
    keys, first = np.unique(np.concatenate([one.keys for one in samples.values()]), return_index=True)
    grid, is_listed = np.full((len(samples), len(keys)), math.nan), np.zeros((len(samples), len(keys)), bool)
    for row, one in enumerate(samples.values()):
        places = np.searchsorted(keys, one.keys)
        grid[row, places], is_listed[row, places] = one.values, True
    counts = np.isfinite(grid).any(axis=0)  # a sample that no row could score says nothing about any
    question_keys = np.concatenate([one.questions for one in samples.values()])[first][counts]
    questions, question = np.unique(question_keys, return_inverse=True)
    leader = next(iter(samples))
    unit = samples[leader].evaluate(scores[leader].formula)[1] * len(questions) / max(1, len(question))
    measured = {}
    for (name, one), values, listed in zip(samples.items(), grid[:, counts], is_listed[:, counts], strict=True):
        score, is_finite = scores[name], np.isfinite(values)
        exact, slope = one.evaluate(score.formula)
        filled = np.where(is_finite, values, math.nan if name in bases else worst)
        moved = float(np.nanmean(filled) - values[is_finite].mean())
        measured[name] = Measurement(
            score.value,
            score.stderr,
            score.n,
            Paired(
                hash(keys.tobytes() + samples[leader].prompts.tobytes()),
                questions,
                unit * np.bincount(question, filled),
            ),
            penalty=exact + slope * moved - score.value,
            missing=int((~listed).sum()),
            diverged=bool((values == (math.inf if is_lower else -math.inf)).any()),
        )
    return measured


def _weighted_sum(parts: list[tuple[float, Measurement]]) -> Measurement:
    """Metrics on the same questions move together, so their values are added up question by question."""
    value = sum(weight * one.value for weight, one in parts)
    errors = [abs(weight) * one.stderr for weight, one in parts if one.stderr is not None]
    whole = Measurement(
        value,
        sum(errors) if len(errors) == len(parts) else None,  # the most that it can be
        penalty=sum(weight * one.penalty for weight, one in parts),
        missing=sum(one.missing for _, one in parts),
        diverged=any(one.diverged for _, one in parts),
    )
    pairs = [(weight, one.paired) for weight, one in parts if one.paired]
    if len(pairs) < len(parts):
        return whole
    questions, question = np.unique(np.concatenate([one.questions for _, one in pairs]), return_inverse=True)
    shares = [weight * one.values * (len(questions) / len(one.questions)) for weight, one in pairs]
    values: Floats = np.asarray(np.bincount(question, np.concatenate(shares)), float)
    known = values[~np.isnan(values)]
    stderr = math.hypot(*errors) if len(question) == len(questions) else None  # no question is shared
    if stderr is None or len(errors) < len(parts):
        stderr = float(known.std(ddof=1)) / math.sqrt(len(known)) if len(known) > 1 else None
    paired = Paired(tuple(one.family for _, one in pairs), questions, values)
    return replace(whole, stderr=stderr, n=len(questions), paired=paired)


class Columns:
    """The metrics of some rows. Each is lined up on first use."""

    def __init__(
        self, rows: Mapping[str, Mapping[str, Score]], bases: Collection[str], *directions: Directions
    ) -> None:
        """The first of `directions` that names a metric counts."""
        self._bases, self._directions = bases, directions
        self._made: dict[str, Column] = {}
        self.scores: dict[str, dict[str, Score]] = {}  # by metric, then by row
        for row, scores in rows.items():
            for metric, score in scores.items():
                self.scores.setdefault(metric, {})[row] = score

    def is_lower(self, metric: str) -> bool | None:
        said = [one.is_lower(metric) for one in self._directions] + [
            one.is_lower for one in self.scores[metric].values()
        ]
        return next((one for one in said if one is not None), lower_by_name(metric))

    def typical(self, metric: str) -> Score:
        """The row's score that says most about the metric."""
        return max(self.scores[metric].values(), key=lambda score: (len(score.members), score.n or 0))

    def members(self, metric: str) -> dict[str, float]:
        """Those of a harness's group, with their weights. Empty for any other metric."""
        group = self.typical(metric)
        if not group.members or not self.scores.keys() >= set(group.members):
            return {}
        return dict(
            zip(group.members, member_weights(list(map(self.typical, group.members)), group.by_size), strict=True)
        )

    def __getitem__(self, metric: str) -> Column:
        if metric not in self._made:
            self._made[metric] = self._measure(metric)
        return self._made[metric]

    def _measure(self, metric: str) -> Column:
        scores, is_lower = self.scores[metric], self.is_lower(metric)
        rows = {name: Measurement(score.value, score.stderr, score.n) for name, score in scores.items()}
        samples = {name: score.samples for name, score in scores.items() if score.samples}
        if is_lower is not None and samples:
            values = np.concatenate([one.values for one in samples.values()])
            worst = float(values[np.isfinite(values)].max() if is_lower else values[np.isfinite(values)].min())
            for family in _families(samples):
                rows |= _lined_up(scores, {name: samples[name] for name in family}, is_lower, self._bases, worst)
        elif members := self.members(metric):
            for name, one in self.combined(metric, members, is_lower).rows.items():
                if name in rows and one.paired:
                    rows[name] = replace(one, value=rows[name].value, stderr=rows[name].stderr)
                    rows[name] = replace(rows[name], penalty=one.adjusted - rows[name].value)
        return Column(metric, is_lower, rows)

    def combined(self, name: str, weights: Mapping[str, float], is_lower: bool | None) -> Column:
        """The weighted sum of some metrics, for the rows that have them all."""
        parts = [(weight, self[metric].rows) for metric, weight in weights.items()]
        complete = [row for row in parts[0][1] if all(row in rows for _, rows in parts)]
        if len(parts) == 1:
            return Column(name, is_lower, parts[0][1])
        return Column(name, is_lower, {row: _weighted_sum([(w, rows[row]) for w, rows in parts]) for row in complete})
