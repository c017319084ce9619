"""Sources that are computed from several others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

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

        return torch.from_numpy(self._compute_floats())

    def floats(self, start: int, stop: int) -> Any:
        return self._kept("numpy", self._compute_floats)[start:stop]

    def _compute_floats(self) -> Any:
        """Assemble the flattened tensor in numpy. There may be a block for each expert, and torch is slower on each."""
        import numpy

        result = numpy.zeros(self._stack, numpy.float32)
        for values, matrix, row, column, factor in self._blocks:
            rows, columns = values.shape
            block = values.floats(0, values.numel).reshape(rows, columns)
            result[matrix, row : row + rows, column : column + columns] = block if factor == 1 else block * factor
        return result.transpose(self._order).ravel()


class Product(Computed):
    """The matrix product of two tensors, each flattened after its first dimension, as for a LoRA on a convolution."""

    def __init__(self, shape: Shape, left: Source, right: Source) -> None:
        super().__init__(shape, "F32")
        self._left = left
        self._right = right

    def compute(self) -> torch.Tensor:
        return self._left.load().float().flatten(1) @ self._right.load().float().flatten(1)
