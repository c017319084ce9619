"""Keeps the cache within a size or an age, and cleans up after killed processes."""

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
    """Remove the entries older than `older_than` seconds, and the least recently used until `max_size` bytes are left.

    Returns the entries that were removed, and those that should have been but are in use. `held` has the sizes of
    the shards that unfinished merges share with entries, by `storage_of`. Removing an entry does not free those.
    """
    _settle_dead_processes()
    entries = list_entries()
    held = held or {}
    users = Counter(held.keys())  # how many entries and unfinished merges need each stored file
    for entry in entries:
        users.update(entry.stored.keys())
    total = _usage(entries, held)
    chosen = []
    for entry in entries:
        too_old = older_than is not None and time.time() - entry.last_use > older_than
        if too_old or (max_size is not None and total > max_size):
            chosen.append(entry)
            if not entry.in_use:
                users.subtract(entry.stored.keys())
            total -= sum(size for place, size in entry.stored.items() if not users[place])
    removed = remove_entries(entry.key for entry in chosen)
    removed |= {entry.key for entry in chosen if not entry.path.exists()}
    return [entry for entry in chosen if entry.key in removed], [entry for entry in chosen if entry.key not in removed]


def _usage(entries: list[Entry], held: Mapping[str, int]) -> int:
    places = {place for entry in entries for place in entry.stored}
    return disk_usage(entries) + sum(size for place, size in held.items() if place not in places)


def _settle_dead_processes() -> None:
    """Finish or undo the commits of dead processes, and delete their staging folders."""
    merges = merges_folder()
    dead_tags = {staging.tag for staging in stagings_in(merges) if staging.dead}
    if dead_tags:
        for path in entry_folders():
            if tag_of(path) in dead_tags:
                recover(path)
    # An entry that was moved aside, to be replaced or removed, is not listed. Its manifest gives its key.
    for staging in stagings_in(merges):
        if staging.dead and staging.committing:
            manifests = (read_manifest(staging.path / part) for part in ("old", "new"))
            for path in {entry_path(manifest.key) for manifest in manifests if manifest}:
                if tag_of(path) == staging.tag:
                    recover(path)
    with unlinking():
        for staging in stagings_in(merges):
            if staging.dead and not (staging.committing and (staging.path / "old").exists()):
                discard(staging)


def remove_leftovers(older_than: float | None) -> None:
    """Delete the files that belong to no entry, and the memos that are outdated or older than `older_than` seconds."""
    root = cache_root()
    leased = leased_keys()
    with unlinking():
        for path in entry_folders():
            if path.name not in leased and not path.is_symlink() and not (path / MANIFEST).exists():
                _remove_model_files(path)
        for staging in stagings_in(root / "uploads-v1"):
            if staging.dead:
                discard(staging)
    for name in _NOTES:
        _remove_stale_memos(root / name, _NOTES_LAST_SECONDS if older_than is None else older_than)
    for path in [*(root / "code-v1").glob("*"), *(root / "served-v1").glob("*")]:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _NOTES_LAST_SECONDS:
                shutil.rmtree(path)
    for path in (root / "uses-v1").glob("*"):
        if path.name not in leased and not entry_path(path.name).exists():
            path.unlink(missing_ok=True)


def _remove_model_files(path: Path) -> None:
    """Delete the model's files from an entry that has lost its manifest. Others, such as a harness's results, stay."""
    with suppress(OSError), Staging(path) as staging, exclusive(staging):
        if not (path / MANIFEST).exists():
            for name in (file.name for file in path.iterdir()):
                if is_usual_model_file(name) or (name.startswith("model") and holds_weights(name)):
                    (path / name).unlink()
            path.rmdir()


def _remove_stale_memos(folder: Path, age: float) -> None:
    for temporary in folder.glob(".*.tmp"):
        temporary.unlink(missing_ok=True)
    for path in folder.glob("[!.]*"):
        with suppress(OSError):
            if _is_stale(path, age):
                path.unlink()


def _is_stale(note: Path, age: float) -> bool:
    """Return whether a memo may go. A digest stays while its file is unchanged, since hashing can take minutes."""
    stored = read_entry(note.parent.name, note.stem)
    if "path" not in stored:
        return time.time() - note.stat().st_mtime > age
    file = Path(stored["path"])
    return not file.exists() or file_version(file.stat()) != stored.get("version")


def reserve_room(staged: Path, size: int, shared: Mapping[str, int], progress: Progress) -> None:
    """Prune the cache so that `size` more bytes fit its limit, before they are written into the staging folder.

    `shared` has the sizes of the shards that the new merge shares with entries. The merges that other processes are
    building count too, since each leaves its own reservation in its staging folder.
    """
    limit = budget()
    if limit is None:
        return
    replace_file(staged / _RESERVATION, json_bytes({"size": size, "shared": shared}))
    reserved = size
    held = dict(shared)
    for other in stagings_in(merges_folder()):
        # There is no reservation to read if its builder has no limit, has finished, or is another user.
        with suppress(FileNotFoundError, PermissionError):
            if other.path != staged and not other.dead:
                theirs = read_object(other.path / _RESERVATION)
                reserved += theirs["size"]
                held |= theirs.get("shared", {})
    prune(limit - reserved, None, held)
    needed = reserved + _usage(list_entries(), held)
    if needed > limit:
        progress.on_warning(
            f"the cache goes over {BUDGET} ({format_size(limit)}) until the next merge: "
            f"what is in use or being built takes {format_size(needed)}"
        )
