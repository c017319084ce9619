"""Writing a large file once: hashed on the way, and durable at the end."""

import errno
import fcntl
import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from peft_materialize.common.progress import Advance

from .memory import new_buffer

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
    """One buffer is filled while a thread writes the other. `keep_warm` leaves the file in the page cache.

    `known_digest` spares the hashing, for bytes that are known to be those of an earlier file.
    """

    def __init__(
        self, path: Path, size: int, advance: Advance, keep_warm: bool = False, known_digest: str | None = None
    ) -> None:
        self._advance, self._known_digest = advance, known_digest
        self._digest = hashlib.sha256()
        self._buffer, self._spare = (new_buffer(min(_BUFFER, size + 1)) for _ in range(2))
        self._filled = 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._direct = not keep_warm and size >= _DIRECT_FROM and self._set_direct(True)

    def __enter__(self) -> "FileSink":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        os.close(self._descriptor)

    def _set_direct(self, direct: bool) -> bool:
        flag = getattr(os, "O_DIRECT", 0) if direct else 0
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flag)
        except OSError:  # this file system has no direct writes
            return False
        return bool(flag)

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._direct = self._set_direct(False)  # it wants another alignment

    def reserve(self, count: int) -> memoryview:
        if self._filled + count > len(self._buffer):
            if self._writing:
                self._writing.result()
            full, rest = self._buffer, self._filled % _BLOCK
            blocks = self._filled - rest
            self._buffer = self._spare if rest + count <= len(self._spare) else new_buffer(count + _BLOCK)
            self._buffer[:rest] = full[blocks : self._filled]
            self._spare, self._filled = full, rest
            self._writing = self._writer.submit(self._write, full[:blocks])
            self._advance(blocks)
        return self._buffer[self._filled : self._filled + count]

    def commit(self, count: int) -> None:
        if not self._known_digest:
            self._digest.update(self._buffer[self._filled : self._filled + count])
        self._filled += count

    def write(self, data: bytes | memoryview) -> None:
        self.reserve(len(data))[:] = data
        self.commit(len(data))

    def finish(self) -> str:
        """Returns the sha256, once every byte is on disk."""
        if self._writing:
            self._writing.result()
        self._direct = self._direct and self._set_direct(False)  # the tail is not a whole block
        self._write(self._buffer[: self._filled])
        self._advance(self._filled)
        os.fsync(self._descriptor)
        return self._known_digest or self._digest.hexdigest()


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
