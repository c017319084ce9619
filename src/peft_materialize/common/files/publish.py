"""Atomic publishing. A folder is whole exactly when its manifest is there.

Inside a staging folder:

    new/            the output, with its manifest written last
    old/            the folder being replaced, renamed aside
    leaving.json    the names of our files in the target; written before the target is touched
    arriving.json   the names being moved into the target, when the folder itself cannot be renamed

Only files named in those two lists are ever deleted from a target.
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


def _read_journal(path: Path) -> list[str]:
    """Empty if the commit did not get so far as to write it."""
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
    """Some S3 mounts cannot rename even a file. There, a copy is as good, since an object appears whole."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            raise
        shutil.copyfile(source, target)
        source.unlink()


def _write_journal(path: Path, names: Collection[str]) -> None:
    write_synced(draft := path.with_suffix(".tmp"), json_bytes({"names": sorted(names)}))
    move_file(draft, path)
    sync_folder(path.parent)


def _delete(folder: Path, names: Collection[str]) -> None:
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
    """Leave the target whole or free of our files, wherever the commit in `staged` stopped."""
    new, old = staged / "new", staged / "old"
    if old.exists():
        if not target.exists():
            (new if (new / MANIFEST).exists() else old).rename(target)
            sync_folder(target.parent)
        if old.exists():
            _delete(old, _read_journal(staged / "leaving.json"))
            # What a harness wrote there at the last moment. NFS keeps a deleted file as .nfsXXXX while it is open.
            _move(old, target, [name for name in list_files(old) if not Path(name).name.startswith(".nfs")])
    elif not (target / MANIFEST).exists():
        _delete(target, _read_journal(staged / "leaving.json") + _read_journal(staged / "arriving.json"))
    for name in ("leaving.json", "arriving.json"):
        (staged / name).unlink(missing_ok=True)


def exclusive(staging: Staging) -> AbstractContextManager[None]:
    return staging.committing(lambda staged: _settle(staged, staging.target))


def recover(target: Path) -> None:
    """Clean up after processes that died while building `target`."""
    if any(found.dead for found in stagings_for(target)):
        with suppress(PermissionError), Staging(target) as staging, exclusive(staging):
            pass


def publish(staging: Staging, replacing: Collection[str], keep_folder: bool = False) -> None:
    """Make `new/` the target, in place of the files named. Call it inside `exclusive`."""
    target, new = staging.target, staging.path / "new"
    _write_journal(staging.path / "leaving.json", replacing)
    if staging.can_rename and not staging.inside and not keep_folder:
        try:
            if replacing:
                target.rename(staging.path / "old")
            new.rename(target)
            sync_folder(target.parent)
            return
        except OSError as error:
            # Someone else's folder under a sticky parent, or one that holds only empty subfolders.
            if not target.is_dir() or error.errno not in (errno.EACCES, errno.EBUSY, errno.ENOTEMPTY, *NO_RENAME):
                raise
    names = list_files(new)
    if lost := sorted(read_object(new / MANIFEST).get("files", {}).keys() - set(names)):
        raise EnvironmentFailure(f"{new / lost[0]} was removed by another process", "merge again")
    if taken := [name for name in names if name not in replacing and os.path.lexists(target / name)]:
        raise MaterializeError(f"{target / taken[0]} is in the way, and materialize did not write it", "move it away")
    _write_journal(staging.path / "arriving.json", names)
    target.mkdir(exist_ok=True)
    _delete(target, replacing)
    sync_folder(target)
    _move(new, target, [name for name in names if name != MANIFEST])
    _move(new, target, [MANIFEST])


def withdraw(target: Path, own_files: Callable[[], Collection[str]], wanted: Callable[[], bool]) -> bool:
    """Delete our files from a folder, unless `wanted()` once the folder has stopped looking whole.

    A reader first says that it wants the folder and then looks for the manifest, so one of the two sees the other.
    """
    with Staging(target) as staging, exclusive(staging):
        if not (names := own_files()):
            return False
        _write_journal(staging.path / "leaving.json", names)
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
    """Yield a path to write. It then becomes `target` in one step, never in place of a file that must stay."""
    taken = MaterializeError(f"{target} already exists", hint)
    if os.path.lexists(target) and not (target.is_file() and may_replace(target)):
        raise taken
    with Staging(target, beside=True) as staging:
        staged = staging.path / "new"
        yield staged
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        try:
            os.link(staged, target)  # unlike a rename, it fails if the name was taken meanwhile
        except OSError:  # taken, or a file system without links
            if os.path.lexists(target) and not may_replace(target):
                raise taken from None
            move_file(staged, target)
        sync_folder(target.parent)
