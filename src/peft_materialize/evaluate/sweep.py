"""`sweep`, from top to bottom: find the rows, see what is done already, run the rest, and compare."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.findings import Policy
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
from .attempts.models.provider import RowProgress
from .attempts.models.served import ServerPlan
from .decide.goals import matching, split_guard
from .monitor import Monitor
from .preflight import check_flags
from .results.directions import store_directions
from .results.memory import Memory, read_memory
from .results.names import listed
from .results.rows import read_rows, stored_evaluations
from .running_sweep import RunningSweep
from .runs.checkpoints import Checkpoint, choose, run_folder, split_glob
from .runs.secured import Store
from .runs.watch import watching
from .scheduling.claims import Claims
from .scheduling.row_models import ChosenRows, RowSource, WatchedRows
from .settings import Sweep
from .sweep_result import SweepResult
from .tasks import SweepTasks
from .trackers import Trackers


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

        running = RunningSweep(sweep, source, claims, monitor, progress)
        running.execute(_server_plan(sweep))
        progress.report(own.findings[said:])
        if not running.dispatcher.endings:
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
