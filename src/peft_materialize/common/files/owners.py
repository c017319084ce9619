"""Who holds a staging folder or a lease, and whether they are still alive.

An owner's name is `<time>-<machine>-<pid>-0-<random>`. It is part of the file's name, so that a file never exists
without it. The heartbeat is the file's mtime. Older releases read the 0 as "the process's start time is unknown".
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .digests import digest_of

OWNER = r"[0-9a-f]{16}-[0-9a-f]{12}-\d{1,9}-\d+-[0-9a-f]{6}"
_BEAT_SECONDS = 2.0
# Long enough for clocks that disagree and for file servers that stall.
DEAD_AFTER_SECONDS = 1800.0


@functools.cache
def _machine() -> str:
    """Differs wherever a pid means another process: on another host, in another container, after a reboot."""
    parts = [os.uname().nodename]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return digest_of(parts)[:12]


def new_owner() -> str:
    """Names sort by age."""
    return f"{time.time_ns():016x}-{_machine()}-{os.getpid()}-0-{os.urandom(3).hex()}"


def silence(path: Path) -> float:
    """Seconds since the last heartbeat."""
    try:
        return time.time() - path.lstat().st_mtime
    except FileNotFoundError:
        return 0.0


def is_dead(owner: str, path: Path) -> bool:
    """False when unsure."""
    import psutil

    named_at, machine, pid, *_ = owner.split("-")
    if machine != _machine():
        return silence(path) > DEAD_AFTER_SECONDS
    try:
        process = psutil.Process(int(pid))
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            return True
        # A process that is younger than the name only has the owner's pid. A clock that was set looks the same.
        return bool(process.create_time() > int(named_at, 16) / 1e9 + 1 and silence(path) > 5 * _BEAT_SECONDS)
    except psutil.NoSuchProcess:
        return not psutil.pid_exists(int(pid))  # /proc may hide other users' processes
    except psutil.AccessDenied:
        return False


def start_heartbeat(path: Callable[[], Path]) -> Callable[[], None]:
    """Touch a path until the returned function is called."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(path())

    threading.Thread(target=beat, daemon=True).start()
    return stop.set
