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
    """The blocks that a thread fetched last, of all files together. That bounds the memory for any number of shards."""

    def __init__(self) -> None:
        self.blocks: OrderedDict[tuple[RangedFile, int], bytes] = OrderedDict()


_recent = _RecentBlocks()


class RangedFile(InputFile):
    """A file that is fetched in blocks of several megabytes, so that small reads do not each cost a request."""

    _wanted: Sequence[range] | None = None

    @abstractmethod
    def fetch(self, offset: int, count: int) -> bytes:
        """Make one request, for exactly these bytes."""

    def want_only(self, stretches: Sequence[range]) -> None:
        """Read ahead only inside these sorted ranges, and not into the rest, such as an optimizer's state."""
        self._wanted = stretches

    def _block_at(self, offset: int) -> range | None:
        """Return the block that holds this byte, or None if it lies outside the wanted ranges."""
        stretches = [range(self.size)] if self._wanted is None else self._wanted
        index = bisect.bisect_right(stretches, offset, key=lambda stretch: stretch.start) - 1
        if index < 0 or offset not in stretches[index]:
            return None
        stretch = stretches[index]
        start = offset - (offset - stretch.start) % _BLOCK
        return range(start, min(start + _BLOCK, stretch.stop))

    def read(self, offset: int, count: int) -> bytes:
        """Fetch just these bytes, without reading ahead. Headers are read this way, and every shard has one."""
        if self._wanted is not None:
            return super().read(offset, count)
        return self.fetch(offset, count) if count else b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            block = self._block_at(offset)
            if block is None:
                buffer[:] = self.fetch(offset, len(buffer))
                return
            blocks = _recent.blocks
            key = (self, block.start)
            blocks[key] = blocks.pop(key, b"") or self.fetch(block.start, len(block))
            part = memoryview(blocks[key])[offset - block.start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer = buffer[len(part) :]
            offset += len(part)
            if len(blocks) > _BLOCKS_A_THREAD:
                blocks.popitem(last=False)
