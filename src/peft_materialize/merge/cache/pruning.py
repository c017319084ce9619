"""Keeping the cache within a size or an age, and clearing away what killed processes left."""

import shutil
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.files.cache_folder import cache_root
from peft_materialize.common.files.digests import file_version
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.memo import read_entry
from peft_materialize.common.files.publish import MANIFEST, exclusive, recover
from peft_materialize.common.files.staging import Staging, discard, stagings_in, tag_of
from peft_materialize.common.files.text import json_bytes, read_object
from peft_materialize.common.locations.side_files import holds_weights, is_usual_model_file
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import format_size
from peft_materialize.merge.manifest import read_manifest

from .entries import (
    BUDGET,
    Entry,
    budget,
    disk_usage,
    entry_folders,
    entry_path,
    list_entries,
    merges_folder,
    remove_entries,
)
from .leases import leased_keys
from .shared_shards import unlinking

_RESERVATION = "reserved.json"
_NOTES = ("digests-v1", "layouts-v1", "tokenizers-v1", "factors-v1", "measures-v1")
_NOTES_LAST_SECONDS = 30 * 86400


def prune(
    max_size: int | None, older_than: float | None, held: Mapping[str, int] | None = None
) -> tuple[list[Entry], list[Entry]]:
    """Returns the entries removed, and those that should have gone but are in use.

    `held` is storage that merges in the making share with entries, and that stays whichever of those go.
    """
    _settle_dead_processes()
    entries = list_entries()
    users = Counter(place for stored in (held or {}, *(entry.stored for entry in entries)) for place in stored)
    total = _usage(entries, held or {})
    chosen = []
    for entry in entries:
        too_old = older_than is not None and time.time() - entry.last_use > older_than
        if too_old or (max_size is not None and total > max_size):
            chosen.append(entry)
            users.subtract([] if entry.in_use else entry.stored.keys())
            total -= sum(size for place, size in entry.stored.items() if not users[place])
    removed = remove_entries(entry.key for entry in chosen)
    removed |= {entry.key for entry in chosen if not entry.path.exists()}
    return [entry for entry in chosen if entry.key in removed], [entry for entry in chosen if entry.key not in removed]


def _usage(entries: list[Entry], held: Mapping[str, int]) -> int:
    places = {place for entry in entries for place in entry.stored}
    return disk_usage(entries) + sum(size for place, size in held.items() if place not in places)


def _settle_dead_processes() -> None:
    merges = merges_folder()
    if dead := {found.tag for found in stagings_in(merges) if found.dead}:
        for path in entry_folders():
            if tag_of(path) in dead:
                recover(path)
    for found in stagings_in(merges):
        if found.dead and found.committing:  # its entry may have been moved aside, to be replaced or removed
            manifests = (read_manifest(found.path / part) for part in ("old", "new"))
            for path in {entry_path(manifest.key) for manifest in manifests if manifest}:
                if tag_of(path) == found.tag:
                    recover(path)
    with unlinking():
        for found in stagings_in(merges):
            if found.dead and not (found.committing and (found.path / "old").exists()):
                discard(found)


def remove_leftovers(older_than: float | None) -> None:
    """Files that no entry accounts for, and notes that are of no more use."""
    root, leased = cache_root(), leased_keys()
    with unlinking():
        for path in entry_folders():
            if path.name not in leased and not path.is_symlink() and not (path / MANIFEST).exists():
                _remove_model_files(path)
        for found in stagings_in(root / "uploads-v1"):
            if found.dead:
                discard(found)
    for path in (path for kind in _NOTES for path in (root / kind).glob(".*.tmp")):
        path.unlink(missing_ok=True)
    for path in (path for kind in _NOTES for path in (root / kind).glob("[!.]*")):
        with suppress(OSError):
            if _is_stale(path, _NOTES_LAST_SECONDS if older_than is None else older_than):
                path.unlink()
    for path in [*(root / "code-v1").glob("*"), *(root / "served-v1").glob("*")]:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _NOTES_LAST_SECONDS:
                shutil.rmtree(path)
    for path in (root / "uses-v1").glob("*"):
        if path.name not in leased and not entry_path(path.name).exists():
            path.unlink(missing_ok=True)


def _remove_model_files(path: Path) -> None:
    """Of an entry that has lost its manifest. A harness's results stay."""
    with suppress(OSError), Staging(path) as staging, exclusive(staging):
        if not (path / MANIFEST).exists():
            for name in (file.name for file in path.iterdir()):
                if is_usual_model_file(name) or (name.startswith("model") and holds_weights(name)):
                    (path / name).unlink()
            path.rmdir()


def _is_stale(note: Path, age: float) -> bool:
    """A digest is kept for as long as its file is unchanged, since a large base takes minutes to hash."""
    stored = read_entry(note.parent.name, note.stem)
    if "path" not in stored:
        return time.time() - note.stat().st_mtime > age
    file = Path(stored["path"])
    return not file.exists() or file_version(file.stat()) != stored.get("version")


def reserve_room(staged: Path, size: int, shared: Mapping[str, int], progress: Progress) -> None:
    """Before writing `size` bytes into the staging folder `staged`. Merges that others are building count too."""
    if (limit := budget()) is None:
        return
    replace_file(staged / _RESERVATION, json_bytes({"size": size, "shared": shared}))
    reserved, held = size, dict(shared)
    for found in stagings_in(merges_folder()):
        with suppress(
            FileNotFoundError, PermissionError
        ):  # its builder has no budget, has finished, or is another user
            if found.path != staged and not found.dead:
                theirs = read_object(found.path / _RESERVATION)
                reserved, held = reserved + theirs["size"], held | theirs.get("shared", {})
    prune(limit - reserved, None, held)
    if (needed := reserved + _usage(list_entries(), held)) > limit:
        progress.on_warning(
            f"the cache goes over {BUDGET} ({format_size(limit)}) until the next merge: "
            f"what is in use or being built takes {format_size(needed)}"
        )
