"""Machine code for the steps of writing a tile as FP8 (E4M3) with a scale for each row. `plain_fp8.py` drives it.

Each function takes the addresses of contiguous arrays, and then the tile's numbers of rows and columns. The columns
must be a multiple of `lanes`. The codes have the same bits as torch's cast gives.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from .jit import BYTE, FLOAT, HALF, INDEX, POINTER, WORD, FunctionBuilder

_MAGNITUDE_BITS = 0x7FFFFFFF
_EXPONENT_BITS = 0x7F800000
_LARGEST_BITS = 0x43E00000  # of 448.0 in fp32, which is E4M3's largest value
_LEAST_NORMAL_BITS = 0x3C800000  # of 2⁻⁶ in fp32, which is E4M3's least normal value
_DROPPED_BITS = 20  # of an fp32's 23 bits of mantissa, E4M3 keeps 3


@functools.cache
def compile_widen(dtype: str, lanes: int) -> Callable[..., None]:
    """Return a function of (weights, values) that converts BF16 or F16 weights to fp32 values."""
    builder = _TileBuilder(2, lanes)
    weights, values = builder.arrays
    with builder.each_row() as row, builder.each_vector(row) as index:
        builder.store_floats(builder.load_weights(weights, index, dtype), builder.address(values, index, FLOAT))
    return builder.compile()


@functools.cache
def compile_row_maxima(lanes: int) -> Callable[..., None]:
    """Return a function of (values, maxima) that finds each row's largest magnitude. A NaN counts as the largest."""
    builder = _TileBuilder(2, lanes)
    code = builder.code
    values, maxima = builder.arrays
    with builder.each_row() as row:
        before_loop = code.block
        with builder.each_vector(row) as index:
            largest = builder.running_value(builder.words, before_loop)
            magnitude = builder.magnitude_bits(builder.load_floats(builder.address(values, index, FLOAT)))
            larger = builder.maximum(largest, magnitude)
            largest.add_incoming(larger, code.block)
        code.store(builder.reduce("umax", larger), builder.address(maxima, row, WORD))
    return builder.compile()


@functools.cache
def compile_encode(lanes: int) -> Callable[..., None]:
    """Return a function of (values, scales, codes) that rounds each value, divided by its row's scale, to E4M3."""
    builder = _TileBuilder(3, lanes)
    values, scales, codes = builder.arrays
    with builder.each_row() as row:
        scale = builder.broadcast_item(scales, row)
        with builder.each_vector(row) as index:
            scaled = builder.code.fdiv(builder.load_floats(builder.address(values, index, FLOAT)), scale)
            builder.code.store(builder.e4m3_codes(scaled), builder.address(codes, index, BYTE), align=1)
    return builder.compile()


@functools.cache
def compile_measure(dtype: str, lanes: int) -> Callable[..., None]:
    """Return a function of (base, base_scales, merged, scales, sums) that measures the rounding of a tile.

    `base` has BF16 or F16 weights, and `merged` has fp32 values. `sums` has the shape (4, columns). To it, the function
    adds each column's `kept`, `delta`, `base` and `noise`, as `write_fp8` defines them.
    """
    builder = _TileBuilder(5, lanes)
    code = builder.code
    base, base_scales, merged, scales, sums = builder.arrays
    with builder.each_row() as row:
        old_scale = builder.broadcast_item(base_scales, row)
        new_scale = builder.broadcast_item(scales, row)
        with builder.loop(builder.columns, lanes) as column:
            index = code.add(code.mul(row, builder.columns), column)
            old = builder.load_weights(base, index, dtype)
            new = builder.load_floats(builder.address(merged, index, FLOAT))
            written = builder.through_e4m3(new, new_scale)
            moved = code.fsub(written, builder.through_e4m3(old, old_scale))
            delta = code.fsub(new, old)
            error = code.fsub(written, new)
            products = [(moved, delta), (delta, delta), (old, old), (error, error)]
            builder.add_column_sums(sums, builder.columns, column, products)
    return builder.compile()


