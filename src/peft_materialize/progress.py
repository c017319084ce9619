"""How long jobs report to whoever runs them, and how they are stopped."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from .errors import Cancelled
from .findings import Finding

Item = TypeVar("Item")
Value = TypeVar("Value")
Advance = Callable[[int], None]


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
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
