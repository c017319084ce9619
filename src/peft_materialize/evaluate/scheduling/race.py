"""`--race`: the base in full, then rounds of more items for fewer checkpoints, and the finalists in full.

`next_step` keeps no state. It plays the race from its start on the scores so far, and stops at the first round that
lacks some. Each round looks only at its own items, so the pick is the same after a kill, and with any --jobs.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.evaluate.attempts.job import Request
from peft_materialize.evaluate.decide.columns import Column, Columns
from peft_materialize.evaluate.decide.goals import WhatToPick, resolve_guards, target_of
from peft_materialize.evaluate.decide.guards import check_guard, margin_of
from peft_materialize.evaluate.decide.race import (
    DRAWS,
    ItemOrder,
    Passes,
    RacedGuard,
    items_scored,
    possible_scores,
    survivors,
)
from peft_materialize.evaluate.decide.significance import LEVEL
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.results.memory import RaceRound, Round
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.outcome import BASE
from peft_materialize.evaluate.results.scores import Items, Score, Scores, sorted_ids
from peft_materialize.evaluate.results.store import without

from .plain import RequestKey

ItemsByEvaluation = dict[str | None, Items]
_FEWEST_GUARD_ITEMS = 50
_CLEAR_VIOLATOR = 0.002  # a row that is less likely than this to pass the guards is out
# A dropped row gets a turn if it is this likely to pass, and to beat the best that has by this many standard errors.
_WORTH_A_TURN = 0.02
_CLEAR_LEAD = 0.6
_LIKELY = 0.85
_MOST_WITH_GUARDS = 0.5  # of a full sweep's items. Past that, a turn is given only while no row has passed


@dataclass(frozen=True)
class Scored:
    """What a sweep has of one evaluation of one row."""

    scores: Scores
    attempted: Items | None = None  # the items that it was asked. None: all
    is_final: bool = False  # all its items were requested
    has_failed: bool = False


ScoredRows = Mapping[RequestKey, Scored]


@dataclass
class Step:
    """Where a race stands. It is over when there are no `requests`."""

    requests: list[Request] = field(default_factory=list)
    rounds: list[RaceRound] = field(default_factory=list)  # those that have ended
    notes: list[str] = field(default_factory=list)  # all that there has been to say, from the start


def count_items(items: ItemsByEvaluation) -> int:
    """Return the number of ids in all evaluations and tasks."""
    return sum(len(ids) for tasks in items.values() for ids in tasks.values())


def base_requests(evaluations: Sequence[str | None], scored: ScoredRows) -> list[Request]:
    """Request the base in full, since the race takes its items from that."""
    return [Request(BASE, name, needs_samples=True) for name in evaluations if (BASE, name) not in scored]


class Course:
    """What follows from the base's scores: the items, their order, and the guards."""

    def __init__(
        self, evaluations: Sequence[str | None], scored: ScoredRows, goals: WhatToPick, *directions: Directions
    ) -> None:
        """`evaluations` are those that the sweep runs. `scored` may also have others, from earlier sweeps."""
        base = {name: entry for (row, name), entry in scored.items() if row == BASE}
        if any(base[name].has_failed or not base[name].scores.metrics for name in evaluations):
            raise CheckFailed(
                "the base lacks scores, and a race takes its items from them", "mend that, and sweep again"
            )
        self.evaluations = evaluations
        self.everything = {name: base[name].scores.items for name in evaluations}
        self._directions = directions
        self._all_evaluations = list(base)
        self.base = self.metrics(BASE, scored)
        self.columns = Columns({BASE: self.base}, [BASE], *directions)
        evaluation_of = {metric: name for name, entry in base.items() for metric in entry.scores.metrics}

        self.guards = resolve_guards(goals.guard, self.columns)
        target = target_of(goals.target, self.columns).over_tasks(self.columns)
        if foreign := {evaluation_of[metric] for metric in target.weights} - set(evaluations):
            raise MaterializeError(
                f"--target is of the evaluation {foreign.pop() or 'with no name'}, which this sweep does not run",
                "race on a metric of this command",
            )
        self.order = ItemOrder(target, self.base, evaluation_of)
        self.raced_guards = []
        for guard in self.guards:
            for task in guard.tasks:
                goal = task.over_tasks(self.columns)
                if all(self.base[metric].samples and evaluation_of[metric] in evaluations for metric in goal.weights):
                    margin = margin_of(guard, task.name, self.columns, BASE)
                    level = LEVEL / len(guard.tasks) if guard.margin is None else None
                    self.raced_guards.append(RacedGuard(ItemOrder(goal, self.base, evaluation_of), margin, level))

    def metrics(self, row: str, scored: ScoredRows) -> dict[str, Score]:
        """Return a row's scores of all evaluations."""
        entries = (scored.get((row, name)) for name in self._all_evaluations)
        return {metric: score for entry in entries if entry for metric, score in entry.scores.metrics.items()}

    def guard_count(self, guard: RacedGuard, count: int) -> int:
        """Return how many of a guard's items go with `count` of the target's."""
        in_proportion = math.ceil(len(guard.order) * count / len(self.order))
        return min(len(guard.order), max(in_proportion, _FEWEST_GUARD_ITEMS))

    def items(self, count: int, guards_in_full: bool = False) -> ItemsByEvaluation:
        """Return the first `count` of the target's items, and the guards' items that go with them."""
        joined = self.order.first(count)
        for guard in self.raced_guards:
            own = guard.order.first(len(guard.order) if guards_in_full else self.guard_count(guard, count))
            for name, items in own.items():
                for task, ids in items.items():
                    tasks = joined.setdefault(name, {})
                    tasks[task] = sorted_ids([*tasks.get(task, ()), *ids])
        return joined

    def requests(self, rows: Sequence[str], items: ItemsByEvaluation | None, scored: ScoredRows) -> list[Request]:
        """Return what these rows lack of these items, or with None of all evaluations in full."""
        requests = []
        for row, name in itertools.product(rows, self.evaluations):
            entry = scored.get((row, name))
            if self.has_failed(row, scored) or (items is not None and name not in items):
                continue
            if items is None:
                is_due = not (entry and entry.is_final)
            else:
                is_due = not entry or (entry.attempted is not None and bool(without(items[name], entry.attempted)))
            if is_due:
                requests.append(
                    Request(
                        row, name, None if items is None else items[name], self.everything[name], needs_samples=True
                    )
                )
        return requests

    def has_failed(self, row: str, scored: ScoredRows) -> bool:
        """Whether one of the row's evaluations has failed, which takes it out of the race."""
        return any(scored[row, name].has_failed for name in self.evaluations if (row, name) in scored)

    def standings(self, rows: Sequence[str], count: int, scored: ScoredRows) -> Column:
        """Return these rows' target on its first `count` items."""
        metrics = {row: self.metrics(row, scored) for row in rows if not self.has_failed(row, scored)}
        return self.order.standings(metrics, count, self.columns)

    def possible_passes(self, rows: Sequence[str], count: int, scored: ScoredRows) -> dict[str, Passes]:
        """Draw whether each row passes the guards, from their items that go with `count` of the target's."""
        metrics = {BASE: self.base} | {row: self.metrics(row, scored) for row in rows}
        passes = {row: np.ones(DRAWS, bool) for row in rows}
        for seed, guard in enumerate(self.raced_guards, 1):
            own = guard.possible_passes(metrics, BASE, self.guard_count(guard, count), self.columns, seed)
            for row, draws in own.items():
                passes[row] &= draws
        return passes

    def passes_guards(self, row: str, scored: ScoredRows) -> bool:
        """Whether a row that is scored in full passes, by the verdict's own rule."""
        columns = Columns({BASE: self.base, row: self.metrics(row, scored)}, [BASE], *self._directions)
        return all(result.passed for guard in self.guards for result in check_guard(guard, columns, row, BASE))


