"""The race's rule: successive halving on one shared order of items.

No test is made on the way. The winner's claim is tested on all items and corrected for all entrants, as in a full
sweep, so it holds its error rate however the winner was chosen.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.results.scores import Hashes, Id, Items, Score, from_samples, sorted_ids

from .columns import Column, Columns
from .goals import Goal

_MOST_ROUNDS = 4  # each costs a start of the harness
_GROWTH = 1.35  # when the field shrinks by a factor, the items grow by this power of it
_FEWEST_ITEMS = 8
_DRAWS, _OWN_LUCK = 2000, 0.05


@dataclass(frozen=True)
class Round:
    rows: int  # how many take part
    items: int  # how many each has been scored on when it ends


def _cost(rounds: list[Round]) -> int:
    return sum(
        one.rows * (one.items - before.items) for before, one in zip([Round(0, 0), *rounds], rounds, strict=False)
    )


def plan_rounds(entrants: int, items: int, share: float) -> list[Round]:
    """The last round has all items. With the base's, they come to `share` of a full sweep's, if that leaves enough."""
    # The base and the winner alone would use up the share of a small field.
    budget = max(share * (entrants + 1) * items - items, items + share * (entrants - 1) * items / 2)
    finalists = 2 if entrants > 2 and budget >= 3 * items else 1
    cuts = min(_MOST_ROUNDS - 1, math.ceil(math.log2(entrants / finalists)))
    fields = [math.ceil(entrants * (finalists / entrants) ** (cut / cuts)) for cut in range(cuts)]

    def rounds(first: int) -> list[Round]:
        sizes = {rows: round(first * (entrants / rows) ** _GROWTH) for rows in fields}
        early = [Round(rows, size) for rows, size in sizes.items() if size < items]
        return [*early, Round(max([finalists, *(rows for rows, size in sizes.items() if size >= items)]), items)]

    plans = [rounds(first) for first in sorted({*range(_FEWEST_ITEMS, items, max(1, items // 1000)), items})]
    return next((plan for plan in reversed(plans) if _cost(plan) <= budget), plans[0])


def survivors(standings: Column, ranked: Sequence[str], keep: int, share_seen: float) -> list[str]:
    """The leader, and those that add most to the expected best score on all items. They stay in `ranked`'s order.

    Neighbouring checkpoints have their luck in common. Keeping the top few would often keep one stretch of the run, and
    drop another whose best was only unlucky on the items so far.
    """
    rows = {name: standings.rows[name] for name in ranked if not standings.rows[name].diverged}
    pairs = [row.paired for row in rows.values() if row.paired]
    if len(rows) <= keep or len(pairs) < len(rows) or len({one.family for one in pairs}) > 1:
        return list(ranked[:keep])
    values = np.array([one.values for one in pairs])
    covariance = np.cov(values - values.mean(axis=0), bias=True) * (1 - min(1, share_seen)) / values.shape[1]
    if not 0 < (spread := covariance.trace() / len(rows)) < math.inf:
        return list(ranked[:keep])
    # A few items overstate how alike two rows are. The seed is fixed, since a resumed race must choose as before.
    covariance += _OWN_LUCK * spread * np.eye(len(rows))
    scores = [standings.sign * row.adjusted for row in rows.values()]
    outcomes = np.random.default_rng(0).multivariate_normal(scores, covariance, _DRAWS, method="cholesky")
    chosen = [0]
    while len(chosen) < keep:
        expected = np.maximum(outcomes, outcomes[:, chosen].max(axis=1, keepdims=True)).mean(axis=0)
        expected[chosen] = -math.inf
        chosen.append(int(expected.argmax()))
    return [name for place, name in enumerate(rows) if place in chosen]


class _Item(NamedTuple):
    place: float  # within its task, from 0 to 1
    question: int
    key: int
    evaluation: str | None
    task: str
    id: Id


class ItemOrder:
    """The target's items, in an order that depends on nothing but their ids.

    Each stretch of it has the tasks in proportion, and the tries of a question stay together.
    """

    def __init__(self, goal: Goal, base: Mapping[str, Score], evaluation_of: Mapping[str, str | None]) -> None:
        """`evaluation_of` names the evaluation that gives each of the goal's metrics."""
        self._goal, items = goal, set()
        for metric in goal.weights:
            if not (samples := base[metric].samples):
                raise MaterializeError(
                    f"--race needs the samples of {metric}, and the base's row has none",
                    "have the command write samples.jsonl, or log its samples; then sweep with --redo",
                )
            questions, ranks = np.unique(samples.questions, return_inverse=True)  # hashes, so in a random order
            for key, one, rank in zip(samples.keys.tolist(), samples.ids, ranks.tolist(), strict=True):
                place = rank / len(questions), int(questions[rank]), key
                items.add(_Item(*place, evaluation_of[metric], samples.task, one))
        self._order = sorted(items, key=lambda item: item[:3])

    def __len__(self) -> int:
        return len(self._order)

    def _prefix(self, count: int) -> list[_Item]:
        """Rounded up to whole questions, and to one of every task."""
        order = self._order
        while count < len(order) and (order[count].place == 0 or order[count].question == order[count - 1].question):
            count += 1
        return order[:count]

    def first(self, count: int) -> dict[str | None, Items]:
        """By evaluation."""
        found: dict[str | None, Items] = {}
        for item in self._prefix(count):
            found.setdefault(item.evaluation, {}).setdefault(item.task, []).append(item.id)
        return {name: {task: sorted_ids(ids) for task, ids in items.items()} for name, items in found.items()}

    def standings(self, rows: Mapping[str, Mapping[str, Score]], count: int, like: Columns) -> Column:
        """The target on the first `count` items alone, whatever else a row was scored on."""
        keys: Hashes = np.array([item.key for item in self._prefix(count)], np.uint64)
        cut = {name: self._restricted(scores, keys, like) for name, scores in rows.items()}
        columns = Columns(cut, ())
        if not columns.scores.keys() >= self._goal.weights.keys():
            return Column(self._goal.name, self._goal.is_lower, {})
        return self._goal.column(columns)

    def _restricted(self, scores: Mapping[str, Score], keys: Hashes, like: Columns) -> dict[str, Score]:
        cut = {}
        for metric in self._goal.weights.keys() & scores.keys():
            if (samples := scores[metric].samples) and np.isfinite(samples.values[np.isin(samples.keys, keys)]).any():
                chosen = samples.take(np.isin(samples.keys, keys))
                cut[metric] = from_samples(chosen, like.typical(metric).formula, like.is_lower(metric))
        return cut
