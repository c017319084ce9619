"""`sweep`: scheduler -> job -> executor -> reader -> store, and at the end the verdict."""

import dataclasses
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import CheckFailed, MaterializeError, os_errors
from peft_materialize.common.findings import Finding, Policy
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
from .attempts.evaluation_run import RowProgress
from .attempts.evaluators.dependencies import Dependencies
from .attempts.job import Job
from .attempts.models.provider import CacheProvider, Provider
from .attempts.models.served import ServerPlan, ServerProvider, UrlProvider
from .decide.compare import WhatToCompare, compare
from .decide.comparison import Comparison
from .monitor import Monitor
from .preflight import check_flags
from .results.directions import store_directions
from .results.memory import Memory, read_memory
from .results.names import listed
from .results.outcome import Outcome, read_outcome, write_outcome
from .results.rows import stored_evaluations
from .runs.checkpoints import Checkpoint, choose, find_checkpoints, local_folders, split_glob
from .runs.secured import Secured, Store
from .runs.watch import watching
from .scheduling.claims import Claims
from .scheduling.executors.local_executor import gpu_slots, run_locally
from .scheduling.executors.ray_executor import run_on_ray
from .scheduling.in_order import InOrder, RowMaker, Scheduler, Watching
from .scheduling.race import Race
from .settings import Sweep
from .trackers import Trackers


@dataclass(repr=False, kw_only=True)
class SweepResult(Comparison):
    """The comparison of all rows in the folder, earlier sweeps' too."""

    results: Path
    swept: list[str] = field(default_factory=list)  # the rows that this sweep took
    failures: dict[str, str] = field(default_factory=dict)  # its evaluations that failed, with the cause
    plan: recap.SweepPlan | None = None  # all that a dry run gives

    def as_json(self) -> dict[str, Any]:
        return {"results": str(self.results), "checkpoints": msgspec.to_builtins(self.rows)} | super().as_json()

    def table(self, metrics: Collection[str] | None = None) -> list[list[str]]:
        if not self.plan:
            return super().table(metrics)
        lines = [[row.name, row.evaluation or "", str(row.would_run), row.reason] for row in self.plan.rows]
        return [["name", "evaluation", "would run", "since"], *lines]

    def check(self, policy: Policy) -> None:
        """Raises if one of this sweep's rows failed. The error has this as its `result`."""
        self.enforce(policy, self.swept)
        if self.failures:
            name, cause = next(iter(self.failures.items()))
            error = CheckFailed(f"{listed(list(self.failures))} failed. {name}: {cause}")
            error.result = self  # type: ignore[attr-defined]
            raise error


def _server_plan(sweep: Sweep) -> ServerPlan | None:
    """--watch keeps its copies below the results. A linked checkpoint and a first stage lie in runs of their own."""
    if not sweep.serve:
        return None
    adapters = [*map(as_place, sweep.recipe.adapter), *(() if sweep.watch else (one.path for one in _chosen(sweep)))]
    runs = {split_glob(run)[0] for run in sweep.checkpoints}
    runs |= {(one.resolve() if isinstance(one, Path) else one).parent for one in adapters if exists(one)}
    return ServerPlan(sweep.vllm_args, (*runs, sweep.results), sweep.results)


def _provider(sweep: Sweep) -> Provider:
    if plan := _server_plan(sweep):
        return ServerProvider(plan)
    return UrlProvider(sweep.url) if sweep.url else CacheProvider()


