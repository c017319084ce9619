"""The usual case, without torch: one LoRA on bf16 or fp16 weights, on the CPU.

`reference_merge` is the formula. `PlainLora` computes the same with the machine code of `jit_lora.py`.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy

from peft_materialize.common.files.sink import DiscardSink, Sink
from peft_materialize.formats.tensors.dtypes import ceil_div
from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import PlannedTensor

from .gains import Array, Trial
from .jit import widest_block
from .jit_decode import fastest_reader
from .jit_lora import Variant, compile_lora
from .measure import Measure, RowRun, probed_rows, rows_of_a_tile, sample_weights

if TYPE_CHECKING:
    from torch import Tensor

_GREATEST_RANK = 256  # above this, a BLAS is faster
_BLOCK_ROWS = 4
_F16_INFINITY_BITS = 0x7C00
_L2_CACHE_BYTES = 1 << 19
_TILES_PER_CALL = 4  # since each call hands the GIL over several times


def reference_merge(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """Merge a LoRA into a weight: add scale · B·A in fp32, and round once to the weight's dtype.

    `weight` is (out, in), `lora_a` is (r, in), `lora_b` is (out, r), and `scale` is usually lora_alpha / r.
    The tests hold every kernel to this function. Merges do not call it, because it holds whole matrices in fp32.
    """
    change = scale * (lora_b.float() @ lora_a.float())
    return (weight.float() + change).to(weight.dtype)


def is_one_lora(tensor: PlannedTensor) -> bool:
    """Return whether `PlainLora` can merge this tensor on this CPU."""
    if len(tensor.changes) != 1:
        return False
    [change] = tensor.changes
    if len(change.edits) != 1 or change.strength != 1 or change.old_rows is not None:
        return False
    [edit] = change.edits
    if not isinstance(edit, LowRank) or edit.rank > _GREATEST_RANK:
        return False
    stays_16_bit = tensor.source.dtype == tensor.dtype and not tensor.fp8 and tensor.dtype in ("BF16", "F16")
    return stays_16_bit and widest_block() > 0


def _address(array: Any) -> int:
    """Return a buffer's address, in a fifth of the time of `array.ctypes.data`. That counts with many small experts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _read_floats(source: Source, start: int, stop: int) -> Any:
    return source.floats(start, stop)


