"""The threads that wait for a sweep's evaluations."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ..progress import Progress


class JobThreads:
    """Leaving the block waits for every job. After an error or Ctrl-C, it cancels them first."""

    def __init__(self, count: int, progress: Progress) -> None:
        self._pool, self._progress = ThreadPoolExecutor(count), progress
        self._running: dict[str, Future[None]] = {}

    def __enter__(self) -> "JobThreads":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        finished = False
        try:
            for name in self._running if error_type is None else ():
                self.wait_for(name)
            finished = error_type is None
        finally:
            if not finished:
                self._progress.cancelled.set()
            self._pool.shutdown()

    def wait_for(self, name: str) -> None:
        """A watched checkpoint can be saved again while its first version is being evaluated."""
        if name in self._running:
            self._running[name].result()

    def start(self, name: str, work: Callable[[], None]) -> None:
        self._running[name] = self._pool.submit(work)
