"""Sinks, into which the kernels write a tensor's bytes: a file, a buffer in memory, or nowhere."""

import errno
import fcntl
import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from peft_materialize.common.progress import Advance

from .memory import new_buffer

_BUFFER_BYTES = 1 << 22
_DISK_BLOCK_BYTES = 4096  # a write with O_DIRECT must be a multiple of this
# A larger file goes straight to the disk. Copying it into the page cache first costs more CPU than merging it.
_DIRECT_FROM = 1 << 26


class Sink(Protocol):
    """A destination for bytes. The producer fills the sink's own memory, which saves a copy.

    It calls `reserve`, fills the buffer, and calls `commit`. Bytes that it does not commit are overwritten by the next.
    """

    def reserve(self, count: int) -> memoryview:
        """Return a buffer for the next `count` bytes."""

    def commit(self, count: int) -> None:
        """Append the first `count` reserved bytes to the output."""


class FileSink:
    """Writes a new file of about `size` bytes, and hashes it on the way.

    The producer fills one buffer while a thread writes the other. A large file bypasses the page cache, unless
    `keep_warm` says that it will be read soon. Pass `known_digest` to skip the hashing if the sha256 is already known.
    """

    def __init__(
        self, path: Path, size: int, advance: Advance, keep_warm: bool = False, known_digest: str | None = None
    ) -> None:
        self._advance = advance
        self._known_digest = known_digest
        self._digest = hashlib.sha256()
        buffer_size = min(_BUFFER_BYTES, size + 1)
        self._buffer = new_buffer(buffer_size)
        self._spare = new_buffer(buffer_size)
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
        """Turn O_DIRECT on or off, and return whether it is now on."""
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
                self._direct = self._set_direct(False)  # this file system needs another alignment

    def reserve(self, count: int) -> memoryview:
        if self._filled + count > len(self._buffer):
            self._swap_buffers(count)
        return self._buffer[self._filled : self._filled + count]

    def _swap_buffers(self, needed: int) -> None:
        """Start writing the buffer's whole blocks, and go on in a buffer that has room for `needed` more bytes."""
        if self._writing:
            self._writing.result()
        full = self._buffer
        tail_size = self._filled % _DISK_BLOCK_BYTES
        aligned_size = self._filled - tail_size
        if tail_size + needed <= len(self._spare):
            self._buffer = self._spare
        else:
            self._buffer = new_buffer(needed + _DISK_BLOCK_BYTES)
        self._buffer[:tail_size] = full[aligned_size : self._filled]
        self._filled = tail_size
        self._spare = full
        self._writing = self._writer.submit(self._write, full[:aligned_size])
        self._advance(aligned_size)

    def commit(self, count: int) -> None:
        if not self._known_digest:
            self._digest.update(self._buffer[self._filled : self._filled + count])
        self._filled += count

    def write(self, data: bytes | memoryview) -> None:
        """Append a copy of `data`."""
        self.reserve(len(data))[:] = data
        self.commit(len(data))

    def finish(self) -> str:
        """Write the remaining bytes, flush the file to disk, and return its sha256."""
        if self._writing:
            self._writing.result()
        if self._direct:
            self._direct = self._set_direct(False)  # the tail is not a whole block
        self._write(self._buffer[: self._filled])
        self._advance(self._filled)
        os.fsync(self._descriptor)
        return self._known_digest or self._digest.hexdigest()


class MemorySink:
    """A sink that fills a buffer that the caller owns."""

    def __init__(self, buffer: memoryview) -> None:
        self._rest = buffer

    def reserve(self, count: int) -> memoryview:
        return self._rest[:count]

    def commit(self, count: int) -> None:
        self._rest = self._rest[count:]


class DiscardSink:
    """A sink that keeps nothing, for a pass that only measures or looks for errors."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray())

    def reserve(self, count: int) -> memoryview:
        if count > len(self._buffer):
            self._buffer = memoryview(bytearray(count))
        return self._buffer[:count]

    def commit(self, count: int) -> None:
        """Drop the bytes."""
