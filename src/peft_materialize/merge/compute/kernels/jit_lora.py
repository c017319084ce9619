"""Machine code for `W += scale · left @ right` in one pass. `plain_lora.py` drives it.

Each weight is one chain of fused multiply-adds in fp32, in the order of the rank, so its bits do not depend on the
CPU's vector width.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .jit import FLOAT, HALF, INDEX, POINTER, FunctionBuilder


class Variant(NamedTuple):
    """The choices that are compiled into one version of the function."""

    dtype: str  # BF16 or F16, or F32 to leave the result unrounded and unmeasured
    # The shape of the block of weights that is held in registers. It must divide the matrix.
    block_rows: int
    block_columns: int
    # Whether to add up the three sums of a `Measure` for each column.
    measures: bool
    # Whether to multiply each column's change by its gain before rounding.
    has_gains: bool = False
    # Whether the outer loop is over rows. That streams through the weights, but reads all of `right` for each block.
    by_rows: bool = False


@functools.cache
def compile_lora(variant: Variant) -> Callable[..., None]:
    """Return a function of (weights, left, right, sums, gains, rows, columns, rank, scale) that merges in place.

    The first five are addresses of contiguous arrays, which are all fp32 apart from the weights:

        weights   (rows, columns)
        left      (rows, rank)
        right     (columns / block_columns, rank, block_columns)
        sums      (3, columns), to which it adds ⟨kept, delta⟩, ⟨delta, delta⟩ and ⟨base, base⟩
        gains     (columns,)
    """
    return _LoraBuilder(variant).compile()


class _LoraBuilder(FunctionBuilder):
    def __init__(self, variant: Variant) -> None:
        super().__init__([POINTER] * 5 + [INDEX] * 3 + [FLOAT], lanes=variant.block_columns)
        self._variant = variant
        self._weights, self._left, self._right, self._sums, self._gains = self.arguments[:5]
        rows, self._columns, self._rank, self._scale = self.arguments[5:]
        row_loop = self.loop(rows, variant.block_rows)
        column_loop = self.loop(self._columns, variant.block_columns)
        if variant.by_rows:
            with row_loop as first_row, column_loop as column:
                self._merge_block(first_row, column)
        else:
            with column_loop as column, row_loop as first_row:
                self._merge_block(first_row, column)

    def _merge_block(self, first_row: Any, column: Any) -> None:
        code = self.code
        rows = [code.add(first_row, INDEX(offset)) for offset in range(self._variant.block_rows)]
        left_rows = [self.address(self._left, code.mul(row, self._rank), FLOAT) for row in rows]
        right_block = self.address(self._right, code.mul(column, self._rank), FLOAT)
        for row, product in zip(rows, self._products(left_rows, right_block), strict=True):
            index = code.add(code.mul(row, self._columns), column)
            change = code.fmul(product, self.broadcast(self._scale))
            if self._variant.dtype == "F32":
                values = self.address(self._weights, index, FLOAT)
                self.store_floats(code.fadd(self.load_floats(values), change), values)
            else:
                self._add_and_round(self.address(self._weights, index, HALF), column, change)

    def _products(self, left_rows: list[Any], right_block: Any) -> list[Any]:
        """Return `left_row @ right_block` as one vector for each row."""
        code = self.code
        before_loop = code.block
        products = []
        with self.loop(self._rank, 1) as k:
            partial_sums = [code.phi(self.floats) for _ in left_rows]
            right_row = self.load_floats(
                self.address(right_block, code.mul(k, INDEX(self._variant.block_columns)), FLOAT)
            )
            for left_row, partial_sum in zip(left_rows, partial_sums, strict=True):
                product = self.fma(self.broadcast_item(left_row, k), right_row, partial_sum)
                partial_sum.add_incoming(self.floats(None), before_loop)
                partial_sum.add_incoming(product, code.block)
                products.append(product)
        return products

    def _add_and_round(self, weights: Any, column: Any, change: Any) -> None:
        """Add the change to one vector of weights in memory, and measure what the rounding keeps."""
        code = self.code
        variant = self._variant
        base = self.widen(code.load(weights, typ=self.halves, align=2), variant.dtype)
        if variant.has_gains:
            gains = self.load_floats(self.address(self._gains, column, FLOAT))
            exact = self.fma(change, gains, base)
        else:
            exact = code.fadd(base, change)
        written = self.round(exact, variant.dtype)
        code.store(written, weights, align=2)
        if variant.measures:
            delta = change if variant.has_gains else code.fsub(exact, base)
            kept = code.fsub(self.widen(written, variant.dtype), base)
            self.add_column_sums(self._sums, self._columns, column, [(kept, delta), (delta, delta), (base, base)])
