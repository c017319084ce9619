"""Evaluating on a Ray cluster. Each task merges into its own node's cache, so merged weights stay off the network."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ..cache.entries import remove_entry
from ..errors import EnvironmentFailure, MaterializeError, require
from ..progress import Progress
from .job import Attempt, Job
from .job_threads import JobThreads
from .records import Record, write_record

_RETRIES = 3


class _Collected(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []

    def on_warning(self, message: str) -> None:
        self.warnings.append(message)


def _on_node(job: Job) -> tuple[Record, list[str]]:
    made: set[str] = set()
    attempt = Attempt(job, made, progress := _Collected())
    try:
        if attempt.merge():
            attempt.evaluate({})  # Ray has set CUDA_VISIBLE_DEVICES
    finally:
        attempt.finish()
        for key in made:
            remove_entry(key)
    return attempt.record, progress.warnings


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


def run_on_ray(
    jobs: Iterable[Job],
    at_once: int | None,
    address: str | None,
    gpus: float | None,
    done: Callable[[Record], None],
    progress: Progress,
) -> None:
    ray = require("ray", "ray")
    with ExitStack() as stack:
        _connect(ray, address, stack)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        largest = max((node.get("GPU", 0) for node in nodes), default=0)
        gpus = min(1, largest) if gpus is None else gpus
        if gpus > largest:
            raise MaterializeError(f"--num-gpus {gpus:g}: no node has that many (the most is {largest:g})", "lower it")
        fitting = sum(int(node.get("GPU", 0) / gpus) for node in nodes) if gpus else len(nodes)
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_on_node)

        def follow(job: Job) -> None:
            progress.advance()
            pending = task.remote(job)
            while not ray.wait([pending], timeout=0.2)[0]:
                if progress.cancelled.is_set():
                    ray.cancel(pending)
                    ray.wait([pending], timeout=30)  # it ends its command and frees its model
                    return
            try:
                record, warnings = ray.get(pending)
            except ray.exceptions.RayError as error:
                record, warnings = _lost(job, error, progress), []
            for warning in warnings:
                progress.on_warning(warning)
            done(record)

        with JobThreads(at_once or max(1, fitting), progress) as threads:
            for job in jobs:
                threads.wait_for(job.name)
                threads.start(job.name, partial(follow, job))


def _lost(job: Job, error: Exception, progress: Progress) -> Record:
    cause = str(error).strip().splitlines()[-1]
    record = Attempt(job, set(), progress).record
    record.status, record.error = "failed", f"Ray gave up on it: {cause}"
    with suppress(OSError):
        write_record(job.folder, record)
    return record
