"""`sweep`, from top to bottom: find the rows, see what is done already, run the rest, and compare."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import CheckFailed, MaterializeError, os_errors
from peft_materialize.common.findings import Finding, Policy, finding
from peft_materialize.common.locations.locate import exists, locate
from peft_materialize.common.locations.location import LocalFolder, pinned
from peft_materialize.common.options.places import as_place
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.base import open_base
from peft_materialize.merge.inputs.scan.checkpoint import scan_adapter
from peft_materialize.serve.client import Client
from peft_materialize.serve.merges import absolute

from . import recap
from .attempts.job import Answer, Job, Request
from .attempts.models.provider import RowProgress
from .attempts.models.served import ServerPlan
from .attempts.reuse import record_reuse
from .decide.compare import WhatToCompare, compare
from .decide.comparison import Comparison
from .decide.goals import matching, split_guard
from .monitor import Monitor, with_log_tail
from .preflight import check_flags
from .results.attempts import last_attempts
from .results.directions import store_directions
from .results.memory import Memory, read_memory
from .results.names import listed
from .results.outcome import write_outcome
from .results.rows import Row, StoredSweeps, read_rows, stored_evaluations
from .runs.checkpoints import Checkpoint, choose, run_folder, split_glob
from .runs.secured import Store
from .runs.watch import watching
from .scheduling import plain
from .scheduling.claims import Claims
from .scheduling.dispatcher import Answers, Dispatcher, NextRequests
from .scheduling.executors.local_executor import run_locally
from .scheduling.executors.machines import MachinePlan
from .scheduling.executors.ray_executor import run_on_ray
from .scheduling.plain import RequestKey
from .scheduling.racing import Racing
from .scheduling.row_models import ChosenRows, RowSource, WatchedRows
from .settings import Sweep
from .tasks import SweepTasks
from .trackers import Trackers


@dataclass(repr=False, kw_only=True)
class SweepResult(Comparison):
    """The comparison of all rows in the folder, earlier sweeps' too."""

    results: Path
    swept: list[str] = field(default_factory=list)  # the rows that this sweep took
    failures: dict[str, str] = field(default_factory=dict)  # its evaluations that failed, with the cause
    is_stopped: bool = False  # the first rows all failed in the same way, so it left the rest
    plan: recap.SweepPlan | None = None  # all that a dry run gives

    def as_json(self) -> dict[str, Any]:
        return {"results": str(self.results), "checkpoints": msgspec.to_builtins(self.rows)} | super().as_json()

    def table(self, metrics: Collection[str] | None = None) -> list[list[str]]:
        if not self.plan:
            return super().table(metrics)
        lines = [[row.name, row.evaluation or "", str(row.would_run), row.reason] for row in self.plan.rows]
        return [["name", "evaluation", "would run", "since"], *lines]

    def check(self, policy: Policy) -> None:
        """Raise if one of this sweep's rows failed. The error has this as its `result`."""
        if not self.is_stopped:
            self.enforce(policy, self.swept)
        if not self.failures:
            return
        name, cause = next(iter(self.failures.items()))
        error = CheckFailed(f"{listed(list(self.failures))} failed. {name}: {cause}")
        if self.is_stopped:
            error = CheckFailed(
                f"{listed(list(self.failures))} failed in the same way, so the sweep stopped. {name}: {cause}",
                "mend that, and sweep again. If only these checkpoints are at fault, leave them out with --steps",
            )
        error.result = self  # type: ignore[attr-defined]
        raise error


def run_sweep(sweep: Sweep, progress: Progress) -> SweepResult:
    """Run a sweep. A row that fails raises nothing until `SweepResult.check`."""
    if sweep.recipe.dry_run:
        return SweepResult(results=sweep.results, plan=_plan(sweep, progress))
    progress.on_note(f"sweeping {listed([str(run) for run in sweep.checkpoints])} into {sweep.results}")
    own = RowProgress(progress)  # it keeps the findings that belong to no row
    with os_errors(sweep.results), ExitStack() as stack:
        check_flags(sweep)
        sweep = _with_run_folders(sweep, progress)
        own.report(recap.lost_checkpoints(sweep, [stored.outcome for stored in stored_evaluations(sweep.results)]))
        progress.report(own.findings)
        said = len(own.findings)
        sweep, source = stack.enter_context(_rows_of(sweep, own, progress))

        sweep.results.mkdir(parents=True, exist_ok=True)
        store_directions(sweep.results, sweep.directions)
        trackers = stack.enter_context(closing(Trackers(sweep.report_to, sweep.results, progress)))
        claims = stack.enter_context(closing(Claims(sweep.results)))
        monitor = Monitor(sweep.results, sweep.recipe.policy, claims, trackers, progress)
        stack.callback(monitor.save)
        stack.enter_context(_goals_stored(sweep, monitor))

        running = _Running(sweep, source, claims, monitor, progress)
        running.execute()
        progress.report(own.findings[said:])
        if not running.dispatcher.answers:
            _chosen(sweep)  # names the cause, if it is the folder or the steps
            names = ", ".join(map(str, sweep.checkpoints))
            raise MaterializeError(f"no checkpoint of {names} was complete in time", "raise --idle-timeout")
        return running.conclude(own.findings)


