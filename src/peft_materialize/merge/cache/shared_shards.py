"""Shards that several merges have in common, such as the tensors that no checkpoint of a run changes.

shards-v1/<identity>        a hard link to that shard in the latest entry that has it. The file is read-only
shards-v1/<identity>.json   its sha256, and the file's version when that was last known to hold

Any write moves a file's ctime, and a shard whose version is not the noted one is hashed again before it is shared.
Linking and unlinking move it too, so the note is renewed around our own.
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
_REFLINKS = "uses-reflinks"  # a mark: entries share blocks here, which no inode shows
_SHARED = Memo(SHARDS, "sha256", str)
_COPIED = Memo("digests-v1", "sha256", str)
_FICLONE = 0x40049409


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
    """A kill leaves them. If one is still in use, its process only loses a note that saves time."""
    for path in (cache_root() / SHARDS).glob(".*.tmp"):
        with suppress(OSError):
            path.unlink()


def _note_digest(path: Path, sha256: str) -> None:
    _SHARED.remember(path.name, sha256, file_version(path.stat()))


def _sound_digest(path: Path, rehash: bool, advance: Advance) -> str | None:
    """None if the shard is damaged."""
    if not rehash and (digest := _trusted_digest(path)):
        return digest
    expected = _SHARED.recall(path.name)
    return expected if expected and LocalFile(path).hash(lambda count: advance(0)) == expected else None


def _reflink(source: Path, target: Path) -> bool:
    """A copy that shares the source's blocks until either is written, if the file system can make one."""
    with source.open("rb") as original, target.open("xb") as copy, suppress(OSError):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        os.fsync(copy.fileno())
        return True
    target.unlink()
    return False


def reuse(identity: str, target: Path, may_link: bool, rehash: bool, advance: Advance) -> FileRecord | None:
    """Give `target` this shard without writing it, if a sound one is at hand. Only the cache may get a hard link."""
    path = cache_root() / SHARDS / identity
    try:
        if not _reflink(path, target):
            if not may_link:
                return None
            digest = _sound_digest(path, rehash, advance)
            os.link(path, target)
        elif digest := _sound_digest(path, rehash, advance):
            path.with_name(_REFLINKS).touch()
        if digest:
            _note_digest(path, digest)
            return FileRecord(digest, target.stat().st_size)
        path.unlink()
    except (OSError, EnvironmentFailure):  # it is not there, has just gone, or is another user's: so write it
        pass
    target.unlink(missing_ok=True)
    return None


def offer(identity: str, shard: Path, sha256: str) -> None:
    """Let later merges share a shard of an entry that is being built."""
    with suppress(OSError):
        path = cache_folder(SHARDS) / identity
        if not (path.exists() and path.samefile(shard)):
            _remove_temporaries()
            os.link(shard, temporary := shard.parent.with_name(identity))  # in the staging folder, and gone with it
            shard.chmod(shard.stat().st_mode & 0o444)
            temporary.replace(path)
            _note_digest(path, sha256)


@contextmanager
def unlinking() -> Iterator[None]:
    """Around the removal of entries. Afterwards, shards that no entry has are gone, and the rest are still trusted."""
    _remove_temporaries()
    trusted = {}
    for path in _shards():
        with suppress(OSError):
            trusted[path] = _trusted_digest(path), path.stat()
    yield
    for path, (digest, before) in trusted.items():
        with suppress(OSError):
            if (now := path.stat()).st_nlink == 1:
                path.unlink()
                path.with_suffix(".json").unlink()
            elif digest and now.st_nlink < before.st_nlink and file_version(now)[:-1] == file_version(before)[:-1]:
                _note_digest(path, digest)


def storage_of(status: os.stat_result, sha256: str, by_content: bool) -> str:
    """The same for two files that take their room on the disk only once."""
    return sha256 if by_content and not status.st_mode & 0o222 else f"{status.st_dev}:{status.st_ino}"


def uses_reflinks() -> bool:
    return (cache_root() / SHARDS / _REFLINKS).exists()
