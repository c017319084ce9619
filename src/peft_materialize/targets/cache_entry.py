"""An entry of the cache: a folder that is named by its key, and leased while it is in use."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..cache.entries import budget, entry_path, reserve_room
from ..cache.leases import Lease
from ..errors import os_errors
from ..operations.operation import Operation
from ..storage.staging import Staging
from .folder import Folder


class CacheEntry(Folder):
    in_cache = True

    def make_room(self, staging: Staging, operation: Operation) -> None:
        reserve_room(staging.path, operation.plan.size, operation.progress)
        super().make_room(staging, operation)


@contextmanager
def leased_entry(operation: Operation) -> Iterator[CacheEntry]:
    """Nobody removes the entry until the block ends."""
    with os_errors():
        operation.hash_inputs()
        budget()  # a mistyped one is refused on a hit too
        lease = Lease(operation.key)
    entry = CacheEntry(entry_path(operation.key), overwrite=True)
    try:
        yield entry
    finally:
        if entry.path.exists():
            lease.note_use()
        lease.release()