@dataclass(frozen=True)
class _Contender:
    """A row, with what its last round showed."""

    name: str
    count: int  # of the target's items
    passes: Passes


class _Replay:
    """One pass through the race. Each stage yields the requests that it needs, and goes on if there are none."""

    def __init__(self, course: Course, entrants: Sequence[str], plan: Sequence[Round], scored: ScoredRows) -> None:
        self._course = course
        self._entrants = entrants
        self._plan = plan
        self._scored = scored
        self._dropped: list[_Contender] = []  # the next in line first
        self._chances: dict[tuple[str, str], float] = {}  # of a dropped row, against a finalist
        self._items_spent: dict[str, int] = {}  # by row, as far as the replay has come
        self.step = Step()

    def play(self) -> Iterator[list[Request]]:
        """Yield the requests of each stage in turn. It may go on only past a stage that has none."""
        field = [_Contender(name, 0, np.ones(DRAWS, bool)) for name in self._entrants]
        for number, (stage, following) in enumerate(itertools.pairwise(self._plan), 1):
            names = [row.name for row in field]
            self.step.notes.append(
                f"race, round {number} of {len(self._plan)}: {len(names)} rows on {stage.items} items"
            )
            yield self._requests(names, self._course.items(stage.items))
            field = self._cut(names, stage.items, following.rows)
            if not field:
                break
        yield from self._final(field)

    def _requests(self, rows: Sequence[str], items: ItemsByEvaluation | None) -> list[Request]:
        self._items_spent.update(dict.fromkeys(rows, count_items(items or self._course.everything)))
        return self._course.requests(rows, items, self._scored)

    def _cut(self, field: Sequence[str], count: int, keep: int) -> list[_Contender]:
        """End a round: drop the clear violators of a guard, and return the `keep` most promising of the rest."""
        course = self._course
        standings = course.standings(field, count, self._scored)
        ranked = standings.ranked([name for name in reversed(self._entrants) if name in field])  # of ties, the later
        passes = course.possible_passes(ranked, count, self._scored)
        violators = [name for name in ranked if passes[name].mean() < _CLEAR_VIOLATOR]
        hopeful = [name for name in ranked if name not in violators]
        kept = survivors(standings, hopeful, keep, count / len(course.order), passes if course.raced_guards else None)
        losers = [name for name in hopeful if name not in kept]
        self._dropped[:0] = [_Contender(name, count, passes[name]) for name in losers]
        scores = {name: row.adjusted for name, row in standings.rows.items()}
        self.step.rounds.append(RaceRound(count, scores, tuple(kept)))
        if violators:
            self.step.notes.append(f"race: dropped {listed(violators)}, for clearly failing a guard")
        if losers:
            self.step.notes.append(f"race: dropped {listed(losers)}")
        return [_Contender(name, count, passes[name]) for name in kept]

    def _final(self, field: list[_Contender]) -> Iterator[list[Request]]:
        """Score the finalists in full, and then each dropped row that may well be the best of those that pass."""
        course, scored = self._course, self._scored
        total = len(course.order)
        finalists: list[str] = []
        rounds = list(self.step.rounds)
        best = None
        while True:
            names = [row.name for row in field]
            for row in field:
                if row.passes.mean() < _LIKELY:  # the guards come first, which may spare the target's items
                    self.step.notes.append(f"race: {row.name} on all items of the guards")
                    yield self._requests([row.name], course.items(row.count, guards_in_full=True))
                    if not course.possible_passes([row.name], total, scored)[row.name].any():
                        names.remove(row.name)
            if names:
                self.step.notes.append(f"race: {listed(names)} on all items")
                yield self._requests(names, None)
                finalists += names
                standings = course.standings(finalists, total, scored)
                scores = {name: row.adjusted for name, row in standings.rows.items()}
                self.step.rounds = [*rounds, RaceRound(total, scores, tuple(finalists))]
                best = next((name for name in standings.ranked(finalists) if course.passes_guards(name, scored)), None)
            challenger = self._next_in_line(best)
            if not challenger:
                return
            self._dropped = [row for row in self._dropped if row is not challenger]
            field = [challenger]

    def _can_afford(self, row: _Contender) -> bool:
        """Whether scoring one more row in full keeps the race within its items."""
        course = self._course
        whole = count_items(course.everything)
        planned_share = (len(course.order) + items_scored(self._plan)) / len(course.order) / (len(self._entrants) + 1)
        budget = max(_MOST_WITH_GUARDS, planned_share) * (len(self._entrants) + 1) * whole
        return whole + sum(self._items_spent.values()) + whole - self._items_spent[row.name] <= budget

    def _next_in_line(self, best: str | None) -> _Contender | None:
        """Return the dropped row that deserves a turn, given the best finalist that passes the guards."""
        if not best:
            likely = (row for row in self._dropped if row.passes.mean() >= 1 - _LIKELY)
            return next(itertools.chain(likely, self._dropped), None)
        if not self._course.guards:
            return None
        for row in self._dropped:
            if (row.name, best) not in self._chances:
                self._chances[row.name, best] = self._chance_to_win(row, best)
        chances = [self._chances[row.name, best] for row in self._dropped]
        if max(chances, default=0) < _WORTH_A_TURN:
            return None
        likeliest = self._dropped[int(np.argmax(chances))]
        return likeliest if self._can_afford(likeliest) else None

    def _chance_to_win(self, row: _Contender, best: str) -> float:
        """Return how likely a dropped row is to pass the guards, and to be clearly better than `best` on all items."""
        if row.passes.mean() < _WORTH_A_TURN:
            return 0.0
        standings = self._course.standings([row.name, best], row.count, self._scored)
        if len(standings.rows) < 2 or standings.rows[row.name].diverged:
            return 0.0
        share_seen = row.count / len(self._course.order)
        scores = possible_scores(standings, [row.name, best], share_seen)
        error_in_full = (standings.rows[best].stderr or 0.0) * math.sqrt(share_seen)
        return float(np.mean(row.passes & (scores[:, 0] > scores[:, 1] + _CLEAR_LEAD * error_in_full)))


def next_step(course: Course, entrants: Sequence[str], plan: Sequence[Round], scored: ScoredRows) -> Step:
    """Return the race's next requests, and what has happened up to them."""
    replay = _Replay(course, entrants, plan, scored)
    replay.step.requests = next(filter(None, replay.play()), [])
    return replay.step
