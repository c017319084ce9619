"""A tensor that is stored as a grid of blocks."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..dtypes import Shape, scratch, torch_dtype
from ..sources import Computed, Source

if TYPE_CHECKING:
    import torch

Blocks = Mapping[Shape, Source]  # by the index of their first value


class _Rows(Source):
    """Cut along its first dimension, as FSDP does. Any range can be read without the rest."""

    def __init__(self, shape: Shape, dtype: str, blocks: Blocks) -> None:
        super().__init__(shape, dtype)
        self._blocks = [blocks[corner] for corner in sorted(blocks)]
        self._starts = [corner[0] * math.prod(shape[1:]) for corner in sorted(blocks)]

    def read(self, start: int, stop: int) -> torch.Tensor:
        values, at = scratch((stop - start,), torch_dtype(self.dtype)), start
        while at < stop:
            index = bisect.bisect_right(self._starts, at) - 1
            block, first = self._blocks[index], self._starts[index]
            end = min(stop, first + block.numel)
            values[at - start : end - start] = block.read(at - first, end - first)
            at = end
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
    by_rows = all(block.shape[1:] == shape[1:] for block in filled.values())
    return (_Rows if by_rows else _Grid)(shape, first.dtype, filled)
