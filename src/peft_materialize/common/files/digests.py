"""Input files and their sha256."""

import hashlib
import json
import os
import resource
import stat
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.progress import Advance

from .memo import Memo
from .memory import new_buffer
from .mounts import shared_device_id
from .text import CONFIG_LIMIT, parse_object, refuse_oversize

NOTES = "digests-v1"  # the cache's folder for remembered digests
DIGESTS = Memo(NOTES, "sha256", str)
REMEMBER_FROM = 1 << 20  # a smaller file is hashed faster than its digest is looked up
# File times tick coarsely, so a file that changed this recently can change again and keep its times.
_SETTLE_NS = 2 * 10**9
_CHUNK_BYTES = 1 << 22
# Sees each local input before it is opened, and raises to forbid it. A server sets it for a stranger's request.
INPUT_GUARD: ContextVar[Callable[[Path], None]] = ContextVar("input_guard", default=lambda path: None)


def digest_of(value: object) -> str:
    """Return the sha256 of a value's JSON, with its keys sorted."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class InputFile(ABC):
    """One version of a file. `label` names it in messages."""

    label: str
    size: int
    sha256: str | None = None

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer with the bytes from `offset` on, or raise."""

    def recall_digest(self) -> None:  # noqa: B027
        """Set `sha256`, if it is known without reading the file."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the file has changed in a way that its reads could not see. Call it after the last read."""

    def hash(self, advance: Advance = lambda count: None) -> str:
        """Read the whole file, and set and return its `sha256`."""
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
            advance(len(chunk))
        self.check_unchanged()
        self.sha256 = digest.hexdigest()
        return self.sha256

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """Yield the bytes from `start` to `stop` in pieces. Each piece reuses the buffer of the one before."""
        if stop is None:
            stop = self.size
        # A bytearray starts 16 bytes into a page. AMD's CPUs copy whole pages to such a place five times slower.
        buffer = new_buffer(max(1, min(stop - start, _CHUNK_BYTES)))
        for offset in range(start, stop, len(buffer)):
            chunk = buffer[: stop - offset]
            self.read_into(offset, chunk)
            yield chunk

    def read(self, offset: int, count: int) -> bytes:
        """Return exactly `count` bytes, from `offset` on."""
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_object(self, limit: int = CONFIG_LIMIT) -> dict[str, Any]:
        """Parse the file as a JSON object. A file of more than `limit` bytes is refused."""
        refuse_oversize(self.size, limit, self.label)
        return parse_object(self.read(0, self.size), self.label)


def sha256_of(file: InputFile | bytes) -> str:
    """Return the digest of a file, which is hashed if that is not known yet, or of bytes."""
    if isinstance(file, bytes):
        return hashlib.sha256(file).hexdigest()
    return file.sha256 or file.hash()


def file_version(status: os.stat_result) -> list[int]:
    """Return a file's device, inode, size, mtime and ctime. On a shared file system, every node gets the same."""
    device = shared_device_id(status.st_dev) or status.st_dev
    return [device, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def host_of(status: os.stat_result) -> str:
    """Return the machine on which this file's version is valid. It is "" if every node of a cluster sees the same."""
    if shared_device_id(status.st_dev):
        return ""
    return os.uname().nodename


def is_settled(version: list[int]) -> bool:
    """Return whether any later change to the file would give it another version."""
    last_change = max(version[3:])
    return time.time_ns() - last_change > _SETTLE_NS


class LocalFile(InputFile):
    """A file on disk. Every read fails once it has changed, so a digest always describes the bytes that were merged."""

    def __init__(self, path: Path) -> None:
        INPUT_GUARD.get()(path)
        self.path = path
        self.label = str(path)
        status = _fresh_status(path)
        if not stat.S_ISREG(status.st_mode):
            raise MaterializeError(f"{path} is not a regular file", "check the path")
        self.size = status.st_size
        self.modified_ns = status.st_mtime_ns
        self._version = file_version(status)
        self._last_good_status = status
        self._memo_key = digest_of([host_of(status), *self._version[:2]])

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with _descriptor_of(self) as descriptor:
            while buffer:
                count = os.preadv(descriptor, [buffer], offset)
                if count == 0:
                    raise self._changed_error()
                buffer = buffer[count:]
                offset += count
        # By its path, since the descriptor would not show that another file has taken the name.
        self._check_status(self.path.stat())

    def check_unchanged(self) -> None:
        """Ask the file system anew. An NFS client learns of another node's write only when it opens the file."""
        self._check_status(_fresh_status(self.path))

    def _check_status(self, status: os.stat_result) -> None:
        """Raise unless the file still has the bytes that it was opened with."""
        if file_version(status)[:-1] != self._version[:-1]:
            raise self._changed_error()
        if status.st_ctime_ns == self._last_good_status.st_ctime_ns:
            return
        with _RECHECK_LOCK:
            if not self._is_harmless_ctime_change(status):
                raise self._changed_error()
            self._last_good_status = status

    def _is_harmless_ctime_change(self, status: os.stat_result) -> bool:
        """Tell a change of metadata from a write that has put the mtime back. Both move the ctime alone."""
        before = self._last_good_status
        if status.st_ctime_ns <= before.st_ctime_ns:  # another thread has looked into it
            return True
        # The number of links changes when, for example, a trainer deletes a checkpoint that a sweep has linked.
        for field in ("st_nlink", "st_mode", "st_uid", "st_gid"):
            if getattr(status, field) != getattr(before, field):
                return True
        # A chmod to the same mode leaves no trace, so only the bytes can tell.
        if self.sha256 is None:
            return False
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    def _changed_error(self) -> EnvironmentFailure:
        return EnvironmentFailure(f"{self.path} changed while it was being read", "wait until it is saved")

    def recall_digest(self) -> None:
        if self.size >= REMEMBER_FROM:
            self.sha256 = DIGESTS.recall(self._memo_key, self._version) or self.sha256

    def hash(self, advance: Advance = lambda count: None) -> str:
        was_settled = is_settled(self._version)
        digest = super().hash(advance)
        if was_settled:
            self._remember_digest(digest)
        return digest

    def _remember_digest(self, digest: str) -> None:
        if self.size >= REMEMBER_FROM:
            DIGESTS.remember(self._memo_key, digest, self._version, self.label)


_RECHECK_LOCK = threading.Lock()
_DESCRIPTORS: "weakref.WeakKeyDictionary[LocalFile, int]" = weakref.WeakKeyDictionary()


def _fresh_status(path: Path) -> os.stat_result:
    """Return a file's status. Opening it, unlike `stat`, makes NFS fetch fresh attributes."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _descriptor_of(file: LocalFile) -> Iterator[int]:
    """Yield a descriptor to read with. It stays open as long as `file` lives, since an open is costly on a cluster.

    At most a quarter of the process's descriptors are kept so. Further files are opened for each read.
    """
    kept = _DESCRIPTORS.get(file)
    if kept is not None:
        yield kept
        return
    descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    has_room = len(_DESCRIPTORS) < allowed // 4
    # Another thread may have kept its own descriptor meanwhile.
    if has_room and _DESCRIPTORS.setdefault(file, descriptor) == descriptor:
        weakref.finalize(file, os.close, descriptor)
        yield descriptor
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)
