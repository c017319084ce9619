"""Leases: empty files that say who is using a cache entry."""

import errno
import re
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.files.cache_folder import cache_folder, cache_root
from peft_materialize.common.files.owners import OWNER, is_dead, new_owner, start_heartbeat

_LEASES, _USES = "leases-v1", "uses-v1"
_NAME = re.compile(rf"([0-9a-f]{{64}})\.({OWNER})")


class Lease:
    """Keeps an entry from removal, until it is released or its process ends. Take it before looking at the entry."""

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
            self._path, self._stop_heartbeat = path, start_heartbeat(lambda: path)

    def note_use(self) -> None:
        with suppress(OSError):
            (cache_folder(_USES) / self._key).touch()

    def release(self) -> None:
        if self._path:
            self._stop_heartbeat()
            self._path.unlink(missing_ok=True)


def leased_keys() -> set[str]:
    """Also removes the leases of dead processes."""
    keys = set()
    for path in (cache_root() / _LEASES).glob("*"):
        if match := _NAME.fullmatch(path.name):
            if is_dead(match[2], path):
                with suppress(OSError):
                    path.unlink()
            else:
                keys.add(match[1])
    return keys


def last_use(key: str) -> float:
    try:
        return (cache_root() / _USES / key).stat().st_mtime
    except OSError:
        return 0.0


def forget_use(key: str) -> None:
    (cache_root() / _USES / key).unlink(missing_ok=True)
