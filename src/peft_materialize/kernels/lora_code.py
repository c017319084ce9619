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
    measures: bool  # also adds up kept·delta, delta² and base², in three vectors of `columns` floats


@functools.cache
def compiled(variant: Variant) -> Callable[..., None]:
    """Takes (weights, left, right, sums, rows, columns, rank, scale). `right` is (columns / block, rank, block)."""
    return _Merge(variant).finish()


class _Merge(Function):
    def __init__(self, variant: Variant) -> None:
        super().__init__([POINTER] * 4 + [INDEX] * 3 + [FLOAT], variant.columns)
        self._variant, code = variant, self.code
        weights, left, right, self._sums, rows, columns, rank, scale = self.arguments
        with self.loop(columns, variant.columns) as column, self.loop(rows, variant.rows) as first:
            block = [code.add(first, INDEX(offset)) for offset in range(variant.rows)]
            lefts = [self.at(left, code.mul(row, rank), FLOAT) for row in block]
            products = self._products(lefts, self.at(right, code.mul(column, rank), FLOAT), rank)
            for row, product in zip(block, products, strict=True):
                place = self.at(weights, code.add(code.mul(row, columns), column), HALF)
                self._add(place, code.fmul(product, self.repeated(scale)))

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

    def _add(self, place: Any, change: Any) -> None:
        code, dtype = self.code, self._variant.dtype
        base = self.widened(code.load(place, typ=self.halves, align=2), dtype)
        exact = code.fadd(base, change)
        code.store(written := self.rounded(exact, dtype), place, align=2)
        if self._variant.measures:
            delta, kept = code.fsub(exact, base), code.fsub(self.widened(written, dtype), base)
            for index, pair in enumerate([(kept, delta), (delta, delta), (base, base)]):
                total = self.at(self._sums, INDEX(index * self._variant.columns), FLOAT)
                code.store(code.call(self.fma, [*pair, code.load(total, typ=self.floats, align=4)]), total, align=4)