class _TileBuilder(FunctionBuilder):
    """Builds a function of several arrays, and of the rows and columns of a tile."""

    def __init__(self, array_count: int, lanes: int) -> None:
        super().__init__([POINTER] * array_count + [INDEX] * 2, lanes)
        *self.arrays, self.rows, self.columns = self.arguments

    def each_row(self) -> Any:
        return self.loop(self.rows, 1)

    @contextmanager
    def each_vector(self, row: Any) -> Iterator[Any]:
        """Loop over a row, and yield each vector's index in the flattened tile."""
        start = self.code.mul(row, self.columns)
        with self.loop(self.columns, self.lanes) as column:
            yield self.code.add(start, column)

    def running_value(self, vector_type: Any, before_loop: Any) -> Any:
        """Return a value of the current loop that starts as zeros. The caller adds its value for the next turn."""
        self.code.position_at_start(self.code.block)  # LLVM requires such values at the top of their block
        value = self.code.phi(vector_type)
        self.code.position_at_end(self.code.block)
        value.add_incoming(vector_type(None), before_loop)
        return value

    def reduce(self, operation: str, words: Any) -> Any:
        name = f"llvm.vector.reduce.{operation}.v{self.lanes}i32"
        return self.code.call(ir.Function(self.code.module, ir.FunctionType(WORD, [self.words]), name), [words])

    def load_weights(self, weights: Any, index: Any, dtype: str) -> Any:
        return self.widen(self.code.load(self.address(weights, index, HALF), typ=self.halves, align=2), dtype)

    def magnitude_bits(self, values: Any) -> Any:
        """Return the bits of the absolute values. As integers, they compare as the magnitudes do."""
        return self.code.and_(self.code.bitcast(values, self.words), self.words(_MAGNITUDE_BITS))

    def maximum(self, first: Any, second: Any) -> Any:
        return self.code.select(self.code.icmp_signed(">", first, second), first, second)

    def minimum(self, first: Any, second: Any) -> Any:
        return self.code.select(self.code.icmp_signed("<", first, second), first, second)

    def _round_magnitudes(self, values: Any) -> tuple[Any, Any]:
        """Round |values| to E4M3's steps, by adding a power of two so large that fp32's own step equals E4M3's.

        Returns the bits of that sum, and of the power of two. Subnormal values have the step of the least normal ones.
        """
        code = self.code
        magnitude = self.minimum(self.magnitude_bits(values), self.words(_LARGEST_BITS))
        exponent = self.maximum(code.and_(magnitude, self.words(_EXPONENT_BITS)), self.words(_LEAST_NORMAL_BITS))
        power = code.add(exponent, self.words(_DROPPED_BITS << 23))
        total = code.fadd(code.bitcast(magnitude, self.floats), code.bitcast(power, self.floats))
        return code.bitcast(total, self.words), power

    def _sign_bits(self, values: Any) -> Any:
        return self.code.and_(self.code.bitcast(values, self.words), self.words(~_MAGNITUDE_BITS))

    def e4m3_codes(self, values: Any) -> Any:
        """Return the nearest E4M3 code of each value, with ties to even. Larger values become ±448."""
        code = self.code
        total, power = self._round_magnitudes(values)
        steps = code.sub(total, power)  # from 0 to 16, counted from zero
        # Each doubling above the least normal value adds 8 to the code.
        least_power = self.words(_LEAST_NORMAL_BITS + (_DROPPED_BITS << 23))
        offset = code.lshr(code.sub(power, least_power), self.words(_DROPPED_BITS))
        sign = code.lshr(self._sign_bits(values), self.words(24))
        return code.trunc(code.or_(code.add(steps, offset), sign), ir.VectorType(BYTE, self.lanes))

    def through_e4m3(self, values: Any, scale: Any) -> Any:
        """Return the values after they were quantized with this scale, and dequantized again."""
        code = self.code
        total, power = self._round_magnitudes(code.fdiv(values, scale))
        magnitude = code.fsub(code.bitcast(total, self.floats), code.bitcast(power, self.floats))
        signed = code.or_(code.bitcast(magnitude, self.words), self._sign_bits(values))
        return code.fmul(code.bitcast(signed, self.floats), scale)
