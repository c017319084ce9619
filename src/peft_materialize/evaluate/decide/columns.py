"""One metric across the rows, lined up question by question so that rows can be compared in pairs."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.results.directions import Directions, lower_by_name
from peft_materialize.evaluate.results.scores import Floats, Hashes, Samples, Score, member_weights

ScoresByRow = Mapping[str, Mapping[str, Score]]  # by row, then by metric
_NAMES_A_SHARE = re.compile(
    r"(?<![a-z])(acc|accuracy|em|f1|match|pass(ed)?|correct|solved|success|precision|recall|win|winrate|rate|share"
    r"|pct|percent)(?![a-z])"
)


@dataclass(frozen=True, eq=False)
class Paired:
    """A value for each question, in the metric's unit. Their mean moves as the score does."""

    sample_set_id: object  # equal for the rows that had the same samples
    questions: Hashes
    values: Floats  # NaN where a base has no score, or a race did not ask


@dataclass(frozen=True)
class Measurement:
    """One row's score on one metric."""

    value: float
    stderr: float | None = None
    n: int | None = None
    paired: Paired | None = None
    penalty: float = 0.0  # what its missing samples, and undoing the command's rounding, add to the value
    missing: int = 0  # the number of samples that it lacks, and other rows have
    diverged: bool = False  # a sample is infinitely bad, and so is its true mean

    @property
    def adjusted(self) -> float:
        """The value that rows are ranked by."""
        return self.value + self.penalty

    def right_and_wrong(self) -> list[int] | None:
        """Return the two counts, if the score and its standard error are those of a share of right answers."""
        if not self.n or self.n < 2 or self.stderr is None or not 0 <= self.adjusted <= 1:
            return None
        right = self.adjusted * self.n
        expected_stderr = math.sqrt(self.adjusted * (1 - self.adjusted) / (self.n - 1))
        if abs(right - round(right)) < 1e-6 and math.isclose(self.stderr, expected_stderr, rel_tol=1e-3):
            return [round(right), self.n - round(right)]
        return None


@dataclass(frozen=True)
class Column:
    """One metric, or a weighted sum of metrics, for each row that has it."""

    name: str
    is_lower: bool | None  # None: the direction is unknown
    rows: dict[str, Measurement]
    partial: dict[str, Measurement] = field(default_factory=dict)  # the rows that a race scored on some items only

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return -1 if self.is_lower else 1

    def ranked(self, names: Collection[str]) -> list[str]:
        """Return those of these rows that have a score, the best first. Equal ones keep their order."""
        scored = [name for name in names if name in self.rows]
        return sorted(
            scored, key=lambda name: (self.rows[name].diverged, -self.sign * round(self.rows[name].adjusted, 12))
        )


def _belongs_with(samples: Samples, largest: Samples) -> bool:
    """Whether at least half of its ids are among those of `largest`, with the same prompts."""
    if np.array_equal(samples.keys, largest.keys):
        ours = theirs = np.arange(len(samples.keys))
    else:
        _, ours, theirs = np.intersect1d(samples.keys, largest.keys, assume_unique=True, return_indices=True)
    is_scored = ~np.isnan(samples.values[ours]) & ~np.isnan(largest.values[theirs])
    is_same = samples.prompts[ours] == largest.prompts[theirs]
    return 2 * len(ours) >= len(samples.keys) and bool(is_same[is_scored].all())


