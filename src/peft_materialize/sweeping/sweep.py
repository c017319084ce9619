"""`sweep`: a command over the checkpoints of training runs."""

import dataclasses
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from ..adapters.files import open_adapter
from ..cache.entries import budget
from ..checkpoints.base import open_base
from ..checks.prompts import read_prompts
from ..errors import MaterializeError, os_errors
from ..kernels.kernel import Kernel
from ..options.recipe import Recipe
from ..progress import Progress
from ..results.directions import store_directions
from ..results.records import BASE, Record
from ..results.table import refuse_foreign_table
from ..serving.client import Client
from ..sources.locate import locate
from ..sources.location import LocalFolder, pinned
from ..vllm.launcher.installation import check_vllm
from ..vllm.launcher.server import Launch
from .claims import Claims
from .command import check_command, script_digests
from .executors.local_executor import gpu_slots, run_locally
from .executors.ray_executor import run_on_ray
from .job import Job
from .models.provider import CacheProvider, Provider
from .models.request_cache import refuse_shared_cache
from .models.served import ServerPlan, ServerProvider, UrlProvider
from .outcomes import Outcomes
from .rows import Rows
from .runs.checkpoints import Checkpoint, choose
from .runs.secured import Secured, Store
from .runs.watch import watching
from .settings import Sweep
from .trackers import Trackers


def _check_flags(sweep: Sweep) -> None:
    """What would fail for every checkpoint is refused once, before any of them."""
    if sweep.command or not sweep.recipe.dry_run:
        check_command(sweep.command, here=sweep.executor == "local")
    _check_serving(sweep)
    budget()
    read_prompts(sweep.recipe.prompts)
    refuse_foreign_table(sweep.results)
    if sweep.watch and sweep.selection.last:
        raise MaterializeError("--last has no meaning while --watch waits for more", "drop one of them")
    if sweep.executor == "local" and (sweep.ray_address or sweep.num_gpus is not None):
        raise MaterializeError("--ray-address and --num-gpus belong to Ray", "add --executor ray")
    if any(sweep.results == run or run.is_relative_to(sweep.results / BASE) for run in sweep.checkpoints):
        raise MaterializeError("--results would write into the checkpoints' own folders", "choose another folder")
    if sweep.executor == "local":
        gpu_slots(sweep.jobs or 1, sweep.serve)
        Kernel(sweep.recipe.device).check()


def _check_serving(sweep: Sweep) -> None:
    refuse_shared_cache(sweep.command)
    if sweep.serve and sweep.url:
        raise MaterializeError("--serve starts a server, and --url names a running one", "give one of them")
    if sweep.vllm_args and not sweep.serve:
        raise MaterializeError("--vllm-args are for the server that --serve starts", "add --serve, or drop them")
    if sweep.url and ((sweep.jobs or 1) > 1 or sweep.executor == "ray"):
        raise MaterializeError("the server of --url holds one checkpoint at a time", "use --serve for --jobs or Ray")
    if sweep.serve:
        Launch(sweep.vllm_args)
    if sweep.serve and sweep.executor == "local":
        check_vllm()


def _server_plan(sweep: Sweep) -> ServerPlan | None:
    """--watch keeps its copies below the results. A linked checkpoint and a first stage lie in runs of their own."""
    if not sweep.serve:
        return None
    adapters = [*map(Path, sweep.recipe.adapter), *(() if sweep.watch else (one.path for one in _chosen(sweep)))]
    runs = {*sweep.checkpoints, *(path.resolve().parent for path in adapters if path.exists())}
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
    stages = {text: open_adapter(text, recipe, progress) for text in recipe.adapter}
    adapters = [
        pinned(stages[text].label, commit)
        if (commit := stages[text].commit)
        else os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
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


def plan_sweep(sweep: Sweep, progress: Progress) -> list[Checkpoint]:
    """The checkpoints that it would take now."""
    with os_errors(sweep.results):
        chosen = _chosen(sweep)
        _check_flags(sweep)
        _pinned_recipe(sweep, progress)
    return chosen


def _checkpoints(sweep: Sweep, store: Store, stack: ExitStack, progress: Progress) -> Iterable[Secured | None]:
    if not sweep.watch:
        return [Secured(checkpoint) for checkpoint in _chosen(sweep)]
    runs = list(dict.fromkeys(sweep.checkpoints))
    for run in runs:
        progress.on_note(f"watching {run}" + ("" if os.path.lexists(run) else ", which is not there yet"))
    return stack.enter_context(watching(runs, sweep.selection, sweep.recipe, sweep.idle_timeout, store, progress))


def _warn_of_edited_scripts(sweep: Sweep, records: Iterable[Record], progress: Progress) -> None:
    """Most edits change no score, so they do not cost an evaluation unless the user says so."""
    for name, digest in script_digests(sweep.command, Path.cwd()).items():
        if older := [record.name for record in records if (record.scripts or {}).get(name, digest) != digest]:
            progress.on_warning(
                f"{name} has changed since it evaluated {len(older)} of the rows, such as {older[0]}. To evaluate "
                "them again, delete their folders or choose another --results"
            )


def run_sweep(sweep: Sweep, progress: Progress) -> list[Record]:
    """The outcomes of this run. The table in the results folder is rewritten after each evaluation."""
    with os_errors(sweep.results), ExitStack() as stack:
        _check_flags(sweep)
        store = stack.enter_context(closing(Store(sweep.results, progress)))
        checkpoints = _checkpoints(sweep, store, stack, progress)  # watching starts before the base is downloaded
        rows = Rows(sweep, _pinned_recipe(sweep, progress), store)
        sweep.results.mkdir(parents=True, exist_ok=True)
        store_directions(sweep.results, sweep.directions)
        trackers = stack.enter_context(closing(Trackers(sweep.report_to, sweep.results, progress)))
        claims = stack.enter_context(closing(Claims(sweep.results)))
        outcomes = Outcomes(sweep.results, claims, trackers, progress)
        stack.callback(outcomes.save)

        def done(job: Job, record: Record) -> None:
            if record.status != "interrupted":
                rows.done(job)
            outcomes.add(record)
            claims.release(job.name)

        jobs = claims.share(rows.jobs(checkpoints), progress)
        if sweep.executor == "ray":
            run_on_ray(jobs, sweep.jobs, sweep.ray_address, sweep.num_gpus, _server_plan(sweep), done, progress)
        else:
            run_locally(jobs, gpu_slots(sweep.jobs or 1, sweep.serve), _provider(sweep), done, progress)
        if not outcomes.records:
            _chosen(sweep)  # names the cause, if it is the folder or the steps
            runs = ", ".join(map(str, sweep.checkpoints))
            raise MaterializeError(f"no checkpoint of {runs} was complete in time", "raise --idle-timeout")
        _warn_of_edited_scripts(sweep, outcomes.records.values(), progress)
    return list(outcomes.records.values())
