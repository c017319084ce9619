"""The digests of a published folder's large files, remembered for as long as each file stays untouched.

A file's version has its inode and ctime, so a copy, or an edit that keeps the mtime, is hashed again.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from .cache_folder import recall, remember
from .digests import NOTES, digest_of, file_version
from .publish import MANIFEST


def _note_name(folder: Path) -> str:
    return digest_of([os.uname().nodename, str(folder)])


def remember_digests(folder: Path, digests: Mapping[str, str], versions: Mapping[str, list[int]]) -> None:
    """`versions` are the files' from before they were read or after they were written."""
    files = {name: [versions[name], digest] for name, digest in digests.items()}
    manifest = folder / MANIFEST  # `cache prune` drops the note once this has changed
    remember(
        NOTES, _note_name(folder), {"path": str(manifest), "version": file_version(manifest.stat()), "files": files}
    )


def recall_digests(folder: Path, versions: Mapping[str, list[int]]) -> dict[str, str]:
    noted = (recall(NOTES, _note_name(folder)) or {}).get("files", {})
    return {name: digest for name, (version, digest) in noted.items() if versions.get(name) == version}