def _pinned_recipe(sweep: Sweep, progress: Progress) -> Recipe:
    """Its inputs mean the same files for every checkpoint, and on every machine."""
    recipe = sweep.recipe
    if sweep.url:
        served = Client(sweep.url).status().served
        recipe = dataclasses.replace(recipe, base=recipe.base or served.base)
    stages = {text: scan_adapter(text, recipe, progress) for text in recipe.adapter}
    adapters = [
        pinned(stages[text].label, commit) if (commit := stages[text].commit) else absolute(text)
        for text in recipe.adapter
    ]
    recipe = dataclasses.replace(recipe, adapter=tuple(adapters))
    if recipe.base is None:
        return recipe
    location = open_base(locate(recipe.base, recipe, progress, by_range=recipe.dry_run)).location
    if isinstance(location, LocalFolder) and location.path.resolve() == sweep.results:
        raise MaterializeError("--results is the base's folder, which the table would change", "choose another folder")
    return dataclasses.replace(recipe, base=pinned(location.label, location.commit))


def _chosen(sweep: Sweep) -> list[Checkpoint]:
    return [checkpoint for run in dict.fromkeys(sweep.checkpoints) for checkpoint in choose(run, sweep.selection)]


def _dependencies(sweep: Sweep) -> Dependencies:
    models = [Path(text) for text in (sweep.recipe.base, *sweep.recipe.adapter) if text]
    found = (one.folder for run in sweep.checkpoints if isinstance(run, Path) for one in find_checkpoints(run))
    ours = [sweep.results, *models, *(folder for folder in found if isinstance(folder, Path))]
    runs = local_folders(sweep.checkpoints)
    return Dependencies(sweep.to_run, sweep.depends, ours, runs, read_memory(sweep.results))


def _jobs(rows: RowMaker, checkpoints: Iterable[Checkpoint]) -> list[Job]:
    return [job for checkpoint in checkpoints for job in rows.jobs_of(Secured(checkpoint), checkpoint.path)]


def _plan(sweep: Sweep, progress: Progress) -> recap.SweepPlan:
    """The checkpoints that it would take now, and which rows would run."""
    with os_errors(sweep.results):
        chosen = _chosen(sweep)
        check_flags(sweep)
        sweep = dataclasses.replace(sweep, recipe=_pinned_recipe(sweep, progress))
        jobs = _jobs(RowMaker(sweep, _dependencies(sweep).evaluations), chosen)
        rows = [row for job in jobs for row in recap.plan_rows(job, sweep.keep_scores, progress)]
    return recap.SweepPlan([str(one.path) for one in chosen], rows)


def _execute(sweep: Sweep, scheduler: Scheduler, claims: Claims, monitor: Monitor, progress: Progress) -> None:
    def done(job: Job, outcomes: list[Outcome]) -> None:
        monitor.add(job, outcomes, max(0.0, scheduler.work_left(job)))
        claims.release(job.name)
        scheduler.report(job, outcomes)  # last, since a race then goes on to claim the row again

    jobs = claims.share(scheduler.jobs(), progress)
    if sweep.executor == "ray":
        run_on_ray(jobs, sweep.jobs, sweep.ray_address, sweep.num_gpus, _server_plan(sweep), done, progress)
    else:
        run_locally(jobs, gpu_slots(sweep.jobs or 1, sweep.serve, sweep.num_gpus), _provider(sweep), done, progress)


def _comparison(sweep: Sweep, monitor: Monitor) -> Comparison:
    folders, policy = [sweep.results], sweep.recipe.policy
    if not stored_evaluations(sweep.results):
        return Comparison()
    try:
        comparison = compare(folders, sweep.directions, WhatToCompare(sweep.target, sweep.guard), policy)
    except MaterializeError:
        if not any(outcome.status == "failed" for outcome in monitor.outcomes.values()):
            raise
        return compare(folders, sweep.directions, WhatToCompare(), policy)  # the failed rows may be the cause

    def note_goals(memory: Memory) -> None:
        memory.target, memory.guard = sweep.target, sweep.guard

    monitor.remember(note_goals)
    return comparison


