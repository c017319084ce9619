"""The memory that this process may use, and large buffers that are taken straight from the system."""

import mmap
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .mounts import read_mounts

HUGE_PAGE = 1 << 21
OWN_CGROUPS = Path("/proc/self/cgroup")


class _CgroupFormat(NamedTuple):
    """The names under which one version of cgroups reports memory."""

    limit_file: str
    usage_file: str
    page_cache_fields: tuple[str, ...]  # in memory.stat. The kernel frees that memory before it kills a process


_CGROUP_V1 = _CgroupFormat(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupFormat("memory.max", "memory.current", ("active_file", "inactive_file"))


class _Limit(NamedTuple):
    total: int
    available: int


def total_memory() -> int:
    """Return the machine's memory in bytes, or the limit of this process's Slurm job or container if that is less."""
    return min(limit.total for limit in _limits())


def available_memory() -> int:
    """Return how many more bytes this process can take, before the machine or its cgroup runs out."""
    return min(limit.available for limit in _limits())


def fits_in_page_cache(size: int) -> bool:
    """Return whether a file of this size fits in memory twice: in the page cache, and in the program that loads it."""
    return 2 * size <= available_memory()


def new_buffer(size: int) -> memoryview:
    """Return a page-aligned buffer, as direct writes need. Unlike malloc's, its memory is returned when it is dropped.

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


def _limits() -> list[_Limit]:
    """Return the machine's memory, and the limit of each cgroup that holds this process."""
    import psutil

    machine = psutil.virtual_memory()
    limits = [_Limit(machine.total, machine.available)]
    for folder, cgroup_format in _memory_cgroups():
        with suppress(OSError, ValueError):  # a cgroup with no limit has no such file, or says "max"
            limits.append(_read_limit(folder, cgroup_format))
    return limits


def _read_limit(folder: Path, cgroup_format: _CgroupFormat) -> _Limit:
    total = int((folder / cgroup_format.limit_file).read_text())
    used = int((folder / cgroup_format.usage_file).read_text())
    with suppress(FileNotFoundError):  # sandboxes such as gVisor have no statistics
        for line in (folder / "memory.stat").read_text().splitlines():
            field, value = line.split()
            if field in cgroup_format.page_cache_fields:
                used -= int(value)
    return _Limit(total, max(0, total - used))


def _memory_cgroups() -> list[tuple[Path, _CgroupFormat]]:
    """Return the folders of this process's cgroups and of their ancestors. Slurm limits the job, above its steps."""
    own_paths = _own_cgroup_paths()
    found = []
    for mount in read_mounts():
        if mount.type == "cgroup2":
            own_path = own_paths.get("")
            cgroup_format = _CGROUP_V2
        elif mount.type == "cgroup" and "memory" in mount.options:
            own_path = own_paths.get("memory")
            cgroup_format = _CGROUP_V1
        else:
            continue
        if own_path is None or not own_path.is_relative_to(mount.root):
            continue
        relative = own_path.relative_to(mount.root)
        for level in (relative, *relative.parents):
            found.append((mount.mount_point / level, cgroup_format))
    return found


def _own_cgroup_paths() -> dict[str, PurePosixPath]:
    """Return this process's cgroup for each controller. Version 2 has a single one, under the name ""."""
    paths = {}
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in controllers.split(","):
                paths[controller] = PurePosixPath(path)
    return paths
