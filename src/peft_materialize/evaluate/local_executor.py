"""Evaluating on this machine. The next checkpoint is merged while the command runs, so the GPU never waits."""

import os
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from ..cache.entries import remove_entry
from ..errors import MaterializeError
from ..progress import Progress
from .job import Attempt, Job
from .job_threads import JobThreads
from .records import Record


def _slots(jobs: int) -> list[dict[str, str]]:
    """The environment of each evaluation that may run at once. A lone one keeps all the GPUs."""
    gpus = [gpu.strip() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu.strip()]
    if jobs == 1 or not gpus:
        return [{}] * jobs
    if jobs > len(gpus):
        raise MaterializeError(
            f"--jobs {jobs} needs a GPU for each job, and CUDA_VISIBLE_DEVICES lists {len(gpus)}", "lower --jobs"
        )
    return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:jobs]]


def run_locally(jobs: Iterable[Job], at_once: int, done: Callable[[Record], None], progress: Progress) -> None:
    free: queue.Queue[dict[str, str]] = queue.Queue()
    for slot in _slots(at_once):
        free.put(slot)
    disk = threading.Semaphore(at_once + 1)
    made: set[str] = set()

    def finish(attempt: Attempt) -> None:
        try:
            attempt.finish()
            done(attempt.record)
        finally:
            disk.release()

    def evaluate(attempt: Attempt, slot: dict[str, str]) -> None:
        try:
            attempt.evaluate(slot)
        finally:
            free.put(slot)
            finish(attempt)

    try:
        with JobThreads(at_once + 1, progress) as threads:
            for job in jobs:
                threads.wait_for(job.name)
                disk.acquire()
                attempt = Attempt(job, made, progress)
                try:
                    turn = free.get() if attempt.merge() else None
                except BaseException:
                    attempt.finish()
                    raise
                if turn is None:
                    finish(attempt)
                else:
                    threads.start(job.name, partial(evaluate, attempt, turn))
    finally:
        for key in made:  # shared by two checkpoints, or left by an earlier run
            with suppress(OSError):
                remove_entry(key)
