"""Shards that several merges have in common, such as the tensors that no checkpoint of a run changes.

shards-v1/<identity>        a hard link to that shard in the latest entry that has it. The file is read-only
shards-v1/<identity>.json   its sha256, and the file's version when that was last known to hold

The identity is that of `Shard.identity`. Any write changes a file's ctime, and so its version. A shard whose version is
not the noted one is hashed again before it is shared. Adding or removing a hard link changes the ctime too, so we
renew the note whenever we do that ourselves.
"""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.files.cache_folder import cache_folder, cache_root
from peft_materialize.common.files.digests import LocalFile, file_version
from peft_materialize.common.files.memo import Memo, read_entry
from peft_materialize.common.progress import Advance
from peft_materialize.merge.manifest import FileRecord

SHARDS = "shards-v1"
_REFLINKS = "uses-reflinks"  # a file whose presence says that entries share blocks, which their inodes do not show
_SHARED = Memo(SHARDS, "sha256", str)
_COPIED = Memo("digests-v1", "sha256", str)
_FICLONE = 0x40049409  # Linux's ioctl for a reflink


def _trusted_digest(path: Path) -> str | None:
    """Return the digest of a shared shard, if the file is untouched since that was noted."""
    return _SHARED.recall(path.name, file_version(path.stat()))


def shared_digests(versions: Mapping[str, list[int]]) -> dict[str, str]:
    """Of files with these versions, return the digests of those that are shared shards, and untouched."""
    notes = [read_entry(SHARDS, path.name) for path in _shards()]
    noted = {tuple(note.get("version", ())): str(note.get("sha256")) for note in notes}
    return {name: noted[tuple(version)] for name, version in versions.items() if tuple(version) in noted}


def _shards() -> list[Path]:
    return [path for path in (cache_root() / SHARDS).glob("*") if len(path.name) == 64]


def recall_copied(identity: str) -> str | None:
    """Return the digest that this shard had when it was last copied from the base, wherever that copy lies."""
    return _COPIED.recall(identity)


def remember_copied(identity: str, sha256: str) -> None:
    """Note the digest of a shard that holds only the base's values, so that the next copy need not be hashed."""
    _COPIED.remember(identity, sha256)


def _remove_temporaries() -> None:
    """Delete the temporary files of killed processes. If one is still in use, its process only loses a memo."""
    for path in (cache_root() / SHARDS).glob(".*.tmp"):
        with suppress(OSError):
            path.unlink()


def _note_digest(path: Path, sha256: str) -> None:
    _SHARED.remember(path.name, sha256, file_version(path.stat()))


def _sound_digest(path: Path, rehash: bool, advance: Advance) -> str | None:
    """Return a shared shard's sha256, or None if it is damaged. It is hashed again if it may have changed."""
    trusted = None if rehash else _trusted_digest(path)
    if trusted:
        return trusted
    expected = _SHARED.recall(path.name)
    if expected and LocalFile(path).hash(lambda count: advance(0)) == expected:
        return expected
    return None


def _reflink(source: Path, target: Path) -> bool:
    """Make a copy that shares the source's blocks until either is written. Return whether the file system could."""
    with source.open("rb") as original, target.open("xb") as copy, suppress(OSError):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        os.fsync(copy.fileno())
        return True
    target.unlink()
    return False


def reuse(identity: str, target: Path, may_link: bool, rehash: bool, advance: Advance) -> FileRecord | None:
    """Create `target` from the shared shard without writing it, and return its record, or None if that cannot be done.

    A reflink is safe anywhere. A hard link is only made with `may_link`, which is for the cache's own entries.
    """
    path = cache_root() / SHARDS / identity
    try:
        is_reflinked = _reflink(path, target)
        if not is_reflinked and not may_link:
            return None
        digest = _sound_digest(path, rehash, advance)
        if not is_reflinked:
            os.link(path, target)
        elif digest:
            path.with_name(_REFLINKS).touch()
        if digest:
            _note_digest(path, digest)
            return FileRecord(digest, target.stat().st_size)
        path.unlink()
    except (OSError, EnvironmentFailure):  # the shard is missing or another user's, so the caller writes its own
        pass
    target.unlink(missing_ok=True)
    return None


def offer(identity: str, shard: Path, sha256: str) -> None:
    """Let later merges share a shard of an entry that is being built."""
    with suppress(OSError):
        path = cache_folder(SHARDS) / identity
        if not (path.exists() and path.samefile(shard)):
            _remove_temporaries()
            temporary = shard.parent.with_name(identity)  # in the staging folder, so a crash leaves nothing behind
            os.link(shard, temporary)
            shard.chmod(shard.stat().st_mode & 0o444)
            temporary.replace(path)
            _note_digest(path, sha256)


@contextmanager
def unlinking() -> Iterator[None]:
    """Wrap the removal of entries. Afterwards, delete the shards that no entry uses, and renew the others' notes."""
    _remove_temporaries()
    trusted = {}
    for path in _shards():
        with suppress(OSError):
            trusted[path] = _trusted_digest(path), path.stat()
    yield
    for path, (digest, before) in trusted.items():
        with suppress(OSError):
            now = path.stat()
            is_same_but_for_ctime = file_version(now)[:-1] == file_version(before)[:-1]
            if now.st_nlink == 1:
                path.unlink()
                path.with_suffix(".json").unlink()
            elif digest and now.st_nlink < before.st_nlink and is_same_but_for_ctime:
                _note_digest(path, digest)


def storage_of(status: os.stat_result, sha256: str, by_content: bool) -> str:
    """Return an id that is equal for files that share their space on disk. `by_content` is `uses_reflinks()`."""
    is_read_only = not status.st_mode & 0o222  # as every shared shard is
    if by_content and is_read_only:
        return sha256
    return f"{status.st_dev}:{status.st_ino}"


def uses_reflinks() -> bool:
    """Return whether this cache's entries share their shards by reflinks."""
    return (cache_root() / SHARDS / _REFLINKS).exists()
