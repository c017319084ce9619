"""A weights file in the Hub's cache. It links to a blob that is named after its sha256, so it need not be hashed."""

import re
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.files.digests import LocalFile

_BLOB = re.compile(r"(?:\.\./)+blobs/(?P<sha256>[0-9a-f]{64})")
_LINKED_WITHIN_NS = 10**9


class _Blob(LocalFile):
    def recall_digest(self) -> None:
        """The client makes the link right after the blob. Any later write moves the blob's ctime past the link's time,
        even one that restores the mtime. A link that is much younger, as for a later revision, proves nothing.
        """
        super().recall_digest()
        with suppress(OSError):
            named = _BLOB.fullmatch(self.path.readlink().as_posix())
            if named and 0 <= self.path.lstat().st_mtime_ns - self.path.stat().st_ctime_ns < _LINKED_WITHIN_NS:
                self.sha256 = self.sha256 or named["sha256"]


def local_file(path: Path) -> LocalFile:
    """Weights are always in LFS. A small file's blob has the name of its git object."""
    return (_Blob if "snapshots" in path.parts and path.suffix in (".safetensors", ".bin") else LocalFile)(path)
