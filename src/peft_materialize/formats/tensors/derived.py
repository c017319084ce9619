"""Tensors that are made of several others."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .dtypes import Shape
from .sources import Computed, Source

if TYPE_CHECKING:
    import torch


class Block(NamedTuple):
    """A matrix times `factor`, and where its first value lies in a stack."""

    values: Source
    matrix: int
    row: int
    column: int
    factor: float = 1.0


class Assembled(Computed):
    """A stack of matrices that is zero but for some blocks, with its dimensions then put in `order`."""

    def __init__(self, shape: Shape, stack: Shape, order: tuple[int, ...], blocks: list[Block]) -> None:
        super().__init__(shape, "F32")
        self._stack, self._order, self._blocks = stack, order, blocks

    def compute(self) -> torch.Tensor:
        import torch

        result = torch.zeros(self._stack, dtype=torch.float32, device="cpu")
        for values, matrix, row, column, factor in self._blocks:
            rows, columns = values.shape
            result[matrix, row : row + rows, column : column + columns] = values.load().float() * factor
        return result.permute(self._order)


class Product(Computed):
    """left · right, with each seen as a matrix of its first dimension and all the rest."""

    def __init__(self, shape: Shape, left: Source, right: Source) -> None:
        super().__init__(shape, "F32")
        self._left, self._right = left, right

    def compute(self) -> torch.Tensor:
        return self._left.load().float().flatten(1) @ self._right.load().float().flatten(1)