def _sample_sets(samples: Mapping[str, Samples]) -> list[list[str]]:
    """Group the rows that can be compared in pairs. Each group starts with the row that has the most samples."""
    groups: list[list[str]] = []
    for name in sorted(samples, key=lambda name: -len(samples[name].keys)):
        for group in groups:
            if _belongs_with(samples[name], samples[group[0]]):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _lined_up(
    scores: Mapping[str, Score],
    samples: Mapping[str, Samples],
    is_lower: bool,
    fillers: Mapping[str, tuple[float, float]],
) -> dict[str, Measurement]:
    """Give each row a value for every question that any of them has.

    `fillers` has two values for each row: that of a sample that it lacks, and that of one that it failed to score.
    """
    keys, first = np.unique(np.concatenate([own.keys for own in samples.values()]), return_index=True)
    grid = np.full((len(samples), len(keys)), math.nan)
    is_listed = np.zeros(grid.shape, bool)
    for row, own in enumerate(samples.values()):
        places = np.searchsorted(keys, own.keys)
        grid[row, places] = own.values
        is_listed[row, places] = True
    is_informative = np.isfinite(grid).any(axis=0)  # a sample that no row could score says nothing about any
    question_keys = np.concatenate([own.questions for own in samples.values()])[first][is_informative]
    questions, question_of_sample = np.unique(question_keys, return_inverse=True)
    largest = next(iter(samples))
    sample_set_id = hash(keys.tobytes() + samples[largest].prompts.tobytes())
    _, largest_slope = samples[largest].evaluate(scores[largest].formula)
    unit = largest_slope * len(questions) / max(1, len(question_of_sample))
    measured = {}
    for row, (name, own) in enumerate(samples.items()):
        score = scores[name]
        values = grid[row, is_informative]
        listed = is_listed[row, is_informative]
        is_finite = np.isfinite(values)
        if_absent, if_failed = fillers[name]
        filled = np.where(is_finite, values, np.where(listed, if_failed, if_absent))
        exact, slope = own.evaluate(score.formula)
        moved = float(np.nanmean(filled) - values[is_finite].mean())
        measured[name] = Measurement(
            score.value,
            score.stderr,
            score.n,
            Paired(sample_set_id, questions, unit * np.bincount(question_of_sample, filled)),
            penalty=exact + slope * moved - score.value,
            missing=int((~listed).sum()),
            diverged=bool((values == (math.inf if is_lower else -math.inf)).any()),
        )
    return measured


def _weighted_sum(parts: list[tuple[float, Measurement]]) -> Measurement:
    """Return the weighted sum of one row's metrics.

    Metrics on the same questions move together, so their samples are added question by question. Without samples, the
    standard errors are simply added, which is the most that the sum's can be.
    """
    errors = [abs(weight) * part.stderr for weight, part in parts if part.stderr is not None]
    whole = Measurement(
        sum(weight * part.value for weight, part in parts),
        sum(errors) if len(errors) == len(parts) else None,  # the most that it can be
        penalty=sum(weight * part.penalty for weight, part in parts),
        missing=sum(part.missing for _, part in parts),
        diverged=any(part.diverged for _, part in parts),
    )
    pairs = [(weight, part.paired) for weight, part in parts if part.paired]
    if len(pairs) < len(parts):
        return whole
    all_questions = np.concatenate([paired.questions for _, paired in pairs])
    questions, question_of_value = np.unique(all_questions, return_inverse=True)
    shares = [weight * paired.values * (len(questions) / len(paired.questions)) for weight, paired in pairs]
    values: Floats = np.asarray(np.bincount(question_of_value, np.concatenate(shares)), float)
    known = values[~np.isnan(values)]
    stderr = None
    if len(all_questions) == len(questions) and len(errors) == len(parts):  # no question is shared
        stderr = math.hypot(*errors)
    elif len(known) > 1:
        stderr = float(known.std(ddof=1)) / math.sqrt(len(known))
    sample_set_id = tuple(paired.sample_set_id for _, paired in pairs)
    return replace(whole, stderr=stderr, n=len(questions), paired=Paired(sample_set_id, questions, values))


