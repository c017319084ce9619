"""Evaluating on a Ray cluster. Each task merges into its own node's cache, so merged weights stay off the network."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import Cancelled, EnvironmentFailure, library_errors, require
from ...progress import Progress
from ...results.records import Record, write_record
from ...serving.merges import Warnings
from ..job import Job, new_record
from ..models.provider import CacheProvider
from ..models.served import ServerPlan
from .job_threads import Jobs, JobThreads
from .ray_servers import Actors, Pending, evaluate_on_node

_TRIES = 4
_LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it on the head node


def _on_node(job: Job) -> tuple[Record, list[str]]:
    with closing(CacheProvider()) as provider:
        return evaluate_on_node(job, provider, Warnings())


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
    servers: ServerPlan | None,
    done: Callable[[Job, Record], None],
    progress: Progress,
) -> None:
    ray = require("ray", "ray")
    with ExitStack() as stack:
        _connect(ray, address, stack)
        gpus, fitting = _resources(ray, gpus, progress)
        # The tries are counted here: with any retries of its own, Ray repeats a task that ran out of memory for ever.
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=0, scheduling_strategy="SPREAD")(_on_node)

        actors = servers and stack.enter_context(closing(Actors(ray, servers, gpus)))

        def as_task(job: Job) -> AbstractContextManager[Pending]:
            pending = task.remote(job)
            return nullcontext((pending, partial(ray.cancel, pending)))

        def outcome_of(job: Job) -> tuple[Record, list[str]]:
            progress.advance()
            with actors.running(job, progress) if actors else as_task(job) as (pending, cancel):
                while not ray.wait([pending], timeout=0.2)[0]:
                    if progress.cancelled.is_set():
                        cancel()
                        ray.wait([pending], timeout=30)  # it ends its command and frees its model
                        raise Cancelled
                outcome: tuple[Record, list[str]] = ray.get(pending)
                return outcome

        def follow(job: Job) -> None:
            for tries in range(1, _TRIES + 1):
                try:
                    record, warnings = outcome_of(job)
                except Cancelled:
                    return
                except ray.exceptions.RayError as error:
                    if tries < _TRIES and not isinstance(error, ray.exceptions.RayTaskError):
                        continue
                    record, warnings = _given_up(job, ray, error, tries), []
                for warning in warnings:
                    progress.on_warning(warning)
                done(job, record)
                return

        with JobThreads(at_once or fitting, progress) as threads:
            for job in threads.when_there_is_room(jobs):
                threads.start(partial(follow, job))


def _given_up(job: Job, ray: Any, error: Exception, tries: int) -> Record:
    out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
    cause = "its node ran out of memory" if out_of_memory else str(error).strip().splitlines()[-1]
    record = new_record(job)
    record.status, record.error = "failed", f"Ray gave up on it after try {tries}: {cause}"
    with suppress(OSError):
        job.folder.mkdir(exist_ok=True)
        write_record(job.folder, record)
    return record
