"""--serve on Ray. Each server lives in an actor, which keeps its GPUs from one checkpoint to the next."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...progress import Progress
from ...results.records import Record
from ...serving.merges import Warnings
from ..job import Attempt, Job
from ..models.provider import Provider
from ..models.served import ServerPlan, ServerProvider

_CLOSING_SECONDS = 60
Pending = tuple[Any, Callable[[], object]]  # a remote call, and how to cancel it


def evaluate_on_node(job: Job, provider: Provider, progress: Warnings) -> tuple[Record, list[str]]:
    attempt, earlier = Attempt(job, provider, progress), len(progress.messages)
    try:
        if attempt.prepare():
            attempt.evaluate({})  # Ray has set CUDA_VISIBLE_DEVICES
    finally:
        attempt.finish()
    return attempt.record, progress.messages[earlier:]


class ServerActor:
    def __init__(self, plan: ServerPlan, number: int) -> None:
        self._provider, self._progress = ServerProvider(plan, number), Warnings()

    def evaluate(self, job: Job) -> tuple[Record, list[str]]:
        return evaluate_on_node(job, self._provider, self._progress)

    def cancel(self) -> None:
        self._progress.cancelled.set()

    def close(self) -> None:
        self._provider.close()


class Actors:
    """They are created as jobs need them. A job takes the first that is free, as the cluster may hold no more."""

    def __init__(self, ray: Any, plan: ServerPlan, gpus: float) -> None:
        self._ray, self._plan = ray, plan
        options = dict(num_cpus=1, num_gpus=gpus, max_concurrency=2, scheduling_strategy="SPREAD")
        self._class = ray.remote(**options)(ServerActor)
        self._all: dict[int, Any] = {}
        self._free: dict[Any, int] = {}  # a call that ends when the actor is ready -> its number
        self._wanted = 0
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
                self._wanted -= 1

    def close(self) -> None:
        """One that was never placed has no server, and is not waited for."""
        placed = self._ray.wait(list(self._free), num_returns=len(self._free), timeout=1)[0] if self._free else []
        waiting = {number for call, number in self._free.items() if call not in placed}
        if closing := [actor.close.remote() for number, actor in self._all.items() if number not in waiting]:
            self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for actor in self._all.values():
            self._ray.kill(actor)
