"""`sweep`: a command over the checkpoints of a training run."""

import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..adapters.files import find_weights
from ..cache.entries import budget
from ..checkpoints.base import open_base
from ..checkpoints.hub import locate
from ..checkpoints.location import LocalFolder, pinned
from ..checks.prompts import read_prompts
from ..errors import MaterializeError, os_errors
from ..kernels.kernel import Kernel
from ..options.declaration import option, switch
from ..options.parsers import OneOf, parse_amount, parse_count, parse_path, parse_text
from ..options.recipe import Recipe
from ..progress import Progress
from ..units import parse_duration
from .checkpoints import Checkpoint, Selection, choose, parse_steps, watch
from .command import check_command
from .job import Job
from .local_executor import run_locally
from .ray_executor import run_on_ray
from .records import BASE, Record, read_records, refuse_foreign_table, save_table, sweep_warnings


@dataclass(frozen=True)
class WhatToSweep:
    checkpoints: Path = option(None, parse_path, "the training run's folder", "DIR")
    results: Path = option(None, parse_path, "gets a folder for each checkpoint, and the table", "DIR")
    steps: tuple[range, ...] = option((), parse_steps, "only these steps, such as 100,200,500-900 or 0-9000:1000")
    every: int = option(1, parse_count, "only the Nth, 2Nth, ... checkpoint", "N")
    last: int | None = option(None, parse_count, "only the last N checkpoints", "N", bare="1")
    include_base: bool = switch("evaluate the base too, with the checkpoints' tokenizer and template")
    watch: bool = switch("follow a run that is still training")
    idle_timeout: float | None = option(
        None, parse_duration, "stop watching after this long with no new checkpoint, such as 2h", "TIME"
    )
    jobs: int | None = option(
        None, parse_count, "evaluations at once; locally, each gets one GPU of CUDA_VISIBLE_DEVICES", "N"
    )
    executor: str = option("local", OneOf(("local", "ray")), "where to run")
    ray_address: str | None = option(None, parse_text, "default: the cluster that this machine is part of", "ADDRESS")
    num_gpus: float | None = option(
        None, parse_amount, "for each evaluation on Ray; default: 1 if the cluster has any", "N"
    )


@dataclass(frozen=True, kw_only=True)
class Sweep(WhatToSweep):
    recipe: Recipe  # each checkpoint takes the place of its adapter
    command: tuple[str, ...]

    @property
    def selection(self) -> Selection:
        return Selection(self.steps, self.every, self.last)


def _checked_recipe(sweep: Sweep, progress: Progress) -> Recipe:
    """What would fail for every checkpoint is refused once, before any of them."""
    if sweep.command or not sweep.recipe.dry_run:
        check_command(sweep.command, here=sweep.executor == "local")
    budget()
    read_prompts(sweep.recipe.prompts)
    refuse_foreign_table(sweep.results)
    if sweep.watch and sweep.selection.last:
        raise MaterializeError("--last has no meaning while --watch waits for more", "drop one of them")
    if sweep.executor == "local" and (sweep.ray_address or sweep.num_gpus is not None):
        raise MaterializeError("--ray-address and --num-gpus belong to Ray", "add --executor ray")
    if sweep.results == sweep.checkpoints or sweep.checkpoints.is_relative_to(sweep.results / BASE):
        raise MaterializeError("--results would write into the checkpoints' own folders", "choose another folder")
    if sweep.executor == "local":
        Kernel(sweep.recipe.device).check()
    if sweep.recipe.base is None:
        return sweep.recipe
    location = open_base(locate(sweep.recipe.base, sweep.recipe, progress, by_range=sweep.recipe.dry_run)).location
    if isinstance(location, LocalFolder) and location.path.resolve() == sweep.results:
        raise MaterializeError("--results is the base's folder, which the table would change", "choose another folder")
    return dataclasses.replace(sweep.recipe, base=pinned(location.label, location.commit))


def _jobs(sweep: Sweep, recipe: Recipe, checkpoints: Iterable[Checkpoint]) -> Iterator[Job]:
    def job(name: str, step: int, checkpoint: Checkpoint, scale: tuple[float, ...]) -> Job:
        own = dataclasses.replace(recipe, adapter=(str(checkpoint.path),), scale=scale)
        return Job(name, step, own, sweep.command, sweep.results / name, Path.cwd())

    base_is_due = sweep.include_base
    for checkpoint in checkpoints:
        if base_is_due and find_weights(LocalFolder(checkpoint.path)):
            base_is_due = False
            yield job(BASE, 0, checkpoint, (0.0,))  # the base's weights, with the checkpoint's tokenizer and template
        yield job(checkpoint.path.name, checkpoint.step, checkpoint, recipe.scale)


def plan_sweep(sweep: Sweep, progress: Progress) -> list[Checkpoint]:
    """The checkpoints that it would take now."""
    with os_errors(sweep.results):
        chosen = choose(sweep.checkpoints, sweep.selection)
        _checked_recipe(sweep, progress)
    return chosen


def run_sweep(sweep: Sweep, progress: Progress) -> list[Record]:
    """The outcomes of this run. The table in the results folder is rewritten after each."""
    outcomes: dict[str, Record] = {}
    lock = threading.Lock()

    def done(record: Record) -> None:
        with lock, os_errors(sweep.results):
            outcomes[record.name] = record
            sweep.results.mkdir(parents=True, exist_ok=True)
            save_table(sweep.results)
            for warning in record.warnings:
                progress.on_warning(f"{record.name}: {warning}")
            if record.error:
                progress.on_warning(f"{record.name} {record.status}: {record.error}")
            else:
                progress.on_note(f"{record.name}: {'done earlier' if record.resumed else record.status}")

    with os_errors(sweep.results):
        checkpoints: Iterable[Checkpoint]
        if sweep.watch:
            progress.on_note(
                f"watching {sweep.checkpoints}"
                + ("" if os.path.lexists(sweep.checkpoints) else ", which is not there yet")
            )
            checkpoints = watch(sweep.checkpoints, sweep.selection, sweep.idle_timeout, progress)
        else:
            checkpoints = choose(sweep.checkpoints, sweep.selection)
        jobs = _jobs(sweep, _checked_recipe(sweep, progress), checkpoints)
        if sweep.executor == "ray":
            run_on_ray(jobs, sweep.jobs, sweep.ray_address, sweep.num_gpus, done, progress)
        else:
            run_locally(jobs, sweep.jobs or 1, done, progress)
        if not outcomes:
            choose(sweep.checkpoints, sweep.selection)  # names the cause, if it is the folder or the steps
            raise MaterializeError(f"no checkpoint of {sweep.checkpoints} was complete in time", "raise --idle-timeout")
        for warning in sweep_warnings(read_records(sweep.results)):
            progress.on_warning(warning)
    return list(outcomes.values())
