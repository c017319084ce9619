"""The actors that evaluate on Ray. Each keeps its GPUs, its warm harness and its server from one job to the next."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Ending, Job
from peft_materialize.evaluate.attempts.row_run import RowRun

from .machines import MachinePlan, open_machine

_CLOSING_SECONDS = 60
_IDLE_SECONDS = 60
Pending = tuple[Any, Callable[[], object]]  # a remote call, and how to cancel it


class _KeptMessages(Progress):
    """What an actor has to say, for the driver to show."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def on_note(self, message: str) -> None:
        self.notes.append(message)

    def on_warning(self, message: str) -> None:
        self.warnings.append(message)


class EvaluationActor:
    """One of Ray's workers, which does one job at a time."""

    def __init__(self, plan: MachinePlan, gpus: float, number: int) -> None:
        self._machine = open_machine(plan, [{}], gpus, number)  # Ray has set CUDA_VISIBLE_DEVICES
        self._progress = _KeptMessages()

    def evaluate(self, job: Job) -> tuple[list[Ending], list[str], list[str]]:
        """Return the job's endings, its notes and its warnings."""
        self._progress.notes = []
        self._progress.warnings = []
        run = RowRun(job, self._machine, self._progress)
        try:
            if run.prepare():
                run.evaluate({})
        finally:
            run.finish()
        return run.endings, self._progress.notes, self._progress.warnings

    def cancel(self) -> None:
        """End the running job's command."""
        self._progress.cancelled.set()

    def close(self) -> None:
        self._machine.close()


class Actors:
    """They are created as jobs need them. A job takes the first that is free, as the cluster may hold no more."""

    def __init__(self, ray: Any, plan: MachinePlan, gpus: float) -> None:
        self._ray = ray
        self._plan = plan
        self._gpus = gpus
        options = dict(num_cpus=1, num_gpus=gpus, max_concurrency=2, scheduling_strategy="SPREAD")
        self._class = ray.remote(**options)(EvaluationActor)
        self._all: dict[int, Any] = {}
        self._free: dict[Any, int] = {}  # a call that ends when the actor is ready -> its number
        self._wanted = 0
        self._last_used = time.monotonic()
        self._lock = threading.Lock()

    def _release(self, number: int) -> None:
        self._free[self._all[number].__ray_ready__.remote()] = number

    def _take(self, progress: Progress) -> int:
        while True:
            progress.advance()
            with self._lock:
                if len(self._all) < self._wanted:
                    number = min(set(range(1, self._wanted + 1)) - self._all.keys())
                    self._all[number] = self._class.remote(self._plan, self._gpus, number)
                    self._release(number)
                if self._free and (ready := self._ray.wait(list(self._free), timeout=0)[0]):
                    return self._free.pop(ready[0])
            time.sleep(0.05)

    @contextmanager
    def running(self, job: Job, progress: Progress) -> Iterator[Pending]:
        """An actor that was lost is replaced for the next job."""
        with self._lock:
            self._wanted += 1
        try:
            number = self._take(progress)
            actor = self._all[number]
            try:
                yield actor.evaluate.remote(job), actor.cancel.remote
            except self._ray.exceptions.RayError:
                self._ray.kill(actor)
                with self._lock:
                    del self._all[number]
                raise
            with self._lock:
                self._release(number)
        finally:
            with self._lock:
                self._wanted -= 1
                self._last_used = time.monotonic()

    def close_if_idle(self) -> None:
        """While --watch waits for a checkpoint, the GPUs go back to the cluster. A server is worth keeping."""
        with self._lock:
            if not self._plan.servers and not self._wanted and time.monotonic() - self._last_used > _IDLE_SECONDS:
                self.close()

    def close(self) -> None:
        """One that was never placed has no server, and is not waited for."""
        placed = self._ray.wait(list(self._free), num_returns=len(self._free), timeout=1)[0] if self._free else []
        waiting = {number for call, number in self._free.items() if call not in placed}
        if closing := [actor.close.remote() for number, actor in self._all.items() if number not in waiting]:
            self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for actor in self._all.values():
            self._ray.kill(actor)
        self._all, self._free = {}, {}
