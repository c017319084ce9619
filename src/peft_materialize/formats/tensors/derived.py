"""Sources that are computed from several others."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .dtypes import Shape
from .sources import Computed, Source

if TYPE_CHECKING:
    import torch


class Block(NamedTuple):
    """One block of an `Assembled` tensor: `values` times `factor`, from `row` and `column` of one of its matrices."""

    values: Source
    matrix: int
    row: int
    column: int
    factor: float = 1.0


class Assembled(Computed):
    """A tensor of shape `stack` that is zero outside some blocks, permuted by `order` and then viewed as `shape`."""

    def __init__(self, shape: Shape, stack: Shape, order: tuple[int, ...], blocks: list[Block]) -> None:
        super().__init__(shape, "F32")
        self._stack = stack
        self._order = order
        self._blocks = blocks

    def compute(self) -> torch.Tensor:
        import torch

        result = torch.zeros(self._stack, dtype=torch.float32, device="cpu")
        for values, matrix, row, column, factor in self._blocks:
            rows, columns = values.shape
            result[matrix, row : row + rows, column : column + columns] = values.load().float() * factor
        return result.permute(self._order)


class Product(Computed):
    """The matrix product of two tensors, each flattened after its first dimension, as for a LoRA on a convolution."""

    def __init__(self, shape: Shape, left: Source, right: Source) -> None:
        super().__init__(shape, "F32")
        self._left = left
        self._right = right

    def compute(self) -> torch.Tensor:
        return self._left.load().float().flatten(1) @ self._right.load().float().flatten(1)
