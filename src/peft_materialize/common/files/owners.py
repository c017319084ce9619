"""Identifies the process that owns a staging folder or a lease, and tells whether it is still alive.

An owner's name is `<time>-<machine>-<pid>-0-<random>`. It is part of the owned file's name, so the file never exists
without it. The owner touches the file every few seconds as a heartbeat, which is all that another machine can see.
Older releases that share the folder read the 0 as "the process's start time is unknown".
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .digests import digest_of

# A regular expression for an owner's name.
OWNER = r"[0-9a-f]{16}-[0-9a-f]{12}-\d{1,9}-\d+-[0-9a-f]{6}"
_BEAT_SECONDS = 2.0
# An owner on another machine counts as dead after this long. It allows for clock skew and for stalled file servers.
DEAD_AFTER_SECONDS = 1800.0


@functools.cache
def _machine() -> str:
    """Return an id for this space of pids. It differs on another host, in another container and after a reboot."""
    parts = [os.uname().nodename]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return digest_of(parts)[:12]


def new_owner() -> str:
    """Return a new owner name for this process. Older names sort first."""
    return f"{time.time_ns():016x}-{_machine()}-{os.getpid()}-0-{os.urandom(3).hex()}"


def silence(path: Path) -> float:
    """Return the seconds since the last heartbeat of `path`, or 0 if it is gone."""
    try:
        return time.time() - path.lstat().st_mtime
    except FileNotFoundError:
        return 0.0


def is_dead(owner: str, path: Path) -> bool:
    """Return whether the process that owns `path` has ended. When in doubt, the answer is False."""
    import psutil

    named_at, machine, pid, *_ = owner.split("-")
    if machine != _machine():
        return silence(path) > DEAD_AFTER_SECONDS
    try:
        process = psutil.Process(int(pid))
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            return True
        # A process that started after the name was made has only reused the owner's pid. A change of the system's
        # clock looks the same, so the heartbeat must have stopped too.
        started_later = process.create_time() > int(named_at, 16) / 1e9 + 1
        return bool(started_later and silence(path) > 5 * _BEAT_SECONDS)
    except psutil.NoSuchProcess:
        return not psutil.pid_exists(int(pid))  # /proc may hide other users' processes
    except psutil.AccessDenied:
        return False


def start_heartbeat(path: Callable[[], Path]) -> Callable[[], None]:
    """Touch `path()` every few seconds in a background thread, and return a function that stops that.

    `path` is a function because a staging folder is renamed while it is in use.
    """
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(path())

    threading.Thread(target=beat, daemon=True).start()
    return stop.set
