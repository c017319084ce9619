"""The byte ranges of a file that a merge reads, where the rest is an optimizer's state. Only they are hashed."""

import bisect
import itertools
from collections.abc import Iterable

from peft_materialize.common.files.digests import DIGESTS, InputFile, LocalFile, digest_of, file_version, is_settled
from peft_materialize.common.progress import Advance

from .bucket import BucketFile
from .ranged import RangedFile


class Excerpt(InputFile):
    """Some byte ranges of the file `whole`, read as if they were one file."""

    def __init__(self, file: InputFile, stretches: Iterable[range]) -> None:
        self.whole = file
        self.label = file.label
        self._ranges = _join_ranges(stretches)
        self._starts = list(itertools.accumulate(map(len, self._ranges), initial=0))  # of each range, in the excerpt
        self.size = self._starts[-1]
        self.version_id: str | None = None  # stands for these very bytes
        version = _version_of(file)
        if version:
            bounds = [(byte_range.start, byte_range.stop) for byte_range in self._ranges]
            self.version_id = digest_of([version, bounds])
        if isinstance(file, RangedFile):
            file.want_only(self._ranges)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            index = bisect.bisect_right(self._starts, offset) - 1
            rest_of_range = self._ranges[index][offset - self._starts[index] :]
            count = min(len(rest_of_range), len(buffer))
            self.whole.read_into(rest_of_range.start, buffer[:count])
            buffer = buffer[count:]
            offset += count

    def check_unchanged(self) -> None:
        self.whole.check_unchanged()

    def recall_digest(self) -> None:
        if self.version_id:
            self.sha256 = DIGESTS.recall(self.version_id) or self.sha256

    def hash(self, advance: Advance = lambda count: None) -> str:
        digest = super().hash(advance)
        if self.version_id:
            DIGESTS.remember(self.version_id, digest, path=self.label)
        return digest


def _join_ranges(ranges: Iterable[range]) -> list[range]:
    """Sort the ranges, drop the empty ones, and join those that touch or overlap."""
    joined: list[range] = []
    for current in sorted(filter(None, ranges), key=lambda byte_range: byte_range.start):
        if joined and current.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, current.stop))
        else:
            joined.append(current)
    return joined


def _version_of(file: InputFile) -> object:
    """Return a value that stands for the file's present bytes, or None if nothing does."""
    if isinstance(file, LocalFile):
        version = file_version(file.path.stat())
        return [file.label, version] if is_settled(version) else None
    if isinstance(file, BucketFile):
        return file.version_id
    return file.sha256
