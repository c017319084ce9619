"""The usual case, without torch: one LoRA on bf16 or fp16 weights, on the CPU.

`reference_merge` is the formula. `PlainLora` computes the same with the machine code of `jit_lora.py`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy

from peft_materialize.common.files.sink import DiscardSink, Sink
from peft_materialize.formats.tensors.dtypes import byte_size, ceil_div
from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import PlannedTensor

from .gains import Array, Trial
from .jit import address_of, widest_block
from .jit_decode import fastest_reader
from .jit_lora import Variant, compile_lora
from .measure import Measure, RowRun, probed_rows, rows_of_a_tile, sample_weights

if TYPE_CHECKING:
    from torch import Tensor

_GREATEST_RANK = 256  # above this, a BLAS is faster
_BLOCK_ROWS = 4
_F16_INFINITY_BITS = 0x7C00
_L2_CACHE_BYTES = 1 << 19
_TINY_BYTES = 1 << 16
_TILES_PER_CALL = 4  # since each call hands the GIL over several times


def reference_merge(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """Merge a LoRA into a weight: add scale · B·A in fp32, and round once to the weight's dtype.

    `weight` is (out, in), `lora_a` is (r, in), `lora_b` is (out, r), and `scale` is usually lora_alpha / r.
    The tests hold every kernel to this function. Merges do not call it, because it holds whole matrices in fp32.
    """
    change = scale * (lora_b.float() @ lora_a.float())
    return (weight.float() + change).to(weight.dtype)


def only_lora(tensor: PlannedTensor) -> LowRank | None:
    """Return the tensor's edit if that is a single LoRA which the machine code can apply, and otherwise None."""
    if len(tensor.changes) != 1:
        return None
    [change] = tensor.changes
    if len(change.edits) != 1 or change.strength != 1 or change.old_rows is not None:
        return None
    [edit] = change.edits
    return edit if isinstance(edit, LowRank) and edit.rank <= _GREATEST_RANK else None


def is_one_lora(tensor: PlannedTensor) -> bool:
    """Return whether `PlainLora` can merge this tensor on this CPU."""
    stays_16_bit = tensor.source.dtype == tensor.dtype and not tensor.fp8 and tensor.dtype in ("BF16", "F16")
    return stays_16_bit and only_lora(tensor) is not None and widest_block() > 0


def _read_floats(source: Source, start: int, stop: int) -> Any:
    return source.floats(start, stop)


class CompiledLora:
    """Holds a LoRA's factors for one matrix, in the layout that the machine code needs, and calls that code."""

    def __init__(self, edit: LowRank, rows: int, columns: int) -> None:
        self._edit = edit
        self._rows = rows
        self._columns = columns
        self._block_columns = math.gcd(columns, widest_block())
        self._matrix = -1
        self.rank = edit.rank
        self.experts = edit.experts
        self.right_fits_cache = 4 * self.rank * columns <= _L2_CACHE_BYTES
        self.is_bounded = True  # whether all factors so far were too small to overflow bf16

    def load(self, matrix: int) -> None:
        """Read the factors for one matrix of the tensor's stack, unless they are the current ones."""
        if matrix == self._matrix:
            return
        left, right = self._edit.factors(matrix, self._rows, _read_floats)
        self._matrix = matrix
        self._left = left.copy()
        self._right = right.reshape(self.rank, -1, self._block_columns).swapaxes(0, 1).copy()
        self._left_address = address_of(self._left)
        self._right_address = address_of(self._right)
        # No entry of the product exceeds the product of the factors' norms. The comparison is also false for NaN.
        squared_bound = float(numpy.vdot(self._left, self._left)) * float(numpy.vdot(self._right, self._right))
        self.is_bounded &= squared_bound * max(1, self._edit.scale**2) < 1e60

    def row_energies(self) -> Any:
        """Return roughly the squared size of the change in each row, for `sample_weights`."""
        return numpy.einsum("ij,ij->i", self._left, self._left, dtype=numpy.float64)

    def add_to(
        self, weights: int, dtype: str, row: int, count: int, sums: int | None = None, gains: int | None = None
    ) -> None:
        """Add the change to `count` rows of the matrix from `row` on, which lie at the address `weights`.

        `sums` and `gains` are optional addresses of the arrays that `compile_lora` describes.
        """
        row_bytes = byte_size(self._columns, dtype)
        # The rows are merged in blocks, and those that are left over one by one.
        leftover = count % _BLOCK_ROWS
        for first, rows, block_rows in ((0, count - leftover, _BLOCK_ROWS), (count - leftover, leftover, 1)):
            if rows:
                measures = sums is not None
                has_gains = gains is not None
                variant = Variant(dtype, block_rows, self._block_columns, measures, has_gains, self.right_fits_cache)
                left = self._left_address + 4 * (row + first) * self.rank
                arrays = (weights + first * row_bytes, left, self._right_address, sums, gains)
                compile_lora(variant)(*arrays, rows, self._columns, self.rank, self._edit.scale)


