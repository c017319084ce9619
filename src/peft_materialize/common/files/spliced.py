"""A view of a large file with a few byte ranges replaced, such as a tokenizer.json with one setting changed."""

from collections.abc import Iterable
from typing import NamedTuple

from .digests import InputFile


class Splice(NamedTuple):
    """An edit that replaces the bytes from `start` up to `stop` with `new`."""

    start: int
    stop: int
    new: bytes


def spliced(original: InputFile | bytes, splices: Iterable[Splice]) -> InputFile | bytes:
    """Return the content with the splices applied. They must not overlap. A file is not read into memory."""
    if isinstance(original, InputFile):
        return SplicedFile(original, splices)
    for start, stop, new in sorted(splices, reverse=True):
        original = original[:start] + new + original[stop:]
    return original


class SplicedFile(InputFile):
    """A file that applies the splices to another file's bytes as they are read."""

    def __init__(self, original: InputFile, splices: Iterable[Splice]) -> None:
        self.label = original.label
        self._original = original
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
            buffer = buffer[len(wanted) :]
            offset = max(0, offset - len(piece))
