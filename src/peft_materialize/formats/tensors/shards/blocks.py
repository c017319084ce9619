"""A tensor that is stored as a grid of blocks."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import Shape, byte_view, scratch, torch_dtype
from peft_materialize.formats.tensors.sources import Computed, Source

if TYPE_CHECKING:
    import torch

Blocks = Mapping[Shape, Source]  # by the index of their first value


class Chained(Source):
    """Other tensors' values, one after another, as FSDP and ZeRO cut them. Any range can be read without the rest."""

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
            start, buffer = start + size // self.itemsize, buffer[size:]

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = scratch((stop - start,), torch_dtype(self.dtype))
        self.read_into(start, byte_view(values))
        return values


class _Grid(Computed):
    def __init__(self, shape: Shape, dtype: str, blocks: Blocks) -> None:
        super().__init__(shape, dtype)
        self._blocks = blocks

    def compute(self) -> torch.Tensor:
        values = scratch(self.shape, torch_dtype(self.dtype))
        for corner, block in self._blocks.items():
            values[tuple(slice(at, at + size) for at, size in zip(corner, block.shape, strict=True))] = block.load()
        return values


def _covers(shape: Shape, blocks: Blocks) -> bool:
    """Whether each value lies in exactly one block."""
    cells = 1
    for axis, size in enumerate(shape):
        cuts = sorted({(corner[axis], corner[axis] + block.shape[axis]) for corner, block in blocks.items()})
        if [start for start, _ in cuts] + [size] != [0] + [stop for _, stop in cuts]:
            return False
        cells *= len(cuts)
    return cells == len(blocks)


def joined(name: str, shape: Shape, blocks: Blocks) -> Source:
    first = next(iter(blocks.values()))
    if first.shape == shape:
        return first
    filled = {corner: block for corner, block in blocks.items() if block.numel}
    if not _covers(shape, filled) or any(block.dtype != first.dtype for block in filled.values()):
        raise ValueError(f"the shards of {name} do not make up its shape {list(shape)}")
    if all(block.shape[1:] == shape[1:] for block in filled.values()):
        return Chained(shape, [filled[corner] for corner in sorted(filled)])
    return _Grid(shape, first.dtype, filled)
