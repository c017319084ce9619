"""The race's rules: successive halving on one shared order of items. `scheduling/race.py` applies them.

No test is made on the way. The winner's claim is tested on all items and corrected for all entrants, as in a full
sweep, so it holds its error rate however the winner was chosen.

Who goes on is decided by drawing possible results on all items from what the items so far have shown. The seed is
fixed, since a resumed race must choose as it did before.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.results.memory import Round
from peft_materialize.evaluate.results.scores import Floats, Hashes, Id, Items, Score, from_samples, sorted_ids

from .columns import Column, Columns
from .goals import Goal

MOST_ROUNDS = 4
DRAWS = 2000
_GROWTH = 1.35  # when the field shrinks by a factor, the items grow by this power of it
_FEWEST_ITEMS = 8
_COVARIANCE_RIDGE = 0.05  # a few items overstate how alike two rows are

Passes = NDArray[np.bool_]  # for each draw: whether a row passes all guards


class NoSamples(MaterializeError):
    """The target is no mean of samples, so it cannot be raced on."""


def items_scored(plan: Sequence[Round]) -> int:
    """Return how many of the target's items the checkpoints are scored on, all together."""
    before = [0, *(stage.items for stage in plan)]
    return sum(stage.rows * (stage.items - done) for stage, done in zip(plan, before, strict=False))


