"""Small files: reading them as editors save them, and writing them durably."""

import codecs
import errno
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import EnvironmentFailure, MaterializeError
from ..units import format_size

CONFIG_LIMIT = 16_000_000
INDEX_LIMIT = 100_000_000
_MAX_DEPTH = 64


def refuse_lfs_pointer(start: bytes, label: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise MaterializeError(f"{label} is a Git LFS pointer, not the file itself", "run git lfs pull in its folder")


def refuse_oversize(size: int, limit: int, label: object) -> None:
    if size > limit:
        raise MaterializeError(
            f"{label} is {format_size(size)}, over the limit of {limit // 10**6} MB",
            "check that it is the right file, and not damaged",
        )


def decode(data: bytes, label: object) -> str:
    refuse_lfs_pointer(data, label)
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise MaterializeError(f"{label} is not UTF-8 text (byte {error.start})", "save it as UTF-8") from error


def read_text(path: Path, limit: int = CONFIG_LIMIT) -> str:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    refuse_oversize(max(len(data), path.stat().st_size), limit, path)
    return decode(data, path)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def parse_object(text: str, label: object) -> dict[str, Any]:
    hint = "restore the file from its source"
    too_deep = MaterializeError(f"{label} is nested too deep: the limit is {_MAX_DEPTH} levels", hint)

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs) and (twice := [key for key, value in pairs if result[key] != value]):
            raise MaterializeError(f"{label} gives {twice[0]!r} twice, with different values", "keep one")
        return result

    try:
        value = json.loads(text, object_pairs_hook=without_conflicts)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise MaterializeError(f"{label} is not valid JSON: {error}", f"correct it, or {hint}") from error
    if not isinstance(value, dict):
        raise MaterializeError(f"{label} does not hold a JSON object", hint)
    if _too_deep(value):
        raise too_deep
    return value


def read_object(path: Path, limit: int = CONFIG_LIMIT) -> dict[str, Any]:
    return parse_object(read_text(path, limit), path)


def read_object_or_none(path: Path) -> dict[str, Any] | None:
    """For files that may be missing, damaged or someone else's."""
    try:
        return read_object(path, INDEX_LIMIT) if path.is_file() else None
    except (OSError, MaterializeError):
        return None


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def sync_folder(folder: Path) -> None:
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
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, also after a crash."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        write_synced(temporary, data)
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def is_plain_name(name: str) -> bool:
    """True for a relative path that stays inside its folder."""
    return "\0" not in name and "\\" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def list_files(folder: Path) -> list[str]:
    """Everything below a folder but its subfolders themselves. Links are listed and not followed."""
    names = []
    for root, folders, files in os.walk(folder):
        links = [name for name in folders if Path(root, name).is_symlink()]
        names += [Path(root, name).relative_to(folder).as_posix() for name in files + links]
    return sorted(names)


def require_space(destination: Path, needed: int) -> None:
    folder = next(path for path in (destination, *destination.parents) if path.exists())
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some FUSE mounts report no size at all
        raise EnvironmentFailure(
            f"not enough disk space for {destination}: {format_size(needed)} needed, {format_size(usage.free)} free",
            "free some space (materialize cache prune), or write elsewhere",
        )


def cache_root() -> Path:
    if configured := os.environ.get("MATERIALIZE_CACHE"):
        return Path(configured).expanduser().resolve()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser().resolve() / "peft-materialize"


def cache_folder(name: str) -> Path:
    """A subfolder of the cache, created on demand."""
    root = cache_root()
    if not (folder := root / name).is_dir():
        root.mkdir(parents=True, exist_ok=True)
        # The tag makes backups skip the folder, so a folder that holds anything else does not get one.
        if not any(root.iterdir()):
            (root / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n# peft-materialize\n")
        folder.mkdir(exist_ok=True)
    return folder


def remember(kind: str, name: str, value: object) -> None:
    """Keep a note that only saves time, if the cache is writable."""
    with suppress(OSError):
        replace_file(cache_folder(kind) / f"{name}.json", json.dumps(value).encode())


def recall(kind: str, name: str) -> dict[str, Any] | None:
    return read_object_or_none(cache_root() / kind / f"{name}.json")
