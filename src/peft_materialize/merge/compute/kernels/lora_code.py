"""W += scale · left·right on 16-bit weights, in one pass of machine code.

Each weight is one chain of fused multiply-adds in fp32, in the order of the rank, so its bits do not depend on the
CPU's vector width.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .machine_code import FLOAT, HALF, INDEX, POINTER, Function


class Variant(NamedTuple):
    """Works on blocks of `rows` by `columns` weights, which must divide the matrix. A block stays in registers."""

    dtype: str  # BF16 or F16
    rows: int
    columns: int
    measures: bool  # also adds up kept·delta, delta² and base² for each column
    has_gains: bool = False  # multiplies each column's change before rounding
    by_rows: bool = False  # streams through the weights, and reads all of `right` for each block of rows


@functools.cache
def compiled(variant: Variant) -> Callable[..., None]:
    """Takes (weights, left, right, sums, gains, rows, columns, rank, scale).

    `right` is (columns / block, rank, block), and `sums` is (3, columns).
    """
    return _Merge(variant).finish()


class _Merge(Function):
    def __init__(self, variant: Variant) -> None:
        super().__init__([POINTER] * 5 + [INDEX] * 3 + [FLOAT], variant.columns)
        self._variant, code = variant, self.code
        weights, left, right, self._sums, self._gains, rows, self._columns, rank, scale = self.arguments
        columns = self._columns
        loops = {"rows": self.loop(rows, variant.rows), "columns": self.loop(columns, variant.columns)}
        outer, inner = ("rows", "columns") if variant.by_rows else ("columns", "rows")
        with loops[outer] as outer_index, loops[inner] as inner_index:
            first, column = (outer_index, inner_index) if variant.by_rows else (inner_index, outer_index)
            block = [code.add(first, INDEX(offset)) for offset in range(variant.rows)]
            lefts = [self.at(left, code.mul(row, rank), FLOAT) for row in block]
            products = self._products(lefts, self.at(right, code.mul(column, rank), FLOAT), rank)
            for row, product in zip(block, products, strict=True):
                place = self.at(weights, code.add(code.mul(row, columns), column), HALF)
                self._add(place, column, code.fmul(product, self.repeated(scale)))

    def _products(self, lefts: list[Any], right: Any, rank: Any) -> list[Any]:
        """One vector for each row of the block."""
        code, before, results = self.code, self.code.block, []
        with self.loop(rank, 1) as k:
            sums = [code.phi(self.floats) for _ in lefts]
            place = self.at(right, code.mul(k, INDEX(self._variant.columns)), FLOAT)
            of_right = code.load(place, typ=self.floats, align=4)
            for left, so_far in zip(lefts, sums, strict=True):
                results.append(code.call(self.fma, [self.repeated_from(left, k), of_right, so_far]))
                so_far.add_incoming(self.floats(None), before)
                so_far.add_incoming(results[-1], code.block)
        return results

    def _add(self, place: Any, column: Any, change: Any) -> None:
        code, variant = self.code, self._variant
        base = self.widened(code.load(place, typ=self.halves, align=2), variant.dtype)
        if variant.has_gains:
            gains = code.load(self.at(self._gains, column, FLOAT), typ=self.floats, align=4)
            exact = code.call(self.fma, [change, gains, base])
        else:
            exact = code.fadd(base, change)
        code.store(written := self.rounded(exact, variant.dtype), place, align=2)
        if variant.measures:
            delta = change if variant.has_gains else code.fsub(exact, base)
            kept = code.fsub(self.widened(written, variant.dtype), base)
            for index, pair in enumerate([(kept, delta), (delta, delta), (base, base)]):
                total = self.at(self._sums, code.add(code.mul(INDEX(index), self._columns), column), FLOAT)
                code.store(code.call(self.fma, [*pair, code.load(total, typ=self.floats, align=4)]), total, align=4)
