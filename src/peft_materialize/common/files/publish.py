"""Publishes a staged output atomically. A folder is complete if, and only if, its manifest is there.

Where it can, `publish` renames the whole folder into place. Otherwise it moves the files one by one, with the manifest
last. After a crash, the next process reads the staging folder to finish or undo the change. That folder holds:

    new/            the output, with its manifest written last
    old/            the folder being replaced, renamed aside
    leaving.json    the names of our files in the target; written before the target is touched
    arriving.json   the names being moved into the target, when the folder itself cannot be renamed

Only the files that those two journals name are ever deleted from a target.
"""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import msgspec

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError

from .disk import list_files, sync_folder, write_synced
from .staging import NO_RENAME, Staging, stagings_for
from .text import json_bytes, read_object

MANIFEST = "merge_manifest.json"
_LEAVING = "leaving.json"
_ARRIVING = "arriving.json"


def _read_journal(path: Path) -> list[str]:
    """Return the file names in a journal, or none if the commit stopped before it wrote the journal."""
    try:
        return msgspec.convert(read_object(path)["names"], list[str])
    except FileNotFoundError:
        return []
    except (OSError, MaterializeError, KeyError, msgspec.ValidationError) as error:
        raise EnvironmentFailure(
            f"cannot read {path}, which lists the files of a replacement that was cut short",
            f"make it readable, or delete {path.parent} and the output, and merge again",
        ) from error


def move_file(source: Path, target: Path) -> None:
    """Rename a file. Some S3 mounts cannot, so it is copied there, which is as safe since an object appears whole."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            raise
        shutil.copyfile(source, target)
        source.unlink()


def _write_journal(path: Path, names: Collection[str]) -> None:
    draft = path.with_suffix(".tmp")
    write_synced(draft, json_bytes({"names": sorted(names)}))
    move_file(draft, path)
    sync_folder(path.parent)


def _delete(folder: Path, names: Collection[str]) -> None:
    """Delete the named files, starting with the manifest, and the subfolders that this leaves empty."""
    for name in sorted(names, key=lambda name: name != MANIFEST):
        path = folder / name
        if path.parent.resolve() == path.parent:  # never through a link that someone put there
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()


def _move(source: Path, target: Path, names: Collection[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        move_file(source / name, target / name)
    for folder in {(target / name).parent for name in names}:
        sync_folder(folder)


def _settle(staged: Path, target: Path) -> None:
    """Finish or undo the commit in `staged`, wherever it stopped. The target ends complete, or free of our files."""
    new = staged / "new"
    old = staged / "old"
    if old.exists():  # the whole folder was being replaced
        if not target.exists():
            survivor = new if (new / MANIFEST).exists() else old
            survivor.rename(target)
            sync_folder(target.parent)
        if old.exists():
            _delete(old, _read_journal(staged / _LEAVING))
            # Other files, such as those that a harness wrote at the last moment, go back into the target.
            # NFS keeps a deleted file as .nfsXXXX while it is open, and that cannot be moved.
            other_files = [name for name in list_files(old) if not Path(name).name.startswith(".nfs")]
            _move(old, target, other_files)
    elif not (target / MANIFEST).exists():  # the files were being moved one by one
        _delete(target, _read_journal(staged / _LEAVING) + _read_journal(staged / _ARRIVING))
    for name in (_LEAVING, _ARRIVING):
        (staged / name).unlink(missing_ok=True)


def exclusive(staging: Staging) -> AbstractContextManager[None]:
    """Return a context in which no other process changes the target, and earlier crashes have been cleaned up."""
    return staging.committing(lambda staged: _settle(staged, staging.target))


def recover(target: Path) -> None:
    """Clean up after processes that died while building `target`."""
    if any(other.dead for other in stagings_for(target)):
        with suppress(PermissionError), Staging(target) as staging, exclusive(staging):
            pass


def publish(staging: Staging, replacing: Collection[str], keep_folder: bool = False) -> None:
    """Move the staging folder's `new/` to the target. Call this inside `exclusive`.

    `replacing` names the files of our earlier output there, which are deleted. With `keep_folder`, the target folder
    itself stays in place, and only its files change.
    """
    target = staging.target
    new = staging.path / "new"
    _write_journal(staging.path / _LEAVING, replacing)
    if staging.can_rename and not staging.inside and not keep_folder:
        try:
            if replacing:
                target.rename(staging.path / "old")
            new.rename(target)
            sync_folder(target.parent)
            return
        except OSError as error:
            # The target may be someone else's folder under a sticky parent, or hold only empty subfolders.
            if not target.is_dir() or error.errno not in (errno.EACCES, errno.EBUSY, errno.ENOTEMPTY, *NO_RENAME):
                raise
    _publish_file_by_file(staging, replacing)


def _publish_file_by_file(staging: Staging, replacing: Collection[str]) -> None:
    target = staging.target
    new = staging.path / "new"
    names = list_files(new)
    missing = read_object(new / MANIFEST).get("files", {}).keys() - set(names)
    if missing:
        raise EnvironmentFailure(f"{new / min(missing)} was removed by another process", "merge again")
    for name in names:
        if name not in replacing and os.path.lexists(target / name):
            raise MaterializeError(f"{target / name} is in the way, and materialize did not write it", "move it away")
    _write_journal(staging.path / _ARRIVING, names)
    target.mkdir(exist_ok=True)
    _delete(target, replacing)
    sync_folder(target)
    _move(new, target, [name for name in names if name != MANIFEST])
    _move(new, target, [MANIFEST])


def withdraw(target: Path, own_files: Callable[[], Collection[str]], wanted: Callable[[], bool]) -> bool:
    """Delete our files from a folder, unless a reader wants it. Return whether they were deleted.

    We first move the manifest away, and then call `wanted`. A reader first registers its interest, and then looks for
    the manifest. So at least one of the two sees the other.
    """
    with Staging(target) as staging, exclusive(staging):
        names = own_files()
        if not names:
            return False
        _write_journal(staging.path / _LEAVING, names)
        move_file(target / MANIFEST, staging.path / MANIFEST)
        if wanted():
            move_file(staging.path / MANIFEST, target / MANIFEST)
            return False
        _delete(target, names)
        (staging.path / MANIFEST).unlink()  # gcsfuse renames the staging folder back only if it is empty again
        with suppress(OSError):
            target.rmdir()
    return True


@contextmanager
def new_file(target: Path, may_replace: Callable[[Path], bool], hint: str) -> Iterator[Path]:
    """Yield a temporary path to write, and publish that file atomically as `target` when the block ends.

    An existing file is replaced only if `may_replace` accepts it. Otherwise this raises, with `hint` as the fix.
    """
    already_exists = MaterializeError(f"{target} already exists", hint)
    if os.path.lexists(target) and not (target.is_file() and may_replace(target)):
        raise already_exists
    with Staging(target, beside=True) as staging:
        staged = staging.path / "new"
        yield staged
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        try:
            os.link(staged, target)  # unlike a rename, it fails if the name was taken meanwhile
        except OSError:  # the name is taken, or this file system has no hard links
            if os.path.lexists(target) and not may_replace(target):
                raise already_exists from None
            move_file(staged, target)
        sync_folder(target.parent)