class Columns:
    """The metrics of some rows. Each is lined up on first use."""

    def __init__(
        self, rows: ScoresByRow, bases: Collection[str], *directions: Directions, partial: ScoresByRow | None = None
    ) -> None:
        """`directions` holds those of this command, and then each results folder's.

        `partial` has the scores of the rows that a race scored on some items only. They are never ranked.
        """
        self._bases = bases
        self._directions = directions
        self._partial = partial or {}
        self._made: dict[str, Column] = {}
        self._share_scales: dict[str, float | None] = {}
        self.scores: dict[str, dict[str, Score]] = {}  # by metric, then by row
        for row, scores in rows.items():
            for metric, score in scores.items():
                self.scores.setdefault(metric, {})[row] = score

    def stated_direction(self, metric: str) -> bool | None:
        """Return whether lower is better, as the user or else the harness has said."""
        for sources in (self._directions[:1], self._directions[1:]):
            stated = {source.is_lower(metric) for source in sources} - {None}
            if len(stated) > 1 or any(source.contradicts(metric) for source in sources):
                raise MaterializeError(
                    f"{metric} was given as better when lower and when higher",
                    f"pass --higher-is-better {metric} or --lower-is-better {metric}",
                )
            if stated:
                return stated.pop()
        return next((score.is_lower for score in self.scores[metric].values() if score.is_lower is not None), None)

    def is_lower(self, metric: str) -> bool | None:
        """Return whether lower is better, or None if nobody has said and the name does not tell."""
        stated = self.stated_direction(metric)
        return lower_by_name(metric) if stated is None else stated

    def unmatched_directions(self) -> list[str]:
        """Return the names that were given a direction, and match no metric."""
        return list(dict.fromkeys(name for source in self._directions for name in source.unknown_among(self.scores)))

    def typical(self, metric: str) -> Score:
        """Return the score that says most about the metric: that with the most members, and then the most samples."""
        return max(self.scores[metric].values(), key=lambda score: (len(score.members), score.n or 0))

    def members(self, metric: str) -> dict[str, float]:
        """Return the members of a harness's group, with their weights. Any other metric has none."""
        group = self.typical(metric)
        if not group.members or not self.scores.keys() >= set(group.members):
            return {}
        weights = member_weights([self.typical(member) for member in group.members], group.by_size)
        return dict(zip(group.members, weights, strict=True))

    def share_scale(self, metric: str) -> float | None:
        """Return 1 if the metric is a share of items, 100 if it is one in per cent, and else None."""
        if metric not in self._share_scales:
            scores = self.scores[metric].values()
            is_percent = any(score.value > 1 or score.formula == "percent" for score in scores)
            scale = 100.0 if is_percent else 1.0
            is_share = all(0 <= score.value <= scale for score in scores) and self._counts_items(metric, scale)
            self._share_scales[metric] = scale if is_share else None
        return self._share_scales[metric]

    def _counts_items(self, metric: str, scale: float) -> bool:
        """Whether its name, its samples or its standard error show that the metric is a share."""
        if _NAMES_A_SHARE.search(metric.lower().partition(",")[0].rpartition("/")[2]):
            return True
        if members := self.members(metric):
            return all(map(self.share_scale, members))
        sampled = [score.samples.values for score in self.scores[metric].values() if score.samples]
        if sampled:
            return all(np.isin(values[np.isfinite(values)], (0, 1, scale)).all() for values in sampled)
        return all(row.right_and_wrong() for row in self[metric].rows.values())

    def __getitem__(self, metric: str) -> Column:
        if metric not in self._made:
            self._made[metric] = self._measure(metric)
        return self._made[metric]

    def _measure(self, metric: str) -> Column:
        whole = self.scores[metric]
        is_lower = self.is_lower(metric)
        rows = {name: Measurement(score.value, score.stderr, score.n) for name, score in whole.items()}
        partial: dict[str, Measurement] = {}
        members = self.members(metric)
        if is_lower is not None and any(score.samples for score in whole.values()):
            for name, measured in self._paired_rows(metric, is_lower).items():
                (rows if name in whole else partial)[name] = measured
        elif members:
            combined = self.combined(metric, members, is_lower)
            partial = combined.partial
            for name, measured in combined.rows.items():
                if name in rows and measured.paired:  # it keeps the value and the error that the harness stated
                    stated = rows[name]
                    penalty = measured.adjusted - stated.value
                    rows[name] = replace(measured, value=stated.value, stderr=stated.stderr, penalty=penalty)
        return Column(metric, is_lower, rows, partial)

    def _paired_rows(self, metric: str, is_lower: bool) -> dict[str, Measurement]:
        """Line up the rows that have samples.

        A checkpoint's missing sample counts as the worst that any row has. A base's is left out, so that it helps no
        checkpoint, and so is one that a race did not ask for.
        """
        whole = self.scores[metric]
        scores = {name: own[metric] for name, own in self._partial.items() if metric in own} | whole
        samples = {name: score.samples for name, score in scores.items() if score.samples}
        values = np.concatenate([own.values for own in samples.values()])
        finite = values[np.isfinite(values)]
        worst = float(finite.max() if is_lower else finite.min())
        fillers = {}
        for name in samples:
            if_failed = math.nan if name in self._bases else worst
            fillers[name] = (if_failed if name in whole else math.nan), if_failed
        measured: dict[str, Measurement] = {}
        for names in _sample_sets(samples):
            measured |= _lined_up(scores, {name: samples[name] for name in names}, is_lower, fillers)
        return measured

    def combined(self, name: str, weights: Mapping[str, float], is_lower: bool | None) -> Column:
        """Return the weighted sum of some metrics, for the rows that have them all."""
        parts = [(weight, self[metric]) for metric, weight in weights.items()]
        if len(parts) == 1:
            return replace(parts[0][1], name=name, is_lower=is_lower)
        measured = [(weight, column.partial | column.rows) for weight, column in parts]
        combined = Column(name, is_lower, {})
        for row in measured[0][1]:
            if all(row in rows for _, rows in measured):
                is_whole = all(row in column.rows for _, column in parts)
                into = combined.rows if is_whole else combined.partial
                into[row] = _weighted_sum([(weight, rows[row]) for weight, rows in measured])
        return combined
