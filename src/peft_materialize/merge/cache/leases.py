"""Leases, which are empty files that say which process is using a cache entry, and the times of last use."""

import errno
import re
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.files.cache_folder import cache_folder, cache_root
from peft_materialize.common.files.owners import OWNER, is_dead, new_owner, start_heartbeat

_LEASES = "leases-v1"
_USES = "uses-v1"
_NAME = re.compile(rf"([0-9a-f]{{64}})\.({OWNER})")


class Lease:
    """Protects an entry from removal until it is released or its process ends. Take it before reading the entry."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._path: Path | None = None
        try:
            path = cache_folder(_LEASES) / f"{key}.{new_owner()}"
            path.touch()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # a cache that we can only read still gives hits
                raise
        else:
            self._stop_heartbeat = start_heartbeat(lambda: path)
            self._path = path

    def note_use(self) -> None:
        """Mark the entry as used just now, so that pruning removes it last."""
        with suppress(OSError):
            (cache_folder(_USES) / self._key).touch()

    def release(self) -> None:
        """End the lease."""
        if self._path:
            self._stop_heartbeat()
            self._path.unlink(missing_ok=True)


def leased_keys() -> set[str]:
    """Return the keys of the entries that are in use, and remove the leases of dead processes."""
    keys = set()
    for path in (cache_root() / _LEASES).glob("*"):
        match = _NAME.fullmatch(path.name)
        if not match:
            continue
        key, owner = match.groups()
        if is_dead(owner, path):
            with suppress(OSError):
                path.unlink()
        else:
            keys.add(key)
    return keys


def last_use(key: str) -> float:
    """Return the Unix time of an entry's last use, or 0 if that is unknown."""
    try:
        return (cache_root() / _USES / key).stat().st_mtime
    except OSError:
        return 0.0


def forget_use(key: str) -> None:
    """Delete the time of last use of an entry that was removed."""
    (cache_root() / _USES / key).unlink(missing_ok=True)
