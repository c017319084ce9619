"""`--race`: the base in full, then rounds of more items for fewer checkpoints, and the finalists in full.

It keeps no state of its own. After a kill it runs the same rounds again, and the store answers for what was scored.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Job
from peft_materialize.evaluate.decide.compare import WhatToCompare, columns_of, compare
from peft_materialize.evaluate.decide.goals import resolve, split_guard, target_of
from peft_materialize.evaluate.decide.race import ItemOrder, plan_rounds, survivors
from peft_materialize.evaluate.results.memory import RaceRound
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.outcome import BASE, Outcome, read_outcome, write_outcome
from peft_materialize.evaluate.results.rows import Row, read_rows
from peft_materialize.evaluate.results.scores import Items
from peft_materialize.evaluate.settings import Sweep


class Race:
    def __init__(
        self, sweep: Sweep, jobs: Sequence[Job], log: Callable[[list[RaceRound]], None], progress: Progress
    ) -> None:
        self._sweep, self._log, self._progress = sweep, log, progress
        self._jobs = {job.name: job for job in jobs}
        self._running: set[str] = set()
        self._asked: set[tuple[str, str | None]] = set()
        self._everything: dict[str | None, Items] = {}  # by evaluation
        self._work_left = 0.0

    def report(self, job: Job, outcomes: list[Outcome]) -> None:
        self._work_left -= job.work
        self._running.discard(job.name)

    def work_left(self, after: Job) -> float:
        return self._work_left - after.work

    def _round(self, names: Sequence[str], items: dict[str | None, Items] | None, work: float) -> Iterator[Job | None]:
        """Without `items`, every evaluation runs on all of its own."""
        for name in names:
            evaluations = [
                dataclasses.replace(
                    one,
                    in_race=True,
                    redo=one.redo and (name, one.name) not in self._asked,
                    items=items[one.name] if items else None,
                    everything=self._everything.get(one.name),
                )
                for one in self._jobs[name].evaluations
                if items is None or one.name in items
            ]
            self._asked |= {(name, one.name) for one in evaluations}
            self._running.add(name)
            yield dataclasses.replace(self._jobs[name], evaluations=tuple(evaluations), work=work)
        while self._running:
            self._progress.advance()
            time.sleep(0.02)
            yield None

    def _rows(self) -> dict[str, Row]:
        return {row.name: row for row in read_rows(self._sweep.results, self._sweep.recipe.policy)}

    def _drop(self, names: Sequence[str]) -> None:
        for job in (self._jobs[name] for name in names):
            for folder in (job.folder_of(evaluation).path for evaluation in job.evaluations):
                if (outcome := read_outcome(folder)) and outcome.status == "partial":
                    write_outcome(folder, replace(outcome, status="dropped"))

    def _has_pick(self, finalists: Sequence[str]) -> bool:
        """Whether one of them passes the guards. A row that an earlier sweep scored in full does not end the race."""
        sweep = self._sweep
        wanted = WhatToCompare(sweep.target, sweep.guard)
        decision = compare([sweep.results], sweep.directions, wanted, sweep.recipe.policy).decision
        results = decision.guards if decision else {}
        return any(all(one.passed for one in results[name]) for name in finalists if name in results)

    def jobs(self) -> Iterator[Job | None]:
        sweep, field = self._sweep, [name for name in self._jobs if name != BASE]
        yield from self._round([BASE] if BASE in self._jobs else [], None, work=0)
        base, ours = self._rows().get(BASE), {one.name for one in sweep.to_run}
        statuses = {one.outcome.evaluation or None: one.outcome.status for one in base.current} if base else {}
        if not base or not base.scores() or any(statuses.get(name) != "ok" for name in ours):
            raise CheckFailed(
                "the base lacks scores, and a race takes its items from them", "mend that, and sweep again"
            )
        columns = columns_of([base], sweep.directions)
        for guard in sweep.guard:
            resolve(split_guard(guard).name, columns)  # a mistyped one is refused now
        goal = target_of(sweep.target, columns).over_tasks(columns)
        evaluation_of: dict[str, str | None] = {}
        for evaluated in base.current:
            self._everything[evaluated.outcome.evaluation or None] = evaluated.scores.items
            evaluation_of |= dict.fromkeys(
                goal.weights.keys() & evaluated.scores.metrics.keys(), evaluated.outcome.evaluation or None
            )
        if foreign := set(evaluation_of.values()) - ours:
            raise MaterializeError(
                f"--target is of the evaluation {foreign.pop() or 'with no name'}, which this sweep does not run",
                "race on a metric of this command",
            )
        order = ItemOrder(goal, base.scores(), evaluation_of)
        plan = plan_rounds(len(field), len(order), sweep.race or 1)
        before = [0, *(one.items for one in plan)]
        self._work_left = sum(one.rows * (one.items - done) for one, done in zip(plan, before, strict=False))

        history: list[RaceRound] = []
        dropped: list[str] = []  # the next in line first
        for number, (one, following) in enumerate(itertools.pairwise(plan)):
            self._progress.on_note(f"race, round {number + 1} of {len(plan)}: {len(field)} rows on {one.items} items")
            yield from self._round(field, order.first(one.items), one.items - before[number])
            rows = self._rows()
            scores = {name: rows[name].scores(partial=True) for name in field if name in rows}
            standings = order.standings(scores, one.items, columns)
            history.append(RaceRound(one.items, {name: row.adjusted for name, row in standings.rows.items()}))
            ranked = standings.ranked([name for name in reversed(self._jobs) if name in field])  # ties: the later
            field = survivors(standings, ranked, following.rows, one.items / len(order))
            self._drop(losers := [name for name in ranked if name not in field])
            dropped = [*losers, *dropped]
            self._log(history)
            if losers:
                self._progress.on_note(f"race: dropped {listed(losers)}")

        finalists: list[str] = []
        while field or dropped:
            field = field or [dropped.pop(0) for _ in dropped[: sweep.jobs or 1]]
            self._progress.on_note(f"race: {listed(field)} on all items")
            yield from self._round(field, None, len(order) - before[-2])
            finalists, field = [*finalists, *field], []
            rows = self._rows()
            final = order.standings(
                {name: rows[name].scores() for name in finalists if name in rows}, len(order), columns
            )
            self._log([*history, RaceRound(len(order), {name: row.adjusted for name, row in final.rows.items()})])
            if self._has_pick(finalists):
                return
