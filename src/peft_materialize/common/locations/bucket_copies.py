"""Local copies of a bucket's files, kept while one process reads them again and again, as a sweep does its base.

    <cache>/copies-v1/<owner>/<version id>

A copy is named after the very version of its object, and appears whole. Any process that shares the cache reads it in
place of the bucket, such as a server that the sweep has started. Those of a killed owner go when the next one starts.
"""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.files.cache_folder import cache_folder, cache_root
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.owners import OWNER, is_dead, new_owner, start_heartbeat
from peft_materialize.common.progress import Advance, Progress, in_parallel

_COPIES = "copies-v1"


def read_copy(version_id: str | None, offset: int, count: int) -> bytes | None:
    """Return these bytes of an object from a local copy, or None if there is none."""
    for path in (cache_root() / _COPIES).glob(f"*/{version_id}") if version_id else ():
        with suppress(OSError), path.open("rb") as file:  # its owner may be removing it
            file.seek(offset)
            data = file.read(count)
            if len(data) == count:
                return data
    return None


class Copies:
    """The copies that one process holds."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._stop_heartbeat: Callable[[], None] = lambda: None

    def _open(self) -> Path:
        if not self._folder:
            for other in cache_folder(_COPIES).iterdir():
                if re.fullmatch(OWNER, other.name) and is_dead(other.name, other):
                    shutil.rmtree(other, ignore_errors=True)
            folder = self._folder = cache_folder(_COPIES) / new_owner()
            folder.mkdir()
            self._stop_heartbeat = start_heartbeat(lambda: folder)
        return self._folder

    def add(self, files: Mapping[str, InputFile], spare_bytes: int, progress: Progress) -> bool:
        """Download these files, given by version id, unless that would leave less than `spare_bytes` free."""

        def download(version_id: str, advance: Advance) -> None:
            draft = folder / f".{version_id}"
            with draft.open("wb") as copy:
                for chunk in files[version_id].chunks():
                    copy.write(chunk)
                    advance(len(chunk))
                copy.flush()
                os.fsync(copy.fileno())
            draft.rename(folder / version_id)

        size = sum(file.size for file in files.values())
        try:
            folder = self._open()
            if shutil.disk_usage(folder).free < size + spare_bytes:
                return False
            progress.on_stage("downloading the base", size)
            in_parallel(download, list(files), None, progress)
        except OSError:  # the bucket is read as before
            self.close()
            return False
        return True

    def close(self) -> None:
        self._stop_heartbeat()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None
