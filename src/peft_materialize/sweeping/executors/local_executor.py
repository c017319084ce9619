"""Evaluating on this machine. The next checkpoint is prepared while the command runs, so the GPU never waits."""

import os
import queue
from collections.abc import Callable
from contextlib import closing
from functools import partial

from ...errors import MaterializeError
from ...progress import Progress
from ...results.records import Record
from ..job import Attempt, Job
from ..models.provider import Provider
from .job_threads import Jobs, JobThreads


def gpu_slots(jobs: int, for_servers: bool = False) -> list[dict[str, str]]:
    """The environment of each evaluation that may run at once. A lone one keeps all the GPUs."""
    gpus = [gpu.strip() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu.strip()]
    if for_servers and jobs > 1 and "CUDA_VISIBLE_DEVICES" not in os.environ:
        import torch

        gpus = list(map(str, range(torch.cuda.device_count())))  # each vLLM would fill the first
    if jobs == 1 or not gpus:
        return [{}] * jobs
    if jobs > len(gpus):
        raise MaterializeError(
            f"--jobs {jobs} needs a GPU for each job, and CUDA_VISIBLE_DEVICES lists {len(gpus)}", "lower --jobs"
        )
    return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:jobs]]


def run_locally(
    jobs: Jobs, slots: list[dict[str, str]], provider: Provider, done: Callable[[Job, Record], None], progress: Progress
) -> None:
    free: queue.Queue[dict[str, str]] = queue.Queue()
    for slot in slots:
        free.put(slot)

    def finish(attempt: Attempt) -> None:
        attempt.finish()
        done(attempt.job, attempt.record)

    def evaluate(attempt: Attempt, slot: dict[str, str]) -> None:
        try:
            attempt.evaluate(slot)
        finally:
            free.put(slot)
            finish(attempt)

    with closing(provider), JobThreads(len(slots) + 1, progress) as threads:
        for job in threads.when_there_is_room(jobs):
            attempt = Attempt(job, provider, progress)
            try:
                turn = free.get() if attempt.prepare() else None
            except BaseException:
                attempt.finish()
                raise
            if turn is None:
                finish(attempt)
            else:
                threads.start(partial(evaluate, attempt, turn))
