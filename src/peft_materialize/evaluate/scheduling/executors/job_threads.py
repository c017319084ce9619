"""The threads that wait for a sweep's evaluations."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from peft_materialize.common.processes.process_tree import hurry_all
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Ending, Job

Jobs = Iterable[Job | None]  # None: no job is ready, but more may come
Done = Callable[[Job, list[Ending]], None]


class JobThreads:
    """Leaving the block waits for every job. After an error or Ctrl-C, it cancels them first."""

    def __init__(self, count: int, progress: Progress) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._progress = progress
        self._room = threading.Semaphore(count)
        self._running: set[Future[None]] = set()

    def __enter__(self) -> "JobThreads":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            while error_type is None and self._running:
                wait(self._running, 0.1)
                self._raise_errors()
        finally:
            if error_type or self._running:
                self._progress.cancelled.set()
            try:
                wait(self._running)
            except KeyboardInterrupt:
                hurry_all()
                raise
            finally:
                self._pool.shutdown()

    def _raise_errors(self) -> None:
        for future in [future for future in self._running if future.done()]:
            self._running.remove(future)
            future.result()

    def when_there_is_room(self, jobs: Jobs) -> Iterator[Job]:
        """A job is asked for only once a thread is free, since asking claims it from other sweeps."""
        waiting = iter(jobs)
        while True:
            with self._room:
                self._raise_errors()
            try:
                job = next(waiting)
            except StopIteration:
                return
            if job:
                yield job

    def start(self, work: Callable[[], None]) -> None:
        """Run the work on a free thread."""
        self._room.acquire()
        future = self._pool.submit(work)
        self._running.add(future)
        future.add_done_callback(lambda _: self._room.release())
