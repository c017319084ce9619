"""A file on the Hub or in a bucket, read by range, so that it takes no disk space."""

import bisect
import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence

from peft_materialize.common.files.digests import InputFile

_BLOCK = 1 << 23
_BLOCKS_A_THREAD = 3  # a thread reads the base, the adapter and perhaps a second stage, by turns


class _RecentBlocks(threading.local):
    """For all files together, which bounds the memory however many shards there are."""

    def __init__(self) -> None:
        self.blocks: OrderedDict[tuple[RangedFile, int], bytes] = OrderedDict()


_recent = _RecentBlocks()


class RangedFile(InputFile):
    _wanted: Sequence[range] | None = None

    @abstractmethod
    def fetch(self, offset: int, count: int) -> bytes:
        """One request, for exactly these bytes."""

    def want_only(self, stretches: Sequence[range]) -> None:
        """Keeps reading ahead from running into the rest, such as an optimizer's state. They are in order."""
        self._wanted = stretches

    def _block_at(self, offset: int) -> range | None:
        stretches = [range(self.size)] if self._wanted is None else self._wanted
        index = bisect.bisect_right(stretches, offset, key=lambda stretch: stretch.start) - 1
        if index < 0 or offset not in (stretch := stretches[index]):
            return None
        start = offset - (offset - stretch.start) % _BLOCK
        return range(start, min(start + _BLOCK, stretch.stop))

    def read(self, offset: int, count: int) -> bytes:
        """Headers are fetched exactly, as there is one in every shard."""
        if self._wanted is not None:
            return super().read(offset, count)
        return self.fetch(offset, count) if count else b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if (block := self._block_at(offset)) is None:
                buffer[:] = self.fetch(offset, len(buffer))
                return
            blocks, key = _recent.blocks, (self, block.start)
            blocks[key] = blocks.pop(key, b"") or self.fetch(block.start, len(block))
            part = memoryview(blocks[key])[offset - block.start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
            if len(blocks) > _BLOCKS_A_THREAD:
                blocks.popitem(last=False)
