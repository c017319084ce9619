"""The stretches of a file that a merge reads, where the rest is an optimizer's state. Only they are hashed."""

import bisect
import itertools
from collections.abc import Iterable

from peft_materialize.common.files.cache_folder import recall, remember
from peft_materialize.common.files.digests import NOTES, InputFile, LocalFile, digest_of, file_version, is_settled
from peft_materialize.common.progress import Advance

from .bucket import BucketFile
from .ranged import RangedFile


def _joined(stretches: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for stretch in sorted(filter(None, stretches), key=lambda one: one.start):
        if joined and stretch.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, stretch.stop))
        else:
            joined.append(stretch)
    return joined


def _version_id(file: InputFile) -> object:
    """What stands for the file's present bytes. None if nothing does."""
    if isinstance(file, LocalFile):
        version = file_version(file.path.stat())
        return [file.label, version] if is_settled(version) else None
    return file.version_id if isinstance(file, BucketFile) else file.sha256


class Excerpt(InputFile):
    def __init__(self, file: InputFile, stretches: Iterable[range]) -> None:
        self.whole, self._stretches = file, _joined(stretches)
        self._starts = list(itertools.accumulate(map(len, self._stretches), initial=0))
        self.label, self.size = file.label, self._starts[-1]
        version = _version_id(file)
        self.version_id = digest_of([version, [(one.start, one.stop) for one in self._stretches]]) if version else None
        if isinstance(file, RangedFile):
            file.want_only(self._stretches)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            index = bisect.bisect_right(self._starts, offset) - 1
            rest = self._stretches[index][offset - self._starts[index] :][: len(buffer)]
            self.whole.read_into(rest.start, buffer[: len(rest)])
            buffer, offset = buffer[len(rest) :], offset + len(rest)

    def recall_digest(self) -> None:
        note = recall(NOTES, self.version_id) if self.version_id else None
        if note and isinstance(note.get("sha256"), str):
            self.sha256 = note["sha256"]

    def hash(self, advance: Advance = lambda count: None) -> str:
        digest = super().hash(advance)
        if self.version_id:
            remember(NOTES, self.version_id, {"sha256": digest, "path": self.label})
        return digest
