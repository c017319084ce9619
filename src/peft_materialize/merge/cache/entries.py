"""Lists and removes the cache's entries. The cache folder holds:

merges-v1/<key>/          one merged model
leases-v1/<key>.<owner>   a process is using that model
uses-v1/<key>             an empty file whose mtime is that model's last use
shards-v1/                shards that entries share
digests-v1/, layouts-v1/, tokenizers-v1/, factors-v1/   memos, which only save time
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_root
from peft_materialize.common.files.publish import MANIFEST, withdraw
from peft_materialize.common.files.removal import remove_folders
from peft_materialize.common.units import parse_size
from peft_materialize.merge.manifest import FileRecord, MergeManifest, read_manifest
from peft_materialize.merge.migrations import predates_spec

from .leases import forget_use, last_use, leased_keys
from .shared_shards import storage_of, unlinking, uses_reflinks

_MERGES = "merges-v1"
# The environment variable that limits the cache's size.
BUDGET = "MATERIALIZE_CACHE_MAX_SIZE"
_MANIFEST_HEAD = 1 << 14  # a current manifest has its `spec_version` within this many bytes
_KEY = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Entry:
    """One merged model in the cache."""

    key: str
    path: Path
    size: int  # the bytes of the whole model, including those that it shares with other entries
    last_use: float  # a Unix time
    base: str
    adapter: str
    in_use: bool
    stored: Mapping[str, int]  # the size of each of its files, by `storage_of`


def disk_usage(entries: Iterable[Entry]) -> int:
    """Return the bytes that the entries take on disk. A file that several of them share counts once."""
    return sum({place: size for entry in entries for place, size in entry.stored.items()}.values())


def stored_sizes(folder: Path, files: Mapping[str, FileRecord]) -> dict[str, int]:
    """Return the size of each of these files that exists, by `storage_of`."""
    by_content = uses_reflinks()
    sizes = {}
    for name, record in files.items():
        with suppress(FileNotFoundError):
            status = (folder / name).stat()
            sizes[storage_of(status, record.sha256, by_content)] = status.st_size
    return sizes


def merges_folder() -> Path:
    """Return the folder that holds the entries. It may not exist yet."""
    return (cache_root() / _MERGES).resolve()


def entry_path(key: str) -> Path:
    """Return the folder of the entry with this key, whether it exists or not."""
    return merges_folder() / key


def _own_manifest(path: Path) -> MergeManifest | None:
    """Return a folder's manifest if it is a merge that is stored under its own key, and otherwise None."""
    if path.is_symlink():
        return None
    manifest = read_manifest(path)
    return manifest if isinstance(manifest, MergeManifest) and manifest.key == path.name and manifest.files else None


def _own_files(path: Path) -> list[str]:
    """Return the names of the files that we wrote into an entry."""
    manifest = _own_manifest(path)
    return [MANIFEST, *manifest.files] if manifest else []


def entry_folders() -> list[Path]:
    """Return every folder that is named like a key, even if it has lost its manifest."""
    return [path for path in merges_folder().glob("*") if _KEY.fullmatch(path.name)]


def older_manifests() -> Iterator[MergeManifest]:
    """Yield the manifests of the entries that older releases stored, whose keys were made in another way."""
    for path in entry_folders():
        with suppress(FileNotFoundError, PermissionError):  # removed meanwhile, or another user's
            with (path / MANIFEST).open("rb") as file:
                is_current = b'"spec_version"' in file.read(_MANIFEST_HEAD)
            manifest = None if is_current else _own_manifest(path)
            if manifest and predates_spec(manifest):
                yield manifest


def list_entries() -> list[Entry]:
    """Return the entries that we can read, with the least recently used first."""
    leased = leased_keys()
    entries = []
    for path in entry_folders():
        with suppress(FileNotFoundError, PermissionError):  # removed meanwhile, or another user's
            manifest = _own_manifest(path)
            if manifest:
                entries.append(_entry_of(path, manifest, in_use=path.name in leased))
    return sorted(entries, key=lambda entry: entry.last_use)


def _entry_of(path: Path, manifest: MergeManifest, in_use: bool) -> Entry:
    key = path.name
    manifest_status = (path / MANIFEST).stat()
    stored = stored_sizes(path, manifest.files) | {key: manifest_status.st_size}
    return Entry(
        key=key,
        path=path,
        size=sum(stored.values()),
        last_use=last_use(key) or manifest_status.st_mtime,
        base=manifest.base_model,
        adapter=manifest.adapter,
        in_use=in_use,
        stored=stored,
    )


def find_entries(prefixes: Iterable[str]) -> list[Entry]:
    """Return the entries that the user named, each by its path or by the start of its key. Each must match one."""
    entries = list_entries()
    chosen = {}
    for prefix in prefixes:
        found = [entry for entry in entries if prefix and (entry.key.startswith(prefix) or str(entry.path) == prefix)]
        if len(found) != 1:
            raise MaterializeError(
                f"{len(found) or 'no'} cache entries match {prefix!r}", "take a key from materialize cache list"
            )
        chosen[found[0].key] = found[0]
    return list(chosen.values())


def remove_entries(keys: Iterable[str]) -> set[str]:
    """Remove the entries that are not in use, and return the keys of those that were removed."""
    leased = leased_keys()
    paths = [entry_path(key) for key in keys if key not in leased]
    listed = {path: _own_files(path) for path in paths}
    own = {path: names for path, names in listed.items() if names}
    with unlinking():
        removed = set(remove_folders(own, leased_keys))
        # The others hold files that must stay, such as a harness's results, or another process is changing them.
        removed |= {path for path in own.keys() - removed if _withdraw(path)}
    for path in removed:
        forget_use(path.name)
    return {path.name for path in removed}


def _withdraw(path: Path) -> bool:
    return withdraw(path, lambda: _own_files(path), lambda: path.name in leased_keys())


def remove_entry(key: str) -> bool:
    """Remove one entry unless it is in use, and return whether it was removed."""
    return bool(remove_entries([key]))


def budget() -> int | None:
    """Return the most bytes that the cache may take, or None if the user has set no limit."""
    return parse_size(os.environ[BUDGET], BUDGET) if os.environ.get(BUDGET) else None
