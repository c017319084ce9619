"""The arithmetic that most formats share: codes, with a scale and perhaps a zero point for each block of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.tensors.dtypes import FLOATS, Shape, torch_dtype
from peft_materialize.formats.tensors.sources import Source

from .codes import e4m3_values
from .dequantized import Dequantized, expect

if TYPE_CHECKING:
    import torch

Block = tuple[int, int]  # rows and columns


@dataclass(eq=False)
class Scaled(Dequantized):
    """value = (code − zero) · scale + bias, for each matrix of a stack. Blocks at the edges may be smaller."""

    codes: Dequantized
    scales: Source  # floats, or U8 for an exponent alone
    block: Block
    zeros: Source | None = None
    biases: Source | None = None
    column_blocks: Source | None = None  # the block of each column, where they are not in order
    # One more scale, of the whole tensor.
    times: Source | None = None
    over: Source | None = None
    # The dtype in which the format's own library decodes. Those are the weights that an adapter was trained against.
    rounded_to: str = "F32"

    def __post_init__(self) -> None:
        super().__init__(self.codes.shape, self.codes.shape[-1], self.rounded_to)
        count = block_count(self.shape, self.block)
        sizes = [(self.scales, count), (self.zeros, count), (self.biases, count), (self.times, 1), (self.over, 1)]
        sizes.append((self.column_blocks, self.shape[-1]))
        expect(all(part.numel == size for part, size in sizes if part), "wrong sizes")
        expect(self.scales.dtype in (*FLOATS, "U8", "F8_E4M3", "F8_E8M0"), f"scales of type {self.scales.dtype}")

    def unrounded(self) -> Scaled:
        """The values that a quantized kernel computes with."""
        return dataclasses.replace(self, rounded_to="F32")

    def decode(self, first: int, last: int) -> torch.Tensor:
        values = self.codes.decode(first, last).view(last - first, -1)
        width, wide = self.shape[-1], self.block[1]
        columns = self._column_blocks()
        # Each block's number is broadcast over its columns, or else repeated for them.
        blocks = values if columns is not None else values.view(len(values), -1, min(wide, width))

        def spread(numbers: torch.Tensor) -> torch.Tensor:
            return numbers[..., None] if columns is None else numbers.index_select(1, columns)

        if self.zeros:
            blocks.sub_(spread(self.for_rows(self.zeros, first, last)))
        blocks.mul_(spread(self.scales_of_rows(first, last)))
        rounded = blocks.to(torch_dtype(self.dtype))
        return rounded.add_(spread(self.for_rows(self.biases, first, last)).to(rounded)) if self.biases else rounded

    def scales_of_rows(self, first: int, last: int) -> torch.Tensor:
        """(rows, blocks across)"""
        scales = self.for_rows(self.scales, first, last)
        if self.scales.dtype == "U8":
            scales = (scales - 127).exp2()
        if self.times:
            scales = scales * self.times.read(0, 1).float()
        return scales / self.over.read(0, 1).float() if self.over else scales

    def for_rows(self, by_block: Source, first: int, last: int) -> torch.Tensor:
        """The scales, zero points or biases, in fp32, as (rows, blocks across)."""
        import torch

        (rows, width), (tall, wide) = self.shape[-2:], self.block
        across, index = -(-width // wide), None
        if tall > 1:
            row = torch.arange(first, last, device="cpu")
            index = row // rows * -(-rows // tall) + row % rows // tall
            first, last = int(index[0]), int(index[-1]) + 1
        stored = by_block.read(first * across, last * across).view(-1, across)
        numbers = e4m3_values(stored) if by_block.dtype == "F8_E4M3" else stored.float()
        return numbers if index is None else numbers[index - first]

    def _column_blocks(self) -> torch.Tensor | None:
        """None if the blocks of a row are equal and in order."""
        import torch

        width, wide = self.shape[-1], self.block[1]
        is_even = width % wide == 0 or wide >= width
        if self.column_blocks is None and is_even:
            return None
        in_order = torch.arange(width, device="cpu") // wide
        given = self.column_blocks.load().long() if self.column_blocks else in_order
        if given.equal(in_order) or (given == -1).all():  # compressed-tensors saves an unused order as -1
            return None if is_even else in_order
        if given.min() < 0 or given.max() > in_order[-1]:
            raise MaterializeError(
                f"{self.stored_as[0]} has a g_idx that names groups which it lacks", "download the base again"
            )
        return given


def block_count(shape: Shape, block: Block) -> int:
    *stack, rows, width = shape
    expect(min(block) > 0, f"blocks of {block}")
    return math.prod(stack) * -(-rows // block[0]) * -(-width // block[1])


def find_block(shape: Shape, scales: Source, declared: Iterable[Block]) -> Block:
    """The one of the config's blocks that these scales fit. A scale for each row, or for all, needs no declaring."""
    rows, width = shape[-2:]
    fitting = [block for block in (*declared, (rows, width), (1, width)) if block_count(shape, block) == scales.numel]
    expect(bool(fitting), "wrong sizes")
    # A grid of blocks can have as many scales as the matrix has rows, so their shape decides.
    exact = (block for block in fitting if scales.shape[-2:] == (-(-rows // block[0]), -(-width // block[1])))
    return next(exact, fitting[0])