def plan_rounds(entrants: int, items: int, share: float, most_rounds: int = MOST_ROUNDS) -> list[Round]:
    """Plan rounds that come to `share` of a full sweep's items with the base's, if that leaves enough.

    The first round has all entrants, and the last has all items.
    """
    # The base and the winner alone would use up the share of a small field.
    budget = max(share * (entrants + 1) * items - items, items + share * (entrants - 1) * items / 2)
    finalists = 2 if entrants > 2 and budget >= 3 * items else 1
    cuts = min(most_rounds - 1, math.ceil(math.log2(entrants / finalists)))
    fields = [math.ceil(entrants * (finalists / entrants) ** (cut / cuts)) for cut in range(cuts)]

    def rounds(first: int) -> list[Round]:
        sizes = {rows: round(first * (entrants / rows) ** _GROWTH) for rows in fields}
        early = [Round(rows, size) for rows, size in sizes.items() if size < items]
        in_full = [finalists, *(rows for rows, size in sizes.items() if size >= items)]
        return [*early, Round(max(in_full), items)]

    plans = [rounds(first) for first in sorted({*range(_FEWEST_ITEMS, items, max(1, items // 1000)), items})]
    return next((plan for plan in reversed(plans) if items_scored(plan) <= budget), plans[0])


def _paired_values(standings: Column, names: Sequence[str]) -> Floats | None:
    """Return a line of values for each of these rows. None unless they all had the same samples."""
    pairs = [paired for name in names if (paired := standings.rows[name].paired)]
    if len(pairs) < len(names) or len({paired.sample_set_id for paired in pairs}) > 1:
        return None
    return np.array([paired.values for paired in pairs])


def possible_scores(standings: Column, names: Sequence[str], share_seen: float) -> Floats:
    """Draw each row's score on all items, with the sign that makes higher better. A line is a draw."""
    scores = np.array([standings.sign * standings.rows[name].adjusted for name in names])
    values = _paired_values(standings, names) if len(names) > 1 else None
    if values is not None:
        covariance = np.cov(values - values.mean(axis=0), bias=True) * (1 - min(1, share_seen)) / values.shape[1]
        spread = covariance.trace() / len(names)
        if 0 < spread < math.inf:
            covariance += _COVARIANCE_RIDGE * spread * np.eye(len(names))
            return np.random.default_rng(0).multivariate_normal(scores, covariance, DRAWS, method="cholesky")
    return np.tile(scores, (DRAWS, 1))


def survivors(
    standings: Column, ranked: Sequence[str], keep: int, share_seen: float, passes: Mapping[str, Passes] | None = None
) -> list[str]:
    """Return the rows that add most to the expected best score on all items, among those that pass the guards.

    Neighbouring checkpoints have their luck in common. Keeping the top few would often keep one stretch of the run, and
    drop another whose best was only unlucky on the items so far. The rows stay in the order of `ranked`.
    """
    names = [name for name in ranked if not standings.rows[name].diverged]
    if len(names) <= keep:
        return list(ranked[:keep])
    scores = possible_scores(standings, names, share_seen)
    chosen = [0]  # the leader
    if passes:
        worst = scores.min() - max(float(np.ptp(scores)), 1e-9)
        scores = np.where(np.array([passes[name] for name in names]).T, scores, worst)
        chosen = [int(scores.mean(axis=0).argmax())]
    while len(chosen) < keep:
        expected = np.maximum(scores, scores[:, chosen].max(axis=1, keepdims=True)).mean(axis=0)
        expected[chosen] = -math.inf
        chosen.append(int(expected.argmax()))
    return [name for place, name in enumerate(names) if place in chosen]


class _Item(NamedTuple):
    place: float  # within its task, from 0 to 1
    question: int
    key: int
    evaluation: str | None
    task: str
    id: Id


class ItemOrder:
    """A goal's items, in an order that depends on nothing but their ids.

    Each stretch of it has the tasks in proportion, and the tries of a question stay together.
    """

    def __init__(self, goal: Goal, base: Mapping[str, Score], evaluation_of: Mapping[str, str | None]) -> None:
        """`evaluation_of` names the evaluation that gives each of the goal's metrics."""
        self._goal = goal
        self._formulas = {metric: base[metric].formula for metric in goal.weights}
        items = set()
        for metric in goal.weights:
            samples = base[metric].samples
            if not samples:
                raise NoSamples(
                    f"--race needs the samples of {metric}, and the base's row has none",
                    "have the command write samples.jsonl, or log its samples; then sweep with --redo",
                )
            questions, ranks = np.unique(samples.questions, return_inverse=True)  # hashes, so in a random order
            for key, item, rank in zip(samples.keys.tolist(), samples.ids, ranks.tolist(), strict=True):
                items.add(
                    _Item(rank / len(questions), int(questions[rank]), key, evaluation_of[metric], samples.task, item)
                )
        self._order = sorted(items, key=lambda item: item[:3])

    def __len__(self) -> int:
        return len(self._order)

    def _prefix(self, count: int) -> list[_Item]:
        """Return the first items, rounded up to whole questions and to one of every task."""
        order = self._order
        while count < len(order) and (order[count].place == 0 or order[count].question == order[count - 1].question):
            count += 1
        return order[:count]

    def first(self, count: int) -> dict[str | None, Items]:
        """Return the first `count` item ids, grouped by evaluation."""
        found: dict[str | None, Items] = {}
        for item in self._prefix(count):
            found.setdefault(item.evaluation, {}).setdefault(item.task, []).append(item.id)
        return {name: {task: sorted_ids(ids) for task, ids in items.items()} for name, items in found.items()}

    def standings(self, rows: Mapping[str, Mapping[str, Score]], count: int, like: Columns) -> Column:
        """Return the goal on the first `count` items alone, whatever else a row was scored on."""
        keys: Hashes = np.array([item.key for item in self._prefix(count)], np.uint64)
        columns = Columns({name: self._restricted(scores, keys, like) for name, scores in rows.items()}, ())
        if not columns.scores.keys() >= self._goal.weights.keys():
            return Column(self._goal.name, self._goal.is_lower, {})
        return self._goal.column(columns)

    def _restricted(self, scores: Mapping[str, Score], keys: Hashes, like: Columns) -> dict[str, Score]:
        restricted = {}
        for metric in self._goal.weights.keys() & scores.keys():
            samples = scores[metric].samples
            chosen = samples.take(np.isin(samples.keys, keys)) if samples else None
            if chosen and np.isfinite(chosen.values).any():
                restricted[metric] = from_samples(chosen, self._formulas[metric], like.is_lower(metric))
        return restricted


@dataclass(frozen=True)
class RacedGuard:
    """One task of a guard whose score is a mean of samples, so that a part of its items says something about it."""

    order: ItemOrder
    margin: float
    test_level: float | None  # with no margin of the user's, a drop that the paired test finds at this level fails too

    def possible_passes(
        self, rows: Mapping[str, Mapping[str, Score]], base: str, count: int, like: Columns, seed: int
    ) -> dict[str, Passes]:
        """Draw whether each row passes on all items, from the first `count`. One that cannot be told is left out."""
        standings = self.order.standings(rows, count, like)
        names = [name for name in standings.rows if name != base]
        values = _paired_values(standings, [base, *names]) if names and base in standings.rows else None
        if values is None:
            return {}
        drops = -standings.sign * (values[1:] - values[0])
        seen = drops.shape[1]
        share_seen = min(1.0, count / len(self.order))
        # A row that has changed no answer so far may still change one on the items to come.
        unseen_variance = (1 - share_seen) * float(np.ptp(values)) ** 2 / seen
        covariance = np.atleast_2d(np.cov(drops, bias=True))
        covariance += np.diag(_COVARIANCE_RIDGE * covariance.diagonal() * (1 - share_seen) + unseen_variance + 1e-30)
        limits = np.full(len(names), self.margin)
        if self.test_level:
            errors = np.sqrt(covariance.diagonal() * share_seen / seen)
            limits = np.minimum(limits, NormalDist().inv_cdf(1 - self.test_level) * errors)
        noise = np.random.default_rng(seed).multivariate_normal(
            np.zeros(len(names)), covariance * (1 - share_seen) / seen, DRAWS, method="eigh", check_valid="ignore"
        )
        passes = drops.mean(axis=1) + noise <= limits + 1e-12
        return {name: passes[:, place] for place, name in enumerate(names)}
