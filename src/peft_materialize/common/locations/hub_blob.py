"""A weights file in the Hub's cache. It links to a blob that is often named after its sha256, and needs no hashing.

The cache's layout is `REPO/snapshots/COMMIT/NAME -> REPO/blobs/HASH`, with each commit's listing in `REPO/trees/`.
"""

import re
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.text import read_object

_BLOB_LINK = re.compile(r"(?:\.\./)+blobs/(?P<hash>[0-9a-f]{64})")
_LINKED_WITHIN_NS = 10**9


class _Blob(LocalFile):
    def recall_digest(self) -> None:
        """Take the digest from the blob's name, if the Hub listed that as a sha256 and the blob is as downloaded."""
        super().recall_digest()
        if self.sha256 is not None:
            return
        with suppress(OSError, MaterializeError):
            link = _BLOB_LINK.fullmatch(self.path.readlink().as_posix())
            if link and _is_as_downloaded(self.path) and link["hash"] == _listed_sha256(self.path):
                self.sha256 = link["hash"]


def _is_as_downloaded(link: Path) -> bool:
    """Return whether nothing has written to the blob since the client made the link, right after the download.

    Any later write moves the blob's ctime past the link's time, even one that restores the mtime. A link that is much
    younger than the blob, as for a later revision, proves nothing.
    """
    linked_after_ns = link.lstat().st_mtime_ns - link.stat().st_ctime_ns
    return 0 <= linked_after_ns < _LINKED_WITHIN_NS


def _listed_sha256(link: Path) -> object:
    """Return the sha256 that the commit's listing gives for this file, or None.

    A Xet V2 repo has none, and its blobs are named after another hash of the same length.
    """
    for snapshot in link.parents:
        if snapshot.parent.name == "snapshots":
            listing = read_object(snapshot.parent.parent / "trees" / f"{snapshot.name}.json")
            entry = listing.get("files", {}).get(link.relative_to(snapshot).as_posix(), {})
            return entry.get("lfs_sha256")
    return None


def local_file(path: Path) -> LocalFile:
    """Open a file on disk, which may lie in the Hub's cache."""
    if "snapshots" in path.parts and path.suffix in (".safetensors", ".bin"):
        return _Blob(path)
    return LocalFile(path)
