"""The actors that evaluate on Ray. Each keeps its GPUs, and with --serve its server, from one job to the next."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.attempt import Attempt
from peft_materialize.evaluate.attempts.job import Job
from peft_materialize.evaluate.attempts.models.provider import CacheProvider
from peft_materialize.evaluate.attempts.models.served import ServerPlan, ServerProvider
from peft_materialize.evaluate.results.outcome import Outcome

_CLOSING_SECONDS = 60
_IDLE_SECONDS = 60
Pending = tuple[Any, Callable[[], object]]  # a remote call, and how to cancel it


class _KeptWarnings(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def on_warning(self, message: str) -> None:
        self.messages.append(message)


class EvaluationActor:
    def __init__(self, plan: ServerPlan | None, number: int) -> None:
        self._provider, self._progress = ServerProvider(plan, number) if plan else CacheProvider(), _KeptWarnings()

    def evaluate(self, job: Job) -> tuple[list[Outcome], list[str]]:
        self._progress.messages = []
        attempt = Attempt(job, self._provider, self._progress)
        try:
            if attempt.prepare():
                attempt.evaluate({})  # Ray has set CUDA_VISIBLE_DEVICES
        finally:
            attempt.finish()
        return attempt.outcomes, self._progress.messages

    def cancel(self) -> None:
        self._progress.cancelled.set()

    def close(self) -> None:
        self._provider.close()


class Actors:
    """They are created as jobs need them. A job takes the first that is free, as the cluster may hold no more."""

    def __init__(self, ray: Any, plan: ServerPlan | None, gpus: float) -> None:
        self._ray, self._plan = ray, plan
        options = dict(num_cpus=1, num_gpus=gpus, max_concurrency=2, scheduling_strategy="SPREAD")
        self._class = ray.remote(**options)(EvaluationActor)
        self._all: dict[int, Any] = {}
        self._free: dict[Any, int] = {}  # a call that ends when the actor is ready -> its number
        self._wanted, self._last_used = 0, time.monotonic()
        self._lock = threading.Lock()

    def _release(self, number: int) -> None:
        self._free[self._all[number].__ray_ready__.remote()] = number

    def _take(self, progress: Progress) -> int:
        while True:
            progress.advance()
            with self._lock:
                if len(self._all) < self._wanted:
                    number = min(set(range(1, self._wanted + 1)) - self._all.keys())
                    self._all[number] = self._class.remote(self._plan, number)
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
            actor = self._all[number := self._take(progress)]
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
                self._wanted, self._last_used = self._wanted - 1, time.monotonic()

    def close_if_idle(self) -> None:
        """While --watch waits for a checkpoint, the GPUs go back to the cluster. A server is worth keeping."""
        with self._lock:
            if not self._plan and not self._wanted and time.monotonic() - self._last_used > _IDLE_SECONDS:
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
