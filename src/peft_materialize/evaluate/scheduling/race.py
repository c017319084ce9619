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
from peft_materialize.evaluate.decide.race import DRAWS, ItemOrder, Passes, RacedGuard, possible_scores, survivors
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
_WORTH_A_TURN = 0.15  # a dropped row is scored in full if it is this likely to pass, and to beat the best that has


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


def base_requests(evaluations: Sequence[str | None], scored: ScoredRows) -> list[Request]:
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
        return any(scored[row, name].has_failed for name in self.evaluations if (row, name) in scored)

    def standings(self, rows: Sequence[str], count: int, scored: ScoredRows) -> Column:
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
class _Dropped:
    """A row that left the race, with what its last round showed."""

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
        self._dropped: list[_Dropped] = []  # the next in line first
        self.step = Step()

    def play(self) -> Iterator[list[Request]]:
        field = list(self._entrants)
        for number, (stage, following) in enumerate(itertools.pairwise(self._plan), 1):
            self.step.notes.append(
                f"race, round {number} of {len(self._plan)}: {len(field)} rows on {stage.items} items"
            )
            yield self._course.requests(field, self._course.items(stage.items), self._scored)
            field = self._cut(field, stage.items, following.rows)
            if not field:
                break
        yield from self._final(field)

    def _cut(self, field: Sequence[str], count: int, keep: int) -> list[str]:
        course = self._course
        standings = course.standings(field, count, self._scored)
        ranked = standings.ranked([name for name in reversed(self._entrants) if name in field])  # of ties, the later
        passes = course.possible_passes(ranked, count, self._scored)
        violators = [name for name in ranked if passes[name].mean() < _CLEAR_VIOLATOR]
        hopeful = [name for name in ranked if name not in violators]
        kept = survivors(standings, hopeful, keep, count / len(course.order), passes if course.raced_guards else None)
        losers = [name for name in hopeful if name not in kept]
        self._dropped[:0] = [_Dropped(name, count, passes[name]) for name in losers]
        scores = {name: row.adjusted for name, row in standings.rows.items()}
        self.step.rounds.append(RaceRound(count, scores, tuple(kept)))
        if violators:
            self.step.notes.append(f"race: dropped {listed(violators)}, which clearly fail a guard")
        if losers:
            self.step.notes.append(f"race: dropped {listed(losers)}")
        return kept

    def _final(self, field: list[str]) -> Iterator[list[Request]]:
        """Score the finalists in full, and then each dropped row that may well be the best of those that pass."""
        course, scored = self._course, self._scored
        total = len(course.order)
        finalists: list[str] = []
        rounds = list(self.step.rounds)
        best = None
        while True:
            if field:
                self.step.notes.append(f"race: {listed(field)} on all items")
                yield course.requests(field, None, scored)
                finalists += field
                standings = course.standings(finalists, total, scored)
                scores = {name: row.adjusted for name, row in standings.rows.items()}
                self.step.rounds = [*rounds, RaceRound(total, scores, tuple(finalists))]
                best = next((name for name in standings.ranked(finalists) if course.passes_guards(name, scored)), None)
            challenger = self._next_in_line(best)
            if not challenger:
                return
            self._dropped = [row for row in self._dropped if row is not challenger]
            field = [challenger.name]
            if challenger.passes.mean() < 1 - _WORTH_A_TURN:  # the guards first, which may spare the target's items
                self.step.notes.append(f"race: {challenger.name} on all items of the guards")
                yield course.requests(field, course.items(challenger.count, guards_in_full=True), scored)
                if not course.possible_passes(field, total, scored)[challenger.name].any():
                    field = []

    def _next_in_line(self, best: str | None) -> _Dropped | None:
        """Return the dropped row that deserves a turn, given the best finalist that passes the guards."""
        if not best:
            likely = (row for row in self._dropped if row.passes.mean() >= _WORTH_A_TURN)
            return next(itertools.chain(likely, self._dropped), None)
        if not self._course.guards:
            return None
        chances = [self._chance_to_win(row, best) for row in self._dropped]
        return self._dropped[int(np.argmax(chances))] if max(chances, default=0) >= _WORTH_A_TURN else None

    def _chance_to_win(self, row: _Dropped, best: str) -> float:
        standings = self._course.standings([row.name, best], row.count, self._scored)
        if len(standings.rows) < 2 or standings.rows[row.name].diverged:
            return 0.0
        scores = possible_scores(standings, [row.name, best], row.count / len(self._course.order))
        return float(np.mean(row.passes & (scores[:, 0] > scores[:, 1])))


def next_step(course: Course, entrants: Sequence[str], plan: Sequence[Round], scored: ScoredRows) -> Step:
    """Return the race's next requests, and what has happened up to them."""
    replay = _Replay(course, entrants, plan, scored)
    replay.step.requests = next(filter(None, replay.play()), [])
    return replay.step
