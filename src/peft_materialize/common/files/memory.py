"""The machine's memory: large buffers taken straight from the system, and the room that is left."""

import mmap
from contextlib import suppress

HUGE_PAGE = 1 << 21


def new_buffer(size: int) -> memoryview:
    """Page-aligned, as direct writes need. Unlike malloc's memory, it goes back to the system when it is dropped.

    Huge pages save page faults, and let the kernel hand the disk a few long requests.
    """
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    if size >= HUGE_PAGE:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def fits_in_page_cache(size: int) -> bool:
    """With as much again to spare, for the program that reads it."""
    import psutil

    return bool(2 * size <= psutil.virtual_memory().available)
