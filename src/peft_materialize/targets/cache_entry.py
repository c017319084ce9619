"""An entry of the cache: a folder that is named by its key, and leased while it is in use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..cache.entries import budget, entry_path, stored_sizes
from ..cache.leases import Lease
from ..cache.pruning import reserve_room
from ..errors import os_errors
from ..manifest import FileRecord
from ..operations.operation import Operation
from .folder import Folder


class CacheEntry(Folder):
    in_cache = True

    def make_room(self, folder: Path, size: int, present: Mapping[str, FileRecord], operation: Operation) -> None:
        reserve_room(folder.parent, size, stored_sizes(folder, present), operation.progress)
        super().make_room(folder, size, present, operation)


@contextmanager
def leased_entry(operation: Operation, loaded_next: bool = False) -> Iterator[CacheEntry]:
    """Nobody removes the entry until the block ends."""
    with os_errors():
        operation.hash_inputs()
        budget()  # a mistyped one is refused on a hit too
        lease = Lease(operation.key)
    entry = CacheEntry(entry_path(operation.key), overwrite=True, loaded_next=loaded_next)
    try:
        yield entry
    finally:
        if entry.path.exists():
            lease.note_use()
        lease.release()
