"""The arithmetic that most formats share: codes, with a scale and perhaps a zero point for each block of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.tensors.dtypes import FLOATS, Shape, ceil_div, torch_dtype
from peft_materialize.formats.tensors.sources import Source

from .codes import e4m3_values
from .dequantized import Dequantized, expect

if TYPE_CHECKING:
    import torch

Block = tuple[int, int]  # the rows and columns of the codes that share one scale


@dataclass(eq=False)
class Scaled(Dequantized):
    """A matrix, or a stack of them: value = (code − zero) · scale + bias. Blocks at the edges may be smaller."""

    codes: Dequantized
    scales: Source  # floats, or U8 for the exponent of a power of two
    block: Block
    zeros: Source | None = None
    biases: Source | None = None
    column_blocks: Source | None = None  # g_idx: the block of each column, if they are not in order
    # NVFP4 has one more scale for the whole tensor. ModelOpt multiplies by it, and compressed-tensors divides.
    global_multiplier: Source | None = None
    global_divisor: Source | None = None
    # The dtype in which the format's own library decodes. Those are the weights that an adapter was trained against.
    rounded_to: str = "F32"

    def __post_init__(self) -> None:
        super().__init__(self.codes.shape, self.codes.shape[-1], self.rounded_to)
        count = block_count(self.shape, self.block)
        expected_sizes = [
            (self.scales, count),
            (self.zeros, count),
            (self.biases, count),
            (self.column_blocks, self.shape[-1]),
            (self.global_multiplier, 1),
            (self.global_divisor, 1),
        ]
        expect(all(part.numel == size for part, size in expected_sizes if part), "wrong sizes")
        expect(self.scales.dtype in (*FLOATS, "U8", "F8_E4M3", "F8_E8M0"), f"scales of type {self.scales.dtype}")

    def unrounded(self) -> Scaled:
        """Return the same tensor without the final rounding. These are the values that a quantized kernel uses."""
        return dataclasses.replace(self, rounded_to="F32")

    def decode(self, first: int, last: int) -> torch.Tensor:
        values = self.codes.decode(first, last).view(last - first, -1)
        block_of_column = self._block_of_each_column()
        if block_of_column is None:  # the blocks are regular, so broadcasting can apply their scales
            values = values.view(len(values), -1, min(self.block[1], self.shape[-1]))

        def for_columns(by_block: torch.Tensor) -> torch.Tensor:
            if block_of_column is None:
                return by_block[..., None]
            return by_block.index_select(1, block_of_column)

        if self.zeros:
            values.sub_(for_columns(self.for_rows(self.zeros, first, last)))
        values.mul_(for_columns(self.scales_of_rows(first, last)))
        rounded = values.to(torch_dtype(self.dtype))
        if self.biases:
            rounded.add_(for_columns(self.for_rows(self.biases, first, last)).to(rounded))
        return rounded

    def scales_of_rows(self, first: int, last: int) -> torch.Tensor:
        """Return the complete fp32 scales of some rows, in the shape (rows, blocks in a row)."""
        scales = self.for_rows(self.scales, first, last)
        if self.scales.dtype == "U8":
            scales = (scales - 127).exp2()
        if self.global_multiplier:
            scales = scales * self.global_multiplier.read(0, 1).float()
        if self.global_divisor:
            scales = scales / self.global_divisor.read(0, 1).float()
        return scales

    def for_rows(self, by_block: Source, first: int, last: int) -> torch.Tensor:
        """Return the stored scales, zero points or biases of some rows in fp32, as (rows, blocks in a row)."""
        import torch

        rows, width = self.shape[-2:]
        block_rows, block_columns = self.block
        blocks_in_row = ceil_div(width, block_columns)

        def read_block_rows(start: int, stop: int) -> torch.Tensor:
            stored = by_block.read(start * blocks_in_row, stop * blocks_in_row).view(-1, blocks_in_row)
            return e4m3_values(stored) if by_block.dtype == "F8_E4M3" else stored.float()

        if block_rows == 1:
            return read_block_rows(first, last)
        # Rows are counted through the whole stack, and each of its matrices starts a new row of blocks.
        row = torch.arange(first, last, device="cpu")
        block_row = row // rows * ceil_div(rows, block_rows) + row % rows // block_rows
        first_block_row = int(block_row[0])
        return read_block_rows(first_block_row, int(block_row[-1]) + 1)[block_row - first_block_row]

    def _block_of_each_column(self) -> torch.Tensor | None:
        """Return the index of each column's block, or None if the blocks are of equal width and in order."""
        import torch

        width = self.shape[-1]
        block_columns = self.block[1]
        is_even = width % block_columns == 0 or block_columns >= width
        if self.column_blocks is None and is_even:
            return None
        in_order = torch.arange(width, device="cpu") // block_columns
        given = self.column_blocks.load().long() if self.column_blocks else in_order
        if given.equal(in_order) or (given == -1).all():  # compressed-tensors saves an unused order as -1
            return None if is_even else in_order
        if given.min() < 0 or given.max() > in_order[-1]:
            raise MaterializeError(
                f"{self.stored_as[0]} has a g_idx that names groups which it lacks", "download the base again"
            )
        return given


def block_count(shape: Shape, block: Block) -> int:
    """Return the number of blocks, and so of scales, in a tensor of this shape."""
    *stack, rows, width = shape
    expect(min(block) > 0, f"blocks of {block}")
    return math.prod(stack) * ceil_div(rows, block[0]) * ceil_div(width, block[1])


def find_block(shape: Shape, scales: Source, declared: Iterable[Block]) -> Block:
    """Return the block size that fits the scales: one that the config declares, the whole matrix, or a row."""
    rows, width = shape[-2:]
    fitting = [block for block in (*declared, (rows, width), (1, width)) if block_count(shape, block) == scales.numel]
    expect(bool(fitting), "wrong sizes")
    # A grid of blocks can have as many scales as the matrix has rows, so their shape decides.
    for block in fitting:
        if scales.shape[-2:] == (ceil_div(rows, block[0]), ceil_div(width, block[1])):
            return block
    return fitting[0]
