"""Input files and their sha256."""

import hashlib
import json
import os
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.progress import Advance

from .cache_folder import recall, remember
from .memory import new_buffer
from .text import CONFIG_LIMIT, parse_object, refuse_oversize

NOTES = "digests-v1"
REMEMBER_FROM = 1 << 20
# File times tick coarsely, so a file that changed this recently can change again and keep its times.
_SETTLE_NS = 2 * 10**9
# Sees each local input before it is opened, and raises to forbid it. A server sets it for a stranger's request.
INPUT_GUARD: ContextVar[Callable[[Path], None]] = ContextVar("input_guard", default=lambda path: None)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class InputFile(ABC):
    """One version of a file. `label` names it in messages."""

    label: str
    size: int
    sha256: str | None = None

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, or raise."""

    def recall_digest(self) -> None:  # noqa: B027
        """Set `sha256`, if it is known without reading the file."""

    def hash(self, advance: Advance = lambda count: None) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
            advance(len(chunk))
        self.sha256 = digest.hexdigest()
        return self.sha256

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """Each chunk reuses the buffer of the one before."""
        stop = self.size if stop is None else stop
        # A bytearray starts 16 bytes into a page. AMD's CPUs copy whole pages to such a place five times slower.
        buffer = new_buffer(max(1, min(stop - start, 1 << 22)))
        for offset in range(start, stop, len(buffer)):
            chunk = buffer[: stop - offset]
            self.read_into(offset, chunk)
            yield chunk

    def read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_object(self, limit: int = CONFIG_LIMIT) -> dict[str, Any]:
        refuse_oversize(self.size, limit, self.label)
        return parse_object(self.read(0, self.size), self.label)


def sha256_of(file: InputFile | bytes) -> str:
    return hashlib.sha256(file).hexdigest() if isinstance(file, bytes) else file.sha256 or file.hash()


def file_version(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_settled(version: list[int]) -> bool:
    """Whether any later change to the file would give it another version."""
    return time.time_ns() - max(version[3:]) > _SETTLE_NS


class LocalFile(InputFile):
    """Every read fails once the file has changed, so a digest always describes the bytes that were merged."""

    def __init__(self, path: Path) -> None:
        INPUT_GUARD.get()(path)
        self.path = path
        self.label = str(path)
        # Opening, unlike stat, makes NFS fetch fresh attributes.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise MaterializeError(f"{path} is not a regular file", "check the path")
        self.size, self.modified_ns = status.st_size, status.st_mtime_ns
        self._version = file_version(status)
        self._ctime_and_links = status.st_ctime_ns, status.st_nlink
        self._note = digest_of([os.uname().nodename, status.st_dev, status.st_ino])

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            while buffer and (count := os.preadv(descriptor, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
            if buffer or self._has_changed(descriptor):
                raise EnvironmentFailure(f"{self.path} changed while it was being read", "wait until it is saved")
        finally:
            os.close(descriptor)

    def _has_changed(self, descriptor: int) -> bool:
        """Adding or removing a hard link moves the ctime too, as when a trainer deletes what a sweep has linked."""
        ctime, links = self._ctime_and_links
        status = os.fstat(descriptor)
        if file_version(status)[:-1] != self._version[:-1] or (
            status.st_ctime_ns != ctime and status.st_nlink == links
        ):
            return True
        self._ctime_and_links = status.st_ctime_ns, status.st_nlink
        return False

    def recall_digest(self) -> None:
        note = recall(NOTES, self._note) if self.size >= REMEMBER_FROM else None
        if note and note.get("version") == self._version and isinstance(note.get("sha256"), str):
            self.sha256 = note["sha256"]

    def hash(self, advance: Advance = lambda count: None) -> str:
        settled = is_settled(self._version)
        digest = super().hash(advance)
        if settled and self.size >= REMEMBER_FROM:
            remember(NOTES, self._note, {"version": self._version, "sha256": digest, "path": self.label})
        return digest