def _conclude(
    sweep: Sweep, monitor: Monitor, claims: Claims, findings: list[Finding], progress: Progress
) -> SweepResult:
    """Some findings show only once the rows stand side by side. They go into this sweep's outcomes now."""
    comparison, outcomes = _comparison(sweep, monitor), dict(monitor.outcomes)
    for one in (one for row in comparison.stored for one in row.current if one.outcome.label in outcomes):
        ours = outcomes[one.outcome.label]
        if (ours.is_evaluated or ours.parts) and claims.take(ours.name):
            outcomes[ours.label] = one.outcome
            if (stored := read_outcome(one.folder)) and stored.started == one.outcome.started and stored != one.outcome:
                write_outcome(one.folder, one.outcome)
            claims.release(ours.name)
    monitor.save(even_if_unchanged=bool(comparison.rows))
    monitor.say(comparison.of_rows)
    progress.report(comparison.of_table)
    comparison.of_table += sweep.recipe.policy.judge(findings)
    failed = [one for one in outcomes.values() if one.status not in ("ok", "skipped", "dropped", "partial")]
    return SweepResult(
        **vars(comparison),
        results=sweep.results,
        swept=list(dict.fromkeys(outcome.name for outcome in outcomes.values())),
        failures={outcome.label: outcome.error or outcome.status for outcome in failed},
    )


def run_sweep(sweep: Sweep, progress: Progress) -> SweepResult:
    """A row that fails does not stop it, and raises nothing until `SweepResult.check`."""
    if sweep.recipe.dry_run:
        return SweepResult(results=sweep.results, plan=_plan(sweep, progress))
    runs, own = list(dict.fromkeys(sweep.checkpoints)), RowProgress(progress)  # `own` keeps the findings of no row
    with os_errors(sweep.results), ExitStack() as stack:
        check_flags(sweep)
        stored = stored_evaluations(sweep.results)
        lost = list(recap.losses(sweep.results, runs, sweep.selection, stored, sweep.watch))
        progress.report(lost)
        if sweep.watch:  # it starts before the base is downloaded
            store = stack.enter_context(closing(Store(sweep.results, progress)))
            for run in runs:
                progress.on_note(f"watching {run}" + ("" if exists(split_glob(run)[0]) else ", which is not there yet"))
            coming = stack.enter_context(watching(runs, sweep.selection, sweep.recipe, sweep.idle_timeout, store, own))
        else:
            chosen = _chosen(sweep)
        sweep = dataclasses.replace(sweep, recipe=_pinned_recipe(sweep, progress))
        dependencies = _dependencies(sweep)
        rows = RowMaker(sweep, evaluations := dependencies.evaluations)
        jobs = [] if sweep.watch else _jobs(rows, chosen)

        sweep.results.mkdir(parents=True, exist_ok=True)
        store_directions(sweep.results, sweep.directions)
        trackers = stack.enter_context(closing(Trackers(sweep.report_to, sweep.results, progress)))
        claims = stack.enter_context(closing(Claims(sweep.results)))
        monitor = Monitor(sweep.results, claims, trackers, progress)
        stack.callback(monitor.save)
        monitor.remember(dependencies.note_start)
        if sweep.keep_scores:
            recap.keep_scores(stored, evaluations)
        chosen_names = {job.name for job in jobs}
        taken = [one for one in stored if sweep.watch or one.outcome.name in chosen_names]
        for message in recap.changed_paths(taken, evaluations, sweep.results):
            progress.on_note(message)

        scheduler: Scheduler
        if sweep.watch:
            scheduler = Watching(coming, rows, store, len(sweep.scales) or 1)
        elif sweep.race:
            scheduler = Race(sweep, jobs, monitor.note_race, progress)
        else:
            scheduler = InOrder(jobs, recap.likely_done(stored, evaluations))
        try:
            _execute(sweep, scheduler, claims, monitor, progress)
        finally:
            monitor.remember(dependencies.note_end)
        progress.report(own.findings)
        if not monitor.outcomes:
            _chosen(sweep)  # names the cause, if it is the folder or the steps
            names = ", ".join(map(str, runs))
            raise MaterializeError(f"no checkpoint of {names} was complete in time", "raise --idle-timeout")
        return _conclude(sweep, monitor, claims, [*lost, *own.findings], progress)
