"""Joins the blocks that several ranks saved into one tensor."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import Shape, byte_view, empty_tensor, torch_dtype
from peft_materialize.formats.tensors.sources import Computed, Source

if TYPE_CHECKING:
    import torch

# The blocks of one tensor. Each key is a block's corner: the index of its first value in the whole tensor.
Blocks = Mapping[Shape, Source]


class Chained(Source):
    """The concatenation of several flattened tensors, as FSDP and ZeRO cut them. Padding at the end is ignored.

    Any range can be read without reading the rest.
    """

    def __init__(self, shape: Shape, parts: Sequence[Source]) -> None:
        super().__init__(shape, parts[0].dtype)
        self._parts = [part for part in parts if part.numel]
        self._starts = list(itertools.accumulate((part.numel for part in self._parts), initial=0))
        if self._starts[-1] < self.numel or any(part.dtype != self.dtype for part in self._parts):
            raise ValueError(f"the shards do not make up a tensor of shape {list(shape)}")

    def read_into(self, start: int, buffer: memoryview) -> None:
        while buffer:
            index = bisect.bisect_right(self._starts, start) - 1
            size = min(len(buffer), (self._starts[index + 1] - start) * self.itemsize)
            self._parts[index].read_into(start - self._starts[index], buffer[:size])
            start += size // self.itemsize
            buffer = buffer[size:]

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = empty_tensor((stop - start,), torch_dtype(self.dtype))
        self.read_into(start, byte_view(values))
        return values


class _Grid(Computed):
    """A tensor that was also cut along other axes than the first, and so must be assembled whole."""

    def __init__(self, shape: Shape, dtype: str, blocks: Blocks) -> None:
        super().__init__(shape, dtype)
        self._blocks = blocks

    def compute(self) -> torch.Tensor:
        values = empty_tensor(self.shape, torch_dtype(self.dtype))
        for corner, block in self._blocks.items():
            region = tuple(slice(start, start + size) for start, size in zip(corner, block.shape, strict=True))
            values[region] = block.load()
        return values


def _covers(shape: Shape, blocks: Blocks) -> bool:
    """Return whether the blocks form a grid in which each value of the tensor lies in exactly one block."""
    cells = 1
    for axis, size in enumerate(shape):
        cuts = sorted({(corner[axis], corner[axis] + block.shape[axis]) for corner, block in blocks.items()})
        starts = [start for start, _ in cuts]
        stops = [stop for _, stop in cuts]
        if [*starts, size] != [0, *stops]:
            return False
        cells *= len(cuts)
    return cells == len(blocks)


def join_blocks(name: str, shape: Shape, blocks: Blocks) -> Source:
    """Return the whole tensor that the blocks make up. Raises ValueError if they leave gaps or overlap."""
    first = next(iter(blocks.values()))
    if first.shape == shape:
        return first
    filled = {corner: block for corner, block in blocks.items() if block.numel}
    if not _covers(shape, filled) or any(block.dtype != first.dtype for block in filled.values()):
        raise ValueError(f"the shards of {name} do not make up its shape {list(shape)}")
    if all(block.shape[1:] == shape[1:] for block in filled.values()):
        return Chained(shape, [filled[corner] for corner in sorted(filled)])
    return _Grid(shape, first.dtype, filled)
