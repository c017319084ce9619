"""Progress reports and cancellation for long jobs, and the thread helpers that honour both."""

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
# Reports that so many more bytes are done. It raises `Cancelled` once the job should stop.
Advance = Callable[[int], None]
# The command line sets it on Ctrl-C, since Python raises KeyboardInterrupt in the main thread alone.
INTERRUPTED = threading.Event()


class Progress:
    """Receives a job's progress, and carries the request to cancel it.

    This base class only logs notes and warnings. The command line and the web page override the `on_` methods.
    """

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._lock = threading.Lock()

    def on_stage(self, name: str, total_bytes: int) -> None:
        """Handle the start of a stage. `total_bytes` is 0 if the stage's size is unknown."""

    def on_bytes(self, count: int) -> None:
        """Handle `count` more bytes of the current stage. Only one thread calls this at a time."""

    def on_note(self, message: str) -> None:
        """Show a harmless remark."""
        logging.getLogger("peft_materialize").info(message)

    def on_warning(self, message: str) -> None:
        """Show a warning. Call it directly only for trouble that leaves the result alone, such as a failed tracker.

        A problem with the result itself must be a finding, so that it is stored and can change the exit code.
        """
        logging.getLogger("peft_materialize").warning(message)

    def on_finding(self, finding: Finding) -> None:
        """Show a finding that the policy has let pass, as a note or a warning according to its severity."""
        message = f"{finding.message} [{finding.code}]"
        if finding.severity == "note":
            self.on_note(message)
        else:
            self.on_warning(message)

    def report(self, findings: Iterable[Finding]) -> None:
        """Show each of the findings."""
        for finding in findings:
            self.on_finding(finding)

    def advance(self, count: int = 0) -> None:
        """Count `count` more bytes as done, or raise `Cancelled` if the job was cancelled. Any thread may call it."""
        if self.cancelled.is_set():
            raise Cancelled
        if count:
            with self._lock:
                self.on_bytes(count)


def in_thread(call: Callable[[], Value]) -> Future[Value]:
    """Run `call` in a daemon thread, and return its future.

    Python joins a pool's threads at exit. It does not join this one, so a call that hangs can be abandoned.
    """
    outcome: Future[Value] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def cancellable(call: Callable[[], Value], progress: Progress) -> Value:
    """Run a blocking call, such as a network request, and stop waiting for it on Cancel or Ctrl-C.

    The call itself cannot be stopped, so it is left running in the background.
    """
    progress.advance()
    if threading.current_thread() is threading.main_thread():
        return call()  # Ctrl-C interrupts the main thread wherever it is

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
    """Return two threads per core, so that one computes while the other waits for the disk.

    The limit is 16, since no disk keeps up with more.
    """
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min(2 * cores, 16)


def in_parallel(
    work: Callable[[Item, Advance], Value], items: Sequence[Item], workers: int | None, progress: Progress
) -> list[Value]:
    """Call `work(item, advance)` for each item in a pool of threads, and return the results in order.

    After an error or Ctrl-C, each thread stops at its next call of `advance`. All have stopped when this raises.
    """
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
        progress.cancelled.set()  # wakes the threads that wait in `cancellable`
        raise
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