def _plan(sweep: Sweep, progress: Progress) -> recap.SweepPlan:
    """Return the checkpoints that it would take now, and which rows would run."""
    with os_errors(sweep.results):
        sweep = _with_run_folders(sweep, progress)
        chosen = _chosen(sweep)
        check_flags(sweep)
        sweep = dataclasses.replace(sweep, recipe=_pinned_recipe(sweep, progress))
        tasks = SweepTasks(sweep, "a dry run", claims=None)
        stored = read_rows(sweep.results, sweep.recipe.policy)
        tasks.note_refused(stored)
        progress.report(tasks.findings(stored))
        rows = list(recap.plan_rows(sweep, ChosenRows(sweep, chosen).rows, tasks, progress))
    return recap.SweepPlan([str(checkpoint.path) for checkpoint in chosen], rows)


def _with_run_folders(sweep: Sweep, progress: Progress) -> Sweep:
    """Put its only run in the place of a folder that holds runs."""
    runs = {given: run_folder(given) for given in sweep.checkpoints}
    for given, run in runs.items():
        if run != given:
            progress.on_note(f"{given} holds one run, {run}")
    return dataclasses.replace(sweep, checkpoints=tuple(dict.fromkeys(runs.values())))


def _chosen(sweep: Sweep) -> list[Checkpoint]:
    return [checkpoint for run in sweep.checkpoints for checkpoint in choose(run, sweep.selection)]


def _pinned_recipe(sweep: Sweep, progress: Progress) -> Recipe:
    """Return the recipe with inputs that mean the same files for every checkpoint, and on every machine."""
    recipe = sweep.recipe
    if sweep.url:
        served = Client(sweep.url).status().served
        recipe = dataclasses.replace(recipe, base=recipe.base or served.base)
    adapters = []
    for text in recipe.adapter:
        stage = scan_adapter(text, recipe, progress)
        adapters.append(pinned(stage.label, stage.commit) if stage.commit else absolute(text))
    recipe = dataclasses.replace(recipe, adapter=tuple(adapters))
    if recipe.base is None:
        return recipe
    location = open_base(locate(recipe.base, recipe, progress, by_range=recipe.dry_run)).location
    if isinstance(location, LocalFolder) and location.path.resolve() == sweep.results:
        raise MaterializeError("--results is the base's folder, which the table would change", "choose another folder")
    return dataclasses.replace(recipe, base=pinned(location.label, location.commit))


@contextmanager
def _rows_of(sweep: Sweep, own: RowProgress, progress: Progress) -> Iterator[tuple[Sweep, RowSource]]:
    """Give the sweep with its inputs pinned, and its rows. Watching starts before the base is downloaded."""
    if not sweep.watch:
        chosen = _chosen(sweep)
        sweep = dataclasses.replace(sweep, recipe=_pinned_recipe(sweep, progress))
        yield sweep, ChosenRows(sweep, chosen)
        return
    for run in sweep.checkpoints:
        progress.on_note(f"watching {run}" + ("" if exists(split_glob(run)[0]) else ", which is not there yet"))
    with (
        closing(Store(sweep.results, progress)) as store,
        watching(sweep.checkpoints, sweep.selection, sweep.recipe, sweep.idle_timeout, store, own) as coming,
    ):
        sweep = dataclasses.replace(sweep, recipe=_pinned_recipe(sweep, progress))
        yield sweep, WatchedRows(sweep, coming, store)


@contextmanager
def _goals_stored(sweep: Sweep, monitor: Monitor) -> Iterator[None]:
    """Store the target and the guards now, so that an interrupted sweep keeps them. A mistyped one does not stay."""
    earlier = read_memory(sweep.results)

    def store(memory: Memory) -> None:
        memory.target = sweep.target
        memory.guard = sweep.guard

    def take_back_unknown(memory: Memory) -> None:
        metrics = {name for row in read_rows(sweep.results, Policy()) for name in row.scores(partial=True)}

        def is_known(name: str) -> bool:
            try:
                return not metrics or bool(matching(name, metrics))
            except MaterializeError:
                return False

        if not all(map(is_known, sweep.target)):
            memory.target = earlier.target
        known = [guard for guard in sweep.guard if is_known(split_guard(guard).name)]
        if len(known) < len(sweep.guard):
            memory.guard = tuple(dict.fromkeys([*earlier.guard, *known]))

    monitor.remember(store)
    try:
        yield
    except MaterializeError as error:
        if type(error) is MaterializeError:
            monitor.remember(take_back_unknown)
        raise


