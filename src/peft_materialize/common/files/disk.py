"""Small helpers for a local disk: durable writes, listing a folder, and checking for free space."""

import errno
import os
import shutil
from pathlib import Path

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.units import format_size


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that the files created or renamed in it survive a crash."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # a folder can be writable and not readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_synced(path: Path, data: bytes) -> None:
    """Create a file and flush it to disk. It is an error if the file exists."""
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: bytes) -> None:
    """Write a file atomically: readers see either its old content or the new, even after a crash."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        write_synced(temporary, data)
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def is_plain_name(name: str) -> bool:
    """Return whether `name` is a relative path that stays inside its folder, such as "1_Pooling/config.json"."""
    if "\0" in name or "\\" in name:
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def list_files(folder: Path) -> list[str]:
    """Return the sorted relative paths of all files below a folder. Symlinks are listed, and not followed."""
    names = []
    for root, folders, files in os.walk(folder):
        links = [name for name in folders if Path(root, name).is_symlink()]
        names += [Path(root, name).relative_to(folder).as_posix() for name in files + links]
    return sorted(names)


def require_space(destination: Path, needed: int) -> None:
    """Raise unless the file system of `destination`, which need not exist yet, has `needed` bytes free."""
    folder = next(path for path in (destination, *destination.parents) if path.exists())
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some FUSE mounts report no size at all
        raise EnvironmentFailure(
            f"not enough disk space for {destination}: {format_size(needed)} needed, {format_size(usage.free)} free",
            "free some space (materialize cache prune), or write elsewhere",
        )