class PlainLora:
    """The `Writer` for a tensor that `is_one_lora` accepts. It merges in place, in the sink's own buffer.

    The machine code cannot tell a new infinity from one that the base had. So if the result may have overflowed, this
    calls `check_for_overflow`, which computes the tensor again in torch and raises if it did.
    """

    def __init__(self, tensor: PlannedTensor, check_for_overflow: Callable[[], object]) -> None:
        [edit] = tensor.changes[0].edits
        assert isinstance(edit, LowRank)
        self._tensor = tensor
        self._edit = edit
        self._check_for_overflow = check_for_overflow
        self._matrices, self._rows, self._columns = tensor.grid
        self._rank = edit.rank
        self._tile_rows = rows_of_a_tile(self._rows, self._columns, self._rank)
        self._block_columns = math.gcd(self._columns, widest_block())
        self._read_into = fastest_reader(tensor.source)
        self._column_sums = numpy.zeros((3, self._columns), numpy.float32)
        self._right_fits_cache = 4 * self._rank * self._columns <= _L2_CACHE_BYTES
        self._matrix = -1  # the matrix of the stack whose factors are loaded
        self._may_overflow = False

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        measure = Measure()
        for matrix in range(self._matrices):
            self._load_factors(matrix)
            matrix_gains = None if gains is None else gains[matrix]
            for row, count, sample_weight in self._row_runs(measured=gains is None):
                merged = self._merge_rows(sink, row, count, measures=sample_weight > 0, gains=matrix_gains)
                if sample_weight:
                    self._move_sums_to(measure, sample_weight, len(merged) // 2)
                if self._tensor.dtype == "F16":
                    largest_bits = (numpy.frombuffer(merged, numpy.uint16) & 0x7FFF).max()
                    self._may_overflow |= bool(largest_bits >= _F16_INFINITY_BITS)
                sink.commit(len(merged))
        if self._may_overflow:
            self._check_for_overflow()
        measure.extrapolate_base(self._tensor.source.numel)
        return measure

    def probe(self) -> Measure:
        measure = Measure()
        scratch = DiscardSink()
        for matrix in range(self._matrices):
            self._load_factors(matrix)
            for row, count, sample_weight in probed_rows([self._row_energies()], self._tensor.grid):
                merged = self._merge_rows(scratch, row, count, measures=True)
                self._move_sums_to(measure, sample_weight, len(merged) // 2)
        measure.extrapolate_base(self._tensor.source.numel)
        return measure

    def try_gains(self, gains: Array) -> Trial:
        sums = numpy.zeros((3, *gains.shape))
        scratch = DiscardSink()
        for matrix in range(self._matrices):
            self._load_factors(matrix)
            for row, count, _ in self._row_runs(measured=False):
                self._merge_rows(scratch, row, count, measures=True, gains=gains[matrix])
            sums[:, matrix] = self._column_sums
            self._column_sums.fill(0)
        return Trial(*sums)

    def _load_factors(self, matrix: int) -> None:
        """Make this matrix of the stack the current one, with its factors in the layout that the machine code needs."""
        if matrix == self._matrix:
            return
        left, right = self._edit.factors(matrix, self._rows, _read_floats)
        self._matrix = matrix
        self._left = left.copy()
        self._right = right.reshape(self._rank, -1, self._block_columns).swapaxes(0, 1).copy()
        self._addresses = _address(self._left), _address(self._right), _address(self._column_sums)
        # No entry of the product exceeds the product of the factors' norms. The comparison is also false for NaN.
        squared_bound = float(numpy.vdot(self._left, self._left)) * float(numpy.vdot(self._right, self._right))
        is_bounded = squared_bound * max(1, self._edit.scale**2) < 1e60
        self._may_overflow |= not is_bounded

    def _row_runs(self, measured: bool) -> Iterator[RowRun]:
        """Split the current matrix into runs of rows, one for each call. A run is measured whole or not at all."""
        tiles = ceil_div(self._rows, self._tile_rows)
        if tiles == 1:
            yield RowRun(0, self._rows, float(measured))
            return
        weights = [0.0] * tiles
        if measured:
            experts = max(self._matrices, self._edit.experts)
            weights = sample_weights([self._row_energies()], self._tile_rows, tiles, experts)
        rows_per_call = self._tile_rows * (_TILES_PER_CALL if self._right_fits_cache else 1)
        row = 0
        for sample_weight, equal_tiles in itertools.groupby(weights):
            end = row + len(list(equal_tiles)) * self._tile_rows
            for start in range(row, end, rows_per_call):
                yield RowRun(start, min(rows_per_call, end - start), sample_weight)
            row = end

    def _row_energies(self) -> Any:
        return numpy.einsum("ij,ij->i", self._left, self._left, dtype=numpy.float64)

    def _merge_rows(self, sink: Sink, row: int, count: int, measures: bool, gains: Array | None = None) -> memoryview:
        """Merge up to `count` rows of the current matrix into the sink's buffer, and return it without committing."""
        count = min(count, self._rows - row)
        columns = self._columns
        buffer = sink.reserve(2 * count * columns)
        self._read_into((self._matrix * self._rows + row) * columns, buffer)
        left, right, sums = self._addresses
        gains_address = None if gains is None else _address(gains)
        # The rows are merged in blocks, and those that are left over one by one.
        leftover = count % _BLOCK_ROWS
        for first, rows, block_rows in ((0, count - leftover, _BLOCK_ROWS), (count - leftover, leftover, 1)):
            if rows:
                variant = Variant(
                    self._tensor.dtype,
                    block_rows,
                    self._block_columns,
                    measures,
                    has_gains=gains is not None,
                    by_rows=self._right_fits_cache,
                )
                merge = compile_lora(variant)
                weights = _address(buffer) + 2 * first * columns
                left_rows = left + 4 * (row + first) * self._rank
                merge(weights, left_rows, right, sums, gains_address, rows, columns, self._rank, self._edit.scale)
        return buffer

    def _move_sums_to(self, measure: Measure, sample_weight: float, elements: int) -> None:
        kept, delta, base = numpy.add.reduce(self._column_sums, 1, numpy.float64).tolist()
        measure.add_sums(kept, delta, base, sample_weight, elements)
        self._column_sums.fill(0)
