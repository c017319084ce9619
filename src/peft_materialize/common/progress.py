"""How long jobs report to whoever runs them, and how they are stopped."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from .errors import Cancelled
from .findings import Finding

Item = TypeVar("Item")
Value = TypeVar("Value")
Advance = Callable[[int], None]
# The command line sets it on Ctrl-C, since Python raises KeyboardInterrupt in the main thread alone.
INTERRUPTED = threading.Event()


class Progress:
    """Shows nothing, and logs warnings. The command line and the web page override the `on_` methods."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._lock = threading.Lock()

    def on_stage(self, name: str, total_bytes: int) -> None:
        """A stage begins. The total is 0 for one that has no measure."""

    def on_bytes(self, count: int) -> None:
        """Called by one thread at a time."""

    def on_note(self, message: str) -> None:
        logging.getLogger("peft_materialize").info(message)

    def on_warning(self, message: str) -> None:
        """Called directly only for trouble around the result, such as a tracker that failed."""
        logging.getLogger("peft_materialize").warning(message)

    def on_finding(self, finding: Finding) -> None:
        """Something about the result, which has passed the gate."""
        say = self.on_note if finding.severity == "note" else self.on_warning
        say(f"{finding.message} [{finding.code}]")

    def report(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.on_finding(finding)

    def advance(self, count: int = 0) -> None:
        if self.cancelled.is_set():
            raise Cancelled
        if count:
            with self._lock:
                self.on_bytes(count)


def in_thread(call: Callable[[], Value]) -> Future[Value]:
    """A pool's threads are joined at exit. This one is not, so a call that hangs can be left behind."""
    outcome: Future[Value] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def cancellable(call: Callable[[], Value], progress: Progress) -> Value:
    """For a request that may hang. It cannot be stopped, so Cancel and Ctrl-C leave it behind."""
    progress.advance()
    if threading.current_thread() is threading.main_thread():  # which Ctrl-C interrupts anywhere
        return call()

    def is_stopped() -> bool:
        return progress.cancelled.is_set() or INTERRUPTED.is_set()

    outcome = in_thread(call)
    while wait([outcome], 0.1).not_done and not is_stopped():
        pass
    if is_stopped():
        wait([outcome], 1)  # a transfer that is moving stops at its next chunk, and removes its partial file
        raise Cancelled
    return outcome.result()


def default_workers() -> int:
    """Two threads a core, so that one computes while the other waits for the disk. Past 16, no disk keeps up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(2 * cores, 16)


def in_parallel(
    work: Callable[[Item, Advance], Value], items: Sequence[Item], workers: int | None, progress: Progress
) -> list[Value]:
    """Map over threads. After an error or Ctrl-C, each thread stops at its next `advance`, before this returns."""
    stop = threading.Event()

    def advance(count: int) -> None:
        if stop.is_set():
            raise Cancelled
        progress.advance(count)

    pool = ThreadPoolExecutor(workers or default_workers())
    try:
        futures = [pool.submit(work, item, advance) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]
    except KeyboardInterrupt:
        progress.cancelled.set()  # for a thread that waits in `cancellable`
        raise
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
