"""What Linux says of the mounted file systems. Other systems list none."""

import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")
# On these, the server assigns each file's inode number and ctime, so every client sees the same ones.
# A FUSE mount, such as that of a bucket, makes them up on each client.
_SHARED_TYPES = {"nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "wekafs"}


@dataclass(frozen=True)
class Mount:
    """One line of the mount table."""

    device: int  # the `st_dev` of its files
    root: str  # the folder of the file system that is mounted, usually "/"
    mount_point: Path
    type: str  # such as "ext4", "nfs4" or "cgroup2"
    source: str  # such as "/dev/sda1" or "server:/export"
    options: list[str]


def read_mounts() -> list[Mount]:
    """Return the mounts that this process sees."""
    try:
        lines = os.fsdecode(MOUNT_TABLE.read_bytes()).splitlines()
    except OSError:
        return []
    return [_parse_mount(line) for line in lines]


def _parse_mount(line: str) -> Mount:
    """Parse a line such as `36 25 0:52 / /data rw shared:1 - nfs4 server:/export rw,vers=4.2`."""
    where, _, what = line.partition(" - ")
    _, _, numbers, root, mount_point, *_ = where.split(" ")
    file_system_type, source, options, *_ = what.split(" ")
    major, minor = numbers.split(":")
    device = os.makedev(int(major), int(minor))
    return Mount(device, root, Path(mount_point), file_system_type, source, options.split(","))


@functools.cache
def shared_device_id(device: int) -> int | None:
    """Return a number that names this `st_dev`'s file system on every node, or None if it is not a shared one.

    Each node gives a network mount a device number of its own, so that number cannot be compared between nodes.
    """
    for mount in read_mounts():
        if mount.device == device and mount.type in _SHARED_TYPES:
            digest = hashlib.sha256(os.fsencode(f"{mount.type} {mount.source}")).digest()
            return int.from_bytes(digest[:7])
    return None