def _server_plan(sweep: Sweep) -> ServerPlan | None:
    """--watch keeps its copies below the results. A linked checkpoint and a first stage lie in runs of their own."""
    if not sweep.serve:
        return None
    adapters = list(map(as_place, sweep.recipe.adapter))
    if not sweep.watch:
        adapters += [checkpoint.path for checkpoint in _chosen(sweep)]
    runs = {split_glob(run)[0] for run in sweep.checkpoints}
    runs |= {(place.resolve() if isinstance(place, Path) else place).parent for place in adapters if exists(place)}
    return ServerPlan(sweep.vllm_args, (*runs, sweep.results), sweep.results)


class _Running:
    """A sweep whose results folder is open."""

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
        self.dispatcher = Dispatcher(source, self._scheduler(stored), self._unsettled, progress)

    def _scheduler(self, stored: Sequence[Row]) -> NextRequests:
        if self._sweep.race:
            return Racing(self._sweep, stored, self._monitor.remember, self._progress).next_requests
        evaluations = [evaluation.name for evaluation in self._sweep.to_run]

        def in_order(rows: Sequence[str], answers: Answers) -> list[Request]:
            return plain.next_requests(rows, evaluations, answers)

        return in_order

    def _unsettled(self, answers: Answers) -> dict[RequestKey, str]:
        """Return the requests during which an input changed once, with the reason to run each again.

        Whether the rows that had finished before an edit are worth their time again is for the user to decide.
        """
        today = self._tasks.today
        scored = {key: answer.attempt for key, (_, answer) in answers.items() if answer.attempt.succeeded}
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

    def _done(self, job: Job, answers: list[Answer]) -> None:
        left = self.dispatcher.rows_left - self._likely_done - {job.row.name}
        self._monitor.add(answers, len(left) + self._source.waiting, " in this round" if self._sweep.race else "")
        self._claims.release(job.row.name)
        self.dispatcher.report(job, answers)  # last, since a race then goes on to claim the row again

    def execute(self) -> None:
        sweep, progress = self._sweep, self._progress
        jobs = self._assigned(self._claims.share(self.dispatcher.jobs(), progress))
        plan = MachinePlan(self._id, sweep.results, Path.cwd(), _server_plan(sweep), sweep.url, not sweep.cold_harness)
        if sweep.executor == "ray":
            run_on_ray(jobs, sweep.jobs, sweep.ray_address, sweep.num_gpus, plan, self._done, progress)
        else:
            run_locally(jobs, sweep.jobs or 1, sweep.num_gpus, plan, self._tasks.today.readers, self._done, progress)
        self.dispatcher.collect()

    def _record_confirmed_rows(self, answers: Sequence[Answer]) -> None:
        """If the table calls a row outdated that this sweep has found done, record that this task is the latest."""
        unrecorded = {answer.outcome.label: answer.attempt for answer in answers if answer.is_unrecorded}
        stored = StoredSweeps(self._sweep.results).judged() if unrecorded else []
        if not any(evaluated.why_outdated and evaluated.outcome.label in unrecorded for evaluated in stored):
            return
        for attempt in unrecorded.values():
            if self._claims.take(attempt.row):
                record_reuse(self._tasks.history, attempt, self._sweep.recipe.policy)
                self._claims.release(attempt.row)

    def _comparison(self, has_failures: bool) -> Comparison:
        sweep = self._sweep
        folders, policy = [sweep.results], sweep.recipe.policy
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
        answers = {answer.outcome.label: answer for _, answer in self.dispatcher.answers.values()}
        self._record_confirmed_rows(list(answers.values()))
        outcomes = {label: answer.outcome.judged(policy) for label, answer in answers.items()}
        comparison = self._comparison(any(outcome.status == "failed" for outcome in outcomes.values()))
        self._show_findings_of_table(comparison, answers)

        outdated: dict[str, list[str]] = {}
        for evaluated in (evaluated for row in comparison.stored for evaluated in row.evaluations):
            answer = answers.get(evaluated.outcome.label)
            if answer and answer.attempt.succeeded and answer.attempt.sweep == self._id:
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
                label: with_log_tail(outcomes[label].error or outcomes[label].status, answers[label])
                for label in failed
            },
            is_stopped=self.dispatcher.is_stopped,
        )