class PlainLora:
    """The `Writer` for a tensor that `is_one_lora` accepts. It merges in place, in the sink's own buffer.

    The machine code cannot tell a new infinity from one that the base had. So if the result may have overflowed, this
    calls `check_for_overflow`, which computes the tensor again in torch and raises if it did.
    """

    def __init__(self, tensor: PlannedTensor, check_for_overflow: Callable[[], object]) -> None:
        [edit] = tensor.changes[0].edits
        assert isinstance(edit, LowRank)
        self._tensor = tensor
        self._check_for_overflow = check_for_overflow
        self._matrices, self._rows, self._columns = tensor.grid
        self._lora = CompiledLora(edit, self._rows, self._columns)
        self._tile_rows = rows_of_a_tile(self._rows, self._columns, self._lora.rank)
        self._read_into = fastest_reader(tensor.source)
        self._tiny_base: memoryview | None = None
        self._column_sums = numpy.zeros((3, self._columns), numpy.float32)

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        measure = Measure()
        has_infinity = False
        for matrix in range(self._matrices):
            matrix_gains = None if gains is None else gains[matrix]
            for row, count, sample_weight in self._row_runs(matrix, measured=gains is None):
                merged = self._merge_rows(sink, matrix, row, count, measures=sample_weight > 0, gains=matrix_gains)
                if sample_weight:
                    self._move_sums_to(measure, sample_weight, len(merged) // 2)
                if self._tensor.dtype == "F16":
                    largest_bits = (numpy.frombuffer(merged, numpy.uint16) & 0x7FFF).max()
                    has_infinity |= bool(largest_bits >= _F16_INFINITY_BITS)
                sink.commit(len(merged))
        if has_infinity or not self._lora.is_bounded:
            self._check_for_overflow()
        measure.extrapolate_base(self._tensor.source.numel)
        return measure

    def probe(self) -> Measure:
        measure = Measure()
        scratch = DiscardSink()
        for matrix in range(self._matrices):
            self._lora.load(matrix)
            for row, count, sample_weight in probed_rows([self._lora.row_energies()], self._tensor.grid):
                merged = self._merge_rows(scratch, matrix, row, count, measures=True)
                self._move_sums_to(measure, sample_weight, len(merged) // 2)
        measure.extrapolate_base(self._tensor.source.numel)
        return measure

    def is_only_arithmetic_error(self) -> bool:
        return False  # an untrained LoRA adds exactly zero

    def try_gains(self, gains: Array) -> Trial:
        # The search makes many trials, and reading a tiny tensor again for each would cost more than merging it.
        if self._tiny_base is None and self._tensor.size <= _TINY_BYTES:
            self._tiny_base = memoryview(bytearray(self._tensor.size))
            self._read_into(0, self._tiny_base)
        sums = numpy.zeros((3, *gains.shape))
        scratch = DiscardSink()
        for matrix in range(self._matrices):
            for row, count, _ in self._row_runs(matrix, measured=False):
                self._merge_rows(scratch, matrix, row, count, measures=True, gains=gains[matrix])
            sums[:, matrix] = self._column_sums
            self._column_sums.fill(0)
        return Trial(kept=sums[0], delta=sums[1], base=sums[2])

    def _row_runs(self, matrix: int, measured: bool) -> Iterator[RowRun]:
        """Load a matrix's factors, and split it into runs of rows, one for each call of the machine code.

        A run is measured whole or not at all.
        """
        self._lora.load(matrix)
        tiles = ceil_div(self._rows, self._tile_rows)
        if tiles == 1:
            yield RowRun(0, self._rows, float(measured))
            return
        weights = [0.0] * tiles
        if measured:
            experts = max(self._matrices, self._lora.experts)
            weights = sample_weights([self._lora.row_energies()], self._tile_rows, tiles, experts)
        rows_per_call = self._tile_rows * (_TILES_PER_CALL if self._lora.right_fits_cache else 1)
        row = 0
        for sample_weight, equal_tiles in itertools.groupby(weights):
            end = row + len(list(equal_tiles)) * self._tile_rows
            for start in range(row, end, rows_per_call):
                yield RowRun(start, min(rows_per_call, end - start), sample_weight)
            row = end

    def _merge_rows(
        self, sink: Sink, matrix: int, row: int, count: int, measures: bool, gains: Array | None = None
    ) -> memoryview:
        """Merge up to `count` rows into the sink's buffer, and return that buffer without committing it."""
        count = min(count, self._rows - row)
        buffer = sink.reserve(2 * count * self._columns)
        start = (matrix * self._rows + row) * self._columns
        if self._tiny_base is None:
            self._read_into(start, buffer)
        else:
            buffer[:] = self._tiny_base[2 * start : 2 * start + len(buffer)]
        sums_address = address_of(self._column_sums) if measures else None
        gains_address = None if gains is None else address_of(gains)
        self._lora.add_to(address_of(buffer), self._tensor.dtype, row, count, sums_address, gains_address)
        return buffer

    def _move_sums_to(self, measure: Measure, sample_weight: float, elements: int) -> None:
        kept, delta, base = numpy.add.reduce(self._column_sums, 1, numpy.float64).tolist()
        measure.add_sums(kept, delta, base, sample_weight, elements)
        self._column_sums.fill(0)
