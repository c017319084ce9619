"""Writing a large file once: hashed on the way, and durable at the end."""

import errno
import fcntl
import hashlib
import mmap
import os
from pathlib import Path
from typing import Protocol

from ..progress import Advance

_BUFFER = 1 << 22
_BLOCK = 4096
# A larger file goes straight to the disk. Copying it into the page cache first costs more CPU than merging it.
_DIRECT_FROM = 1 << 26


class Sink(Protocol):
    """Producers fill the sink's own memory, so that bytes are not copied between stages."""

    def reserve(self, count: int) -> memoryview:
        """Room for the next `count` bytes."""

    def commit(self, count: int) -> None:
        """The reserved bytes are final."""


class FileSink:
    def __init__(self, path: Path, size: int, advance: Advance) -> None:
        self._advance = advance
        self._digest = hashlib.sha256()
        self._buffer = memoryview(mmap.mmap(-1, _BUFFER))  # page-aligned, as direct writes need
        self._filled = 0
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._direct = size >= _DIRECT_FROM and self._set_direct(True)

    def __enter__(self) -> "FileSink":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _set_direct(self, direct: bool) -> bool:
        flag = getattr(os, "O_DIRECT", 0) if direct else 0
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flag)
        except OSError:  # this file system has no direct writes
            return False
        return bool(flag)

    def _flush(self, count: int) -> None:
        pending = self._buffer[:count]
        while pending:
            try:
                pending = pending[os.write(self._descriptor, pending) :]
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._direct = self._set_direct(False)  # it wants another alignment
        rest = self._filled - count
        self._buffer[:rest] = self._buffer[count : self._filled]
        self._filled = rest
        self._advance(count)

    def reserve(self, count: int) -> memoryview:
        if self._filled + count > len(self._buffer):
            self._flush(self._filled - self._filled % _BLOCK)
        if self._filled + count > len(self._buffer):
            larger = memoryview(mmap.mmap(-1, count + _BLOCK))
            larger[: self._filled] = self._buffer[: self._filled]
            self._buffer = larger
        return self._buffer[self._filled : self._filled + count]

    def commit(self, count: int) -> None:
        self._digest.update(self._buffer[self._filled : self._filled + count])
        self._filled += count

    def write(self, data: bytes | memoryview) -> None:
        self.reserve(len(data))[:] = data
        self.commit(len(data))

    def finish(self) -> str:
        """Returns the sha256, once every byte is on disk."""
        self._direct = self._direct and self._set_direct(False)  # the tail is not a whole block
        self._flush(self._filled)
        os.fsync(self._descriptor)
        return self._digest.hexdigest()


class MemorySink:
    """Fills a buffer that the caller owns."""

    def __init__(self, buffer: memoryview) -> None:
        self._rest = buffer

    def reserve(self, count: int) -> memoryview:
        return self._rest[:count]

    def commit(self, count: int) -> None:
        self._rest = self._rest[count:]


class DiscardSink:
    """For a pass that only looks for errors."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray())

    def reserve(self, count: int) -> memoryview:
        if count > len(self._buffer):
            self._buffer = memoryview(bytearray(count))
        return self._buffer[:count]

    def commit(self, count: int) -> None:
        """Nothing is kept."""
