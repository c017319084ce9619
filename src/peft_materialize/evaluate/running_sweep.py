"""A sweep whose results folder is open: running its jobs, and judging the table at the end."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.progress import Progress

from .attempts.job import Ending, Job, Request
from .attempts.models.served import ServerPlan
from .attempts.reuse import record_reuse
from .decide.compare import WhatToCompare, compare
from .decide.comparison import Comparison
from .monitor import Monitor, with_log_tail
from .results.attempts import last_attempts
from .results.names import listed
from .results.outcome import write_outcome
from .results.rows import Row, StoredSweeps, read_rows, stored_evaluations
from .scheduling import plain
from .scheduling.claims import Claims
from .scheduling.dispatcher import Dispatcher, Endings, NextRequests
from .scheduling.executors.local_executor import run_locally
from .scheduling.executors.machines import MachinePlan
from .scheduling.executors.ray_executor import run_on_ray
from .scheduling.plain import RequestKey
from .scheduling.racing import Racing
from .scheduling.row_models import ChosenRows, RowSource
from .settings import Sweep
from .sweep_result import SweepResult
from .tasks import SweepTasks


class RunningSweep:
    """Making one says what is done already. Then call `execute`, and `conclude`."""

    def __init__(self, sweep: Sweep, source: RowSource, claims: Claims, monitor: Monitor, progress: Progress) -> None:
        self._sweep = sweep
        self._source = source
        self._claims = claims
        self._monitor = monitor
        self._progress = progress
        self._id = os.urandom(8).hex()
        self._tasks = SweepTasks(sweep, self._id, claims)
        for message in self._tasks.keep_scores() if sweep.keep_scores else ():
            progress.on_note(message)

        stored = read_rows(sweep.results, sweep.recipe.policy)
        self._tasks.note_refused(stored)
        self._findings = sweep.recipe.policy.judge(self._tasks.findings(stored))
        progress.report(self._findings)
        names = [row.name for row in (source.rows if isinstance(source, ChosenRows) else stored)]
        for message in self._tasks.changes(names):
            progress.on_note(message)
        self._likely_done = self._tasks.likely_done(names)
        self.dispatcher = Dispatcher(source, self._scheduler(stored), self._disturbed, progress)

    def _scheduler(self, stored: Sequence[Row]) -> NextRequests:
        if self._sweep.race:
            return Racing(self._sweep, stored, self._monitor.remember, self._progress).next_requests
        evaluations = [evaluation.name for evaluation in self._sweep.to_run]

        def in_order(rows: Sequence[str], endings: Endings) -> list[Request]:
            return plain.next_requests(rows, evaluations, endings)

        return in_order

    def _disturbed(self, endings: Endings) -> dict[RequestKey, str]:
        """Return the requests during which an input changed once, with the reason to run each again.

        Whether the rows that had finished before an edit are worth their time again is for the user to decide.
        """
        today = self._tasks.today
        scored = {key: ending.attempt for key, (_, ending) in endings.items() if ending.attempt.succeeded}
        suspects = {
            key: attempt
            for key, attempt in scored.items()
            if attempt.builds_on or attempt.before.listings != attempt.after.listings
        }
        if suspects:
            today.read_again()
        changes = {key: today.unexplained(attempt) for key, attempt in suspects.items()}
        distinct = {change for own in changes.values() for change in own}
        if len({change.key for change in distinct}) < len(distinct):  # it goes on changing, so a repeat settles nothing
            return {}
        reasons = {key: today.why_stale(suspects[key]) for key, own in changes.items() if own}
        return {key: reason for key, reason in reasons.items() if reason}

    def _assigned(self, jobs: Iterator[Job | None]) -> Iterator[Job | None]:
        for job in jobs:
            yield job and dataclasses.replace(job, assignments=tuple(map(self._tasks.assignment, job.requests)))

    def _done(self, job: Job, endings: list[Ending]) -> None:
        left = self.dispatcher.rows_left - self._likely_done - {job.row.name}
        self._monitor.add(endings, len(left) + self._source.waiting, " in this round" if self._sweep.race else "")
        self._claims.release(job.row.name)
        self.dispatcher.report(job, endings)  # last, since a race then goes on to claim the row again

    def execute(self, servers: ServerPlan | None) -> None:
        """Run jobs until the scheduler requests no more. `servers` is for --serve."""
        sweep = self._sweep
        progress = self._progress
        jobs = self._assigned(self._claims.share(self.dispatcher.jobs(), progress))
        plan = MachinePlan(self._id, sweep.results, Path.cwd(), servers, sweep.url, not sweep.cold_harness)
        if sweep.executor == "ray":
            run_on_ray(jobs, sweep.jobs, sweep.ray_address, sweep.num_gpus, plan, self._done, progress)
        else:
            run_locally(jobs, sweep.jobs or 1, sweep.num_gpus, plan, self._tasks.today.readers, self._done, progress)
        self.dispatcher.collect()

    def _record_confirmed_rows(self, endings: Sequence[Ending]) -> None:
        """If the table calls a row outdated that this sweep has found done, record that this task is the latest."""
        unrecorded = {ending.outcome.label: ending.attempt for ending in endings if ending.is_unrecorded}
        stored = StoredSweeps(self._sweep.results).judged() if unrecorded else []
        if not any(evaluated.why_outdated and evaluated.outcome.label in unrecorded for evaluated in stored):
            return
        for attempt in unrecorded.values():
            if self._claims.take(attempt.row):
                record_reuse(self._tasks.history, attempt, self._sweep.recipe.policy)
                self._claims.release(attempt.row)

    def _comparison(self, has_failures: bool) -> Comparison:
        sweep = self._sweep
        folders = [sweep.results]
        policy = sweep.recipe.policy
        if not stored_evaluations(sweep.results):
            return Comparison()
        try:
            return compare(folders, sweep.directions, WhatToCompare(sweep.target, sweep.guard), policy)
        except MaterializeError:
            if not has_failures:
                raise
            return compare(folders, sweep.directions, WhatToCompare(), policy)  # the failed rows may be the cause

    def _show_findings_of_table(self, comparison: Comparison, labels: Collection[str]) -> None:
        """Some findings show only once the rows stand side by side. They go into outcome.json now."""
        for evaluated in (evaluated for row in comparison.stored for evaluated in row.current):
            attempt = evaluated.attempt
            if attempt and attempt.succeeded and attempt.outcome.label in labels and self._claims.take(attempt.row):
                is_last = not self._tasks.history.open_ids(attempt.row) and attempt.id in {
                    last.id for last in last_attempts(self._tasks.of_row(attempt.row)).values()
                }
                if is_last:
                    write_outcome(evaluated.folder, evaluated.outcome)
                self._claims.release(attempt.row)

    def conclude(self, findings: Sequence[Finding]) -> SweepResult:
        """Compare the folder's rows. `findings` belong to no row, and have been reported."""
        policy = self._sweep.recipe.policy
        endings = {ending.outcome.label: ending for _, ending in self.dispatcher.endings.values()}
        self._record_confirmed_rows(list(endings.values()))
        outcomes = {label: ending.outcome.judged(policy) for label, ending in endings.items()}
        comparison = self._comparison(any(outcome.status == "failed" for outcome in outcomes.values()))
        self._show_findings_of_table(comparison, endings)

        outdated: dict[str, list[str]] = {}
        for evaluated in (evaluated for row in comparison.stored for evaluated in row.evaluations):
            ending = endings.get(evaluated.outcome.label)
            if ending and ending.attempt.succeeded and ending.attempt.sweep == self._id:
                outcomes[evaluated.outcome.label] = evaluated.outcome
                if evaluated.why_outdated:
                    outdated.setdefault(evaluated.why_outdated, []).append(evaluated.outcome.label)
        for reason, labels in outdated.items():
            message = f"the task changed during the sweep, so the scores of {listed(labels)} do not count: {reason}"
            comparison.of_table += policy.judge([finding("task-changed", message)])

        self._monitor.save(with_samples=bool(comparison.rows))
        self._monitor.say(comparison.of_rows)
        self._monitor.say_shared()
        self._progress.report(comparison.of_table)
        self._monitor.say_time(is_served=self._sweep.serve or bool(self._sweep.url))
        comparison.of_table += policy.judge([*findings, *self._findings])
        failed = [
            label for label, outcome in outcomes.items() if outcome.status in ("failed", "interrupted", "running")
        ]
        return SweepResult(
            **vars(comparison),
            results=self._sweep.results,
            swept=list(dict.fromkeys(outcome.name for outcome in outcomes.values())),
            failures={
                label: with_log_tail(outcomes[label].error or outcomes[label].status, endings[label])
                for label in failed
            },
            is_stopped=self.dispatcher.is_stopped,
        )
