"""Listing, removing and pruning the cache's merges.

merges-v1/<key>/          one merged model
leases-v1/<key>.<owner>   someone is using it
uses-v1/<key>             its mtime is the last use
digests-v1/, layouts-v1/  notes that only save time
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import MaterializeError
from ..manifest import MergeManifest, read_manifest
from ..progress import Progress
from ..storage.cache_folder import cache_root
from ..storage.files import replace_file
from ..storage.publish import MANIFEST, recover, withdraw
from ..storage.staging import discard, stagings_in
from ..storage.text import json_bytes, read_object
from ..units import format_size, parse_size
from .leases import forget_use, last_use, leased_keys

_MERGES = "merges-v1"
_KEY = re.compile(r"[0-9a-f]{64}")
_RESERVATION = "reserved.json"
BUDGET = "MATERIALIZE_CACHE_MAX_SIZE"


@dataclass(frozen=True)
class Entry:
    key: str
    path: Path
    size: int
    last_use: float
    base: str
    adapter: str
    in_use: bool


def entry_path(key: str) -> Path:
    return (cache_root() / _MERGES).resolve() / key


def _own_files(path: Path) -> list[str]:
    """Nothing, unless the folder is a merge that lies under its own key."""
    manifest = None if path.is_symlink() else read_manifest(path)
    if not manifest or manifest.key != path.name or not manifest.files:
        return []
    return [MANIFEST, *manifest.files]


def list_entries() -> list[Entry]:
    """Least recently used first."""
    leased, entries = leased_keys(), []
    for key in filter(_KEY.fullmatch, (path.name for path in (cache_root() / _MERGES).glob("*"))):
        path = entry_path(key)
        with suppress(FileNotFoundError, PermissionError):  # removed meanwhile, or another user's
            if (names := _own_files(path)) and isinstance(manifest := read_manifest(path), MergeManifest):
                size = sum((path / name).stat().st_size for name in names if (path / name).exists())
                used = last_use(key) or (path / MANIFEST).stat().st_mtime
                entries.append(Entry(key, path, size, used, manifest.base_model, manifest.adapter, key in leased))
    return sorted(entries, key=lambda entry: entry.last_use)


def find_entry(prefix: str) -> Entry:
    found = [
        entry for entry in list_entries() if prefix and (entry.key.startswith(prefix) or str(entry.path) == prefix)
    ]
    if len(found) != 1:
        raise MaterializeError(
            f"{len(found) or 'no'} cache entries match {prefix!r}", "take a key from materialize cache list"
        )
    return found[0]


def remove_entry(key: str) -> bool:
    """False if it is in use, or not there."""
    path = entry_path(key)
    if key in leased_keys() or not _own_files(path):
        return False
    if removed := withdraw(path, lambda: _own_files(path), lambda: key in leased_keys()):
        forget_use(key)
    return removed


def _remove_leftovers() -> None:
    merges = cache_root() / _MERGES
    for key in filter(_KEY.fullmatch, (path.name for path in merges.glob("*"))):
        recover(entry_path(key))
    for found in stagings_in(merges):
        if found.dead and not (found.path / "old").exists():  # a swap that was cut short waits for its own key
            discard(found)


def prune(max_size: int | None, older_than: float | None) -> tuple[list[Entry], list[Entry]]:
    """Returns the entries removed, and those that should have gone but are in use."""
    _remove_leftovers()
    entries = list_entries()
    total = sum(entry.size for entry in entries)
    removed, spared = [], []
    for entry in entries:
        too_old = older_than is not None and time.time() - entry.last_use > older_than
        if too_old or (max_size is not None and total > max_size):
            if remove_entry(entry.key) or not entry.path.exists():
                removed.append(entry)
                total -= entry.size
            else:
                spared.append(entry)
    return removed, spared


def budget() -> int | None:
    return parse_size(os.environ[BUDGET], BUDGET) if os.environ.get(BUDGET) else None


def _reserved(staged: Path) -> int:
    try:
        return int(read_object(staged / _RESERVATION)["size"])
    except (FileNotFoundError, PermissionError):  # its builder has no budget, has finished, or is another user
        return 0


def reserve_room(staged: Path, size: int, progress: Progress) -> None:
    """Before building in the staging folder `staged`. Merges that others are building count too."""
    if (limit := budget()) is None:
        return
    replace_file(staged / _RESERVATION, json_bytes({"size": size}))
    building = [found for found in stagings_in(cache_root() / _MERGES) if not found.dead]
    reserved = max(size, sum(_reserved(found.path) for found in building))
    prune(limit - reserved, None)
    if (needed := reserved + sum(entry.size for entry in list_entries())) > limit:
        progress.on_warning(
            f"the cache goes over {BUDGET} ({format_size(limit)}) until the next merge: "
            f"what is in use or being built takes {format_size(needed)}"
        )
