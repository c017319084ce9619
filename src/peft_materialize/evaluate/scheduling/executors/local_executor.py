"""Evaluating on this machine. The next checkpoint is prepared while the command runs, so the GPU never waits."""

import math
import os
import queue
from contextlib import closing
from functools import partial

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.attempt import Attempt
from peft_materialize.evaluate.attempts.models.provider import Provider

from .job_threads import Done, Jobs, JobThreads


def visible_gpus(ask_torch: bool) -> list[str]:
    if ask_torch and "CUDA_VISIBLE_DEVICES" not in os.environ:
        import torch

        return list(map(str, range(torch.cuda.device_count())))
    return [gpu.strip() for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu.strip()]


def gpu_slots(jobs: int, for_servers: bool = False, each: float | None = None) -> list[dict[str, str]]:
    """The environment of each evaluation that may run at once. Without `each`, a lone one keeps all the GPUs."""
    if each == 0:
        return [{"CUDA_VISIBLE_DEVICES": ""}] * jobs
    gpus = visible_gpus(ask_torch=bool(each) or (for_servers and jobs > 1))  # each vLLM would fill the first
    if each is None and (jobs == 1 or not gpus):
        return [{}] * jobs
    if (each := each or 1) > 1 and each != int(each):
        raise MaterializeError(f"--num-gpus: {each:g} is not valid", "give a whole number, or a share of one GPU")
    size, sharing = max(1, int(each)), max(1, int(1 / each))
    if (needed := math.ceil(jobs / sharing) * size) > len(gpus):
        raise MaterializeError(
            f"--jobs {jobs} with {each:g} GPU each needs {needed}, and CUDA_VISIBLE_DEVICES lists {len(gpus)}",
            "lower --jobs or --num-gpus",
        )
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[job // sharing * size :][:size])} for job in range(jobs)]


def run_locally(jobs: Jobs, slots: list[dict[str, str]], provider: Provider, done: Done, progress: Progress) -> None:
    free: queue.Queue[dict[str, str]] = queue.Queue()
    for slot in slots:
        free.put(slot)

    def finish(attempt: Attempt) -> None:
        attempt.finish()
        done(attempt.job, attempt.outcomes)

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
