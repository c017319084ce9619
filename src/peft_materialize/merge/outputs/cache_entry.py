"""An entry of the cache as a target: a folder that is named by its key, and leased while it is in use."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from msgspec.structs import replace

from peft_materialize.common.errors import os_errors
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.merge.cache.entries import (
    budget,
    entry_path,
    list_entries,
    merges_folder,
    older_manifests,
    stored_sizes,
)
from peft_materialize.merge.cache.leases import Lease
from peft_materialize.merge.cache.pruning import reserve_room
from peft_materialize.merge.identity import compare
from peft_materialize.merge.manifest import FileRecord, Manifest
from peft_materialize.merge.planning.operation import Operation

from .folder import Folder
from .head_start import HeadStart, head_start


class CacheEntry(Folder):
    """A folder of the cache."""

    kind = "cache"

    def make_room(self, folder: Path, size: int, present: Mapping[str, FileRecord], operation: Operation) -> None:
        reserve_room(folder.parent, size, stored_sizes(folder, present), operation.progress)
        super().make_room(folder, size, present, operation)

    def stamped(self, manifest: Manifest, operation: Operation) -> Manifest:
        """An entry's manifest has its folder's key, also where an older release's entry had to be built again."""
        return replace(manifest, key=self.path.name)


@contextmanager
def leased_entry(operation: Operation, loaded_next: bool = False) -> Iterator[CacheEntry]:
    """Open the entry for an operation. Nobody removes it until the block ends."""
    with ExitStack() as stack:
        with os_errors():
            started = stack.enter_context(_head_start(operation, loaded_next))
            operation.hash_inputs()
            key = entry_key(operation)
            lease = Lease(key)
        stack.callback(lease.release)
        entry = CacheEntry(entry_path(key), overwrite=True, loaded_next=loaded_next, started=started)
        try:
            yield entry
        finally:
            if entry.path.exists():
                lease.note_use()


def entry_key(operation: Operation) -> str:
    """Return the operation's key, or the other key under which an older release stored the same model."""
    key = operation.key
    if (entry_path(key) / MANIFEST).exists() or "how" in operation.contents:
        return key
    for manifest in older_manifests():
        if compare(manifest, operation).kind == "same":
            return manifest.key
    return key


def _head_start(operation: Operation, loaded_next: bool) -> AbstractContextManager[HeadStart | None]:
    """There is none under a budget, which makes room first, or in a shared cache that has this base's merges."""
    if budget() is not None or not operation.is_slow_to_hash():  # a mistyped budget is refused on a hit too
        return nullcontext()
    if any(entry.base == operation.labels[0] for entry in list_entries()):
        return nullcontext()
    with suppress(OSError):
        cache_folder(merges_folder().name)  # this makes the folder with its tag for backups
    return head_start(operation, merges_folder() / "first", loaded_next)
