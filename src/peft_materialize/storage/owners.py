"""Who holds a staging folder or a lease, and whether they are still alive.

An owner's name is `<time>-<machine>-<pid>-<start>-<random>`. It is part of the file's name, so that a file never
exists without it. The heartbeat is the file's mtime.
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


def _start_time(pid: int) -> int | None:
    """Tells a process from a later one with its pid. None if there is no such process, 0 if the time is unknown."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0
    return None if fields[0] == b"Z" and fields[17] == b"1" else int(fields[19])  # a zombie with no thread left


def new_owner() -> str:
    """Names sort by age."""
    return f"{time.time_ns():016x}-{_machine()}-{os.getpid()}-{_start_time(os.getpid())}-{os.urandom(3).hex()}"


def silence(path: Path) -> float:
    """Seconds since the last heartbeat."""
    try:
        return time.time() - path.lstat().st_mtime
    except FileNotFoundError:
        return 0.0


def is_dead(owner: str, path: Path) -> bool:
    """False when unsure."""
    _, machine, pid, start, _ = owner.split("-")
    if machine != _machine():
        return silence(path) > DEAD_AFTER_SECONDS
    now = _start_time(int(pid))
    return now is None or (now != int(start) and 0 not in (now, int(start)))


def start_heartbeat(path: Callable[[], Path]) -> Callable[[], None]:
    """Touch a path until the returned function is called."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(path())

    threading.Thread(target=beat, daemon=True).start()
    return stop.set
