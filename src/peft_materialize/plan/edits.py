"""The arithmetic. An edit changes a tile, which is some whole rows of one matrix, in place and in fp32."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..tensors.sources import Source, scratch

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """The matrix that an edit is about to see."""

    index: int
    rows: int
    columns: int
    tile_rows: int
    place: Callable[[Tensor], Tensor]  # onto the tiles' device and dtype
    scan: Callable[[], Iterator[tuple[Tensor, int]]]  # a pass over its tiles, as they are before this edit

    def rows_of(self, source: Source, row: int, tile: Tensor) -> Tensor:
        start = (self.index * self.rows + row) * self.columns
        return self.place(source.read(start, start + tile.numel())).view(tile.shape)


@dataclass(frozen=True)
class Step:
    apply: Callable[[Tensor, int], object]  # takes a tile and its first row
    spread: bool = False  # over the whole matrix, so that a sample of tiles can measure it
    energy: Tensor | None = None  # roughly its share in each row, if that is known to be uneven
    bounded: bool = False  # too small to overflow bf16 or fp32


class Edit(ABC):
    @abstractmethod
    def start(self, matrix: Matrix) -> Step: ...


@dataclass(frozen=True)
class LowRank(Edit):
    """W += scale · left·right, with left (rows, r) and right (r, columns)."""

    factors: Callable[[int], tuple[Tensor, Tensor]]
    scale: float
    rank: int
    experts: int = 1

    def start(self, matrix: Matrix) -> Step:
        left, right = (matrix.place(factor).contiguous() for factor in self.factors(matrix.index))
        energy = left.norm(dim=1).square_()
        bounded = float(energy.max().sqrt() * right.norm()) * abs(self.scale) < 1e30
        # PEFT rounds the product, scales it and adds it. One fused call gives the same bits if scaling is exact
        # and the sum over r is not split into blocks.
        if abs(math.frexp(self.scale)[0]) == 0.5 and len(right) <= 64:
            scaled = left * self.scale
            return Step(lambda tile, row: tile.addmm_(scaled[row : row + len(tile)], right), True, energy, bounded)
        product = scratch((matrix.tile_rows, matrix.columns), left.dtype, left.device)

        def apply(tile: Tensor, row: int) -> None:
            tile.add_(product[: len(tile)].addmm_(left[row : row + len(tile)], right, beta=0).mul_(self.scale))

        return Step(apply, True, energy, bounded)


@dataclass(frozen=True)
class Renormalize(Edit):
    """DoRA: W *= magnitude / ‖W‖, for each row or for each column."""

    magnitude: Source
    by_column: bool

    def start(self, matrix: Matrix) -> Step:
        magnitude = matrix.place(self.magnitude.load()).view(-1)
        if not self.by_column:
            return Step(
                lambda tile, row: tile.mul_((magnitude[row : row + len(tile)] / tile.norm(dim=1))[:, None]), True
            )
        squares = magnitude.cpu().double().zero_()
        for tile, _ in matrix.scan():
            squares += tile.square().sum(0).cpu()
        factor = magnitude / matrix.place(squares.sqrt())
        return Step(lambda tile, row: tile.mul_(factor), True)


@dataclass(frozen=True)
class Replace(Edit):
    values: Source

    def start(self, matrix: Matrix) -> Step:
        return Step(lambda tile, row: tile.copy_(matrix.rows_of(self.values, row, tile)))


@dataclass(frozen=True)
class Add(Edit):
    values: Source
    scale: float

    def start(self, matrix: Matrix) -> Step:
        return Step(lambda tile, row: tile.add_(matrix.rows_of(self.values, row, tile) * self.scale))


@dataclass(frozen=True)
class ReplaceRows(Edit):
    indices: list[int]
    values: Source

    def start(self, matrix: Matrix) -> Step:
        import torch

        values = matrix.place(self.values.load())
        indices = torch.tensor(self.indices, device=values.device)

        def apply(tile: Tensor, row: int) -> None:
            inside = (indices >= row) & (indices < row + len(tile))
            tile[indices[inside] - row] = values[inside]

        return Step(apply)
