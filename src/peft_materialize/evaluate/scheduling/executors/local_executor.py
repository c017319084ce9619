"""Evaluating on this machine. The next checkpoint is prepared while the command runs, so the GPU never waits."""

import math
import os
import queue
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.row_run import RowRun
from peft_materialize.evaluate.inputs.reader import InputReader

from .job_threads import Done, Jobs, JobThreads
from .machines import MachinePlan, open_machine

Slot = dict[str, str]  # the environment of one of the evaluations that may run at once
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus(ask_torch: bool) -> list[str]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES lists. If it is unset, only torch can count them."""
    if ask_torch and _VISIBLE not in os.environ:
        import torch

        return list(map(str, range(torch.cuda.device_count())))
    return [gpu.strip() for gpu in os.environ.get(_VISIBLE, "").split(",") if gpu.strip()]


def gpu_slots(jobs: int, each: float | None = None) -> list[Slot]:
    """Give each job `each` GPUs. By default a lone job keeps them all, and several jobs get one each."""
    if each == 0:
        return [{_VISIBLE: ""}] * jobs
    gpus = visible_gpus(ask_torch=bool(each) or jobs > 1)
    if each is None and (jobs == 1 or not gpus):
        return [{}] * jobs
    if each is None and _VISIBLE not in os.environ:  # the user has set no limit, so more jobs than GPUs share them
        return [{_VISIBLE: gpus[job % len(gpus)]} for job in range(jobs)]
    each = each or 1
    if each > 1 and each != int(each):
        raise MaterializeError(f"--num-gpus: {each:g} is not valid", "give a whole number, or a share of one GPU")
    gpus_per_job = max(1, int(each))
    jobs_per_gpu = max(1, int(1 / each))
    needed = math.ceil(jobs / jobs_per_gpu) * gpus_per_job
    if needed > len(gpus):
        source = f"{_VISIBLE} lists" if _VISIBLE in os.environ else "this machine has"
        raise MaterializeError(
            f"--jobs {jobs} with {each:g} GPU each needs {needed}, and {source} {len(gpus)}",
            "lower --jobs or --num-gpus",
        )
    firsts = [job // jobs_per_gpu * gpus_per_job for job in range(jobs)]
    return [{_VISIBLE: ",".join(gpus[first : first + gpus_per_job])} for first in firsts]


def gpu_share(slots: Sequence[Slot], each: float | None = None) -> float:
    """Return the part of a GPU that a job may fill."""
    if not slots[0].get(_VISIBLE):
        return 1.0
    return min(each or 1, 1 / max(map(slots.count, slots)))


def run_locally(
    jobs: Jobs,
    at_once: int,
    gpus: float | None,
    plan: MachinePlan,
    readers: dict[str | None, InputReader],
    done: Done,
    progress: Progress,
) -> None:
    """`readers` have read the inputs before, and so need not hash them again."""
    slots = gpu_slots(at_once, gpus)
    machine = open_machine(plan, slots, gpu_share(slots, gpus))
    machine.readers.update(readers)
    free: queue.Queue[Slot] = queue.Queue()
    for slot in slots:
        free.put(slot)

    def finish(run: RowRun) -> None:
        run.finish()
        done(run.job, run.endings)

    def evaluate(run: RowRun, slot: Slot) -> None:
        try:
            run.evaluate(slot)
        finally:
            free.put(slot)
            finish(run)

    with closing(machine), JobThreads(len(slots) + 1, progress) as threads:
        for job in threads.when_there_is_room(jobs):
            run = RowRun(job, machine, progress)
            try:
                turn = free.get() if run.prepare() else None
            except BaseException:
                run.finish()
                raise
            if turn is None:
                finish(run)
            else:
                threads.start(partial(evaluate, run, turn))
