"""A large file with a few small edits, which is never held in memory."""

from collections.abc import Iterable
from typing import NamedTuple

from .digests import InputFile


class Splice(NamedTuple):
    """`new` takes the place of the bytes from `start` up to `stop`."""

    start: int
    stop: int
    new: bytes


def spliced(original: InputFile | bytes, splices: Iterable[Splice]) -> InputFile | bytes:
    """The splices must not overlap."""
    if isinstance(original, InputFile):
        return SplicedFile(original, splices)
    for start, stop, new in sorted(splices, reverse=True):
        original = original[:start] + new + original[stop:]
    return original


class SplicedFile(InputFile):
    def __init__(self, original: InputFile, splices: Iterable[Splice]) -> None:
        self.label, self._original = original.label, original
        self._pieces: list[bytes | range] = []  # new bytes, or positions in the original
        position = 0
        for start, stop, new in sorted(splices):
            self._pieces += [range(position, start), new]
            position = stop
        self._pieces.append(range(position, original.size))
        self.size = sum(map(len, self._pieces))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for piece in self._pieces:
            wanted = piece[offset : offset + len(buffer)]
            if isinstance(wanted, bytes):
                buffer[: len(wanted)] = wanted
            elif wanted:
                self._original.read_into(wanted.start, buffer[: len(wanted)])
            buffer, offset = buffer[len(wanted) :], max(0, offset - len(piece))
