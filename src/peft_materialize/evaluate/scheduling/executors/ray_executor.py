"""Evaluating on a Ray cluster. Each actor merges into its own node's cache, so merged weights stay off the network."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError, library_errors, require
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Ending, Job
from peft_materialize.evaluate.attempts.row_run import RowRun

from .job_threads import Done, Jobs, JobThreads
from .machines import MachinePlan, open_machine
from .ray_actors import Actors

_TRIES = 4
_LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it on the head node


def _connect(ray: Any, address: str | None, stack: ExitStack) -> None:
    if ray.is_initialized():
        return
    try:
        ray.init(address=address or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise EnvironmentFailure(
            f"cannot connect to a Ray cluster at {address or 'the default address'}",
            "start one with ray start --head, or pass its --ray-address",
        ) from error
    stack.callback(ray.shutdown)


def _autoscaled_nodes() -> list[float]:
    """The GPUs of each node that the autoscaler may start. Ray has no call for this, so only `ray up` tells."""
    import yaml

    if not (path := Path(_LAUNCHER_CONFIG).expanduser()).is_file():
        return []
    with library_errors(f"cannot read {path}", "restore it with ray up"):
        kinds = yaml.safe_load(path.read_bytes()).get("available_node_types", {}).values()
        return [kind.get("resources", {}).get("GPU", 0) for kind in kinds for _ in range(kind.get("max_workers", 1))]


def _resources(ray: Any, gpus: float | None, progress: Progress) -> tuple[float, int]:
    """The GPUs to ask for each evaluation, and how many evaluations the cluster can hold."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    present, possible = [node.get("GPU", 0) for node in nodes], _autoscaled_nodes()
    if gpus is None:
        gpus = min(1, max(present + possible, default=0))
        if not gpus:
            progress.on_note("the cluster shows no GPU, so none is used. To wait for an autoscaler's, add --num-gpus 1")

    def room(nodes: list[float]) -> int:
        return sum(int(node / gpus) for node in nodes) if gpus else len(nodes)

    if not room(present):
        progress.on_warning(
            f"no node has {f'{gpus:g} GPU and ' if gpus else ''}a CPU now, so the sweep waits for the autoscaler. "
            "If the cluster has none, press Ctrl-C and lower --num-gpus"
        )
    return gpus, max(1, room(present), room(possible))


def run_on_ray(
    jobs: Jobs,
    at_once: int | None,
    address: str | None,
    gpus: float | None,
    plan: MachinePlan,
    done: Done,
    progress: Progress,
) -> None:
    """Run the jobs on a cluster, and call `done` for each. A job whose worker dies is tried again."""
    ray = require("ray", "ray")
    with ExitStack() as stack:
        _connect(ray, address, stack)
        gpus, fitting = _resources(ray, gpus, progress)
        actors = stack.enter_context(closing(Actors(ray, plan, gpus)))
        said: set[str] = set()  # each actor would repeat a note about the command

        def endings_of(job: Job) -> list[Ending]:
            progress.advance()
            with actors.running(job, progress) as (pending, cancel):
                while not ray.wait([pending], timeout=0.2)[0]:
                    if progress.cancelled.is_set():
                        cancel()
                        ray.wait([pending], timeout=30)  # it ends its command and frees its model
                        raise Cancelled
                endings, notes, warnings = ray.get(pending)
            for note in notes:
                if note not in said:
                    said.add(note)
                    progress.on_note(note)
            for warning in warnings:
                progress.on_warning(warning)
            return list(endings)

        def follow(job: Job) -> None:
            # The tries are counted here, since Ray would repeat for ever a job that runs out of memory.
            for tries in range(1, _TRIES + 1):
                try:
                    endings = endings_of(job)
                except Cancelled:
                    return
                except ray.exceptions.RayError as error:
                    if tries < _TRIES and not isinstance(error, ray.exceptions.RayTaskError):
                        continue
                    endings = _given_up(job, plan, _cause(ray, error), tries, progress)
                done(job, endings)
                return

        def tended() -> Iterator[Job | None]:
            for job in jobs:
                actors.close_if_idle()
                yield job

        with JobThreads(at_once or fitting, progress) as threads:
            for job in threads.when_there_is_room(tended()):
                threads.start(partial(follow, job))


def _cause(ray: Any, error: Exception) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "its node ran out of memory"
    return str(error).strip().splitlines()[-1]


def _given_up(job: Job, plan: MachinePlan, cause: str, tries: int, progress: Progress) -> list[Ending]:
    """Record the failure from the driver, since no worker is left to do it."""
    here = dataclasses.replace(plan, servers=None, keeps_warm=False)
    run = RowRun(job, open_machine(here, [{}], 1), progress)
    run.give_up(MaterializeError(f"Ray gave up on it after try {tries}: {cause}"))
    run.finish()
    return run.endings
