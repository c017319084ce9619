"""The digests of a published folder's large files, remembered for as long as each file stays untouched.

A file's version has its inode and ctime, so a copy, or an edit that keeps the mtime, is hashed again.
"""

from collections.abc import Mapping
from pathlib import Path

from .digests import NOTES, digest_of, file_version, host_of
from .memo import Memo
from .publish import MANIFEST

# Each answer maps a file's name to its version and its digest.
_FOLDERS = Memo(NOTES, "files", dict[str, tuple[list[int], str]])


def remember_digests(folder: Path, digests: Mapping[str, str], versions: Mapping[str, list[int]]) -> None:
    """Store the files' digests. `versions` are those from before the files were read, or after they were written."""
    files = {name: (versions[name], digest) for name, digest in digests.items()}
    manifest = folder / MANIFEST  # `cache prune` drops the entry once this file has changed
    _FOLDERS.remember(_memo_key(folder), files, file_version(manifest.stat()), str(manifest))


def recall_digests(folder: Path, versions: Mapping[str, list[int]]) -> dict[str, str]:
    """Return the stored digests of the files that still have the version that they were stored with."""
    stored = _FOLDERS.recall(_memo_key(folder)) or {}
    return {name: digest for name, (version, digest) in stored.items() if versions.get(name) == version}


def _memo_key(folder: Path) -> str:
    return digest_of([host_of(folder.stat()), str(folder)])
