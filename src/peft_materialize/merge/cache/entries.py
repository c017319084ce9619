"""Listing and removing the cache's merges.

merges-v1/<key>/          one merged model
leases-v1/<key>.<owner>   someone is using it
uses-v1/<key>             its mtime is the last use
shards-v1/                shards that entries share
digests-v1/, layouts-v1/, tokenizers-v1/, factors-v1/   notes that only save time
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
BUDGET = "MATERIALIZE_CACHE_MAX_SIZE"
_MANIFEST_HEAD = 1 << 14  # bytes, among which a manifest of today has its `spec_version`
_KEY = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Entry:
    key: str
    path: Path
    size: int  # of the model, whatever it shares
    last_use: float
    base: str
    adapter: str
    in_use: bool
    stored: Mapping[str, int]  # the size of each of its files, by where it is stored


def disk_usage(entries: Iterable[Entry]) -> int:
    """What entries share counts once."""
    return sum({place: size for entry in entries for place, size in entry.stored.items()}.values())


def stored_sizes(folder: Path, files: Mapping[str, FileRecord]) -> dict[str, int]:
    sizes, by_content = {}, uses_reflinks()
    for name, record in files.items():
        with suppress(FileNotFoundError):
            status = (folder / name).stat()
            sizes[storage_of(status, record.sha256, by_content)] = status.st_size
    return sizes


def merges_folder() -> Path:
    return (cache_root() / _MERGES).resolve()


def entry_path(key: str) -> Path:
    return merges_folder() / key


def _own_manifest(path: Path) -> MergeManifest | None:
    """None unless the folder is a merge that lies under its own key."""
    manifest = None if path.is_symlink() else read_manifest(path)
    return manifest if isinstance(manifest, MergeManifest) and manifest.key == path.name and manifest.files else None


def _own_files(path: Path) -> list[str]:
    return [MANIFEST, *manifest.files] if (manifest := _own_manifest(path)) else []


def entry_folders() -> list[Path]:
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
    """Least recently used first."""
    leased, entries = leased_keys(), []
    for path in entry_folders():
        with suppress(FileNotFoundError, PermissionError):  # removed meanwhile, or another user's
            if manifest := _own_manifest(path):
                status, key = (path / MANIFEST).stat(), path.name
                stored = stored_sizes(path, manifest.files) | {key: status.st_size}
                used, inputs = last_use(key) or status.st_mtime, (manifest.base_model, manifest.adapter)
                entries.append(Entry(key, path, sum(stored.values()), used, *inputs, key in leased, stored))
    return sorted(entries, key=lambda entry: entry.last_use)


def find_entries(prefixes: Iterable[str]) -> list[Entry]:
    entries, chosen = list_entries(), {}
    for prefix in prefixes:
        found = [entry for entry in entries if prefix and (entry.key.startswith(prefix) or str(entry.path) == prefix)]
        if len(found) != 1:
            raise MaterializeError(
                f"{len(found) or 'no'} cache entries match {prefix!r}", "take a key from materialize cache list"
            )
        chosen[found[0].key] = found[0]
    return list(chosen.values())


def remove_entries(keys: Iterable[str]) -> set[str]:
    """Returns the keys that were removed. One that is in use, or not there, is not among them."""
    leased = leased_keys()
    own = {path: names for key in keys if key not in leased and (names := _own_files(path := entry_path(key)))}
    with unlinking():
        removed = set(remove_folders(own, leased_keys))
        # The rest hold a harness's results, which stay, or another process is at them.
        removed |= {path for path in own.keys() - removed if _withdraw(path)}
    for path in removed:
        forget_use(path.name)
    return {path.name for path in removed}


def _withdraw(path: Path) -> bool:
    return withdraw(path, lambda: _own_files(path), lambda: path.name in leased_keys())


def remove_entry(key: str) -> bool:
    return bool(remove_entries([key]))


def budget() -> int | None:
    return parse_size(os.environ[BUDGET], BUDGET) if os.environ.get(BUDGET) else None
