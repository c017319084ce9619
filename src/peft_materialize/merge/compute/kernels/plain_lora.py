"""The usual case without torch: one LoRA on bf16 or fp16 weights, on the CPU."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from peft_materialize.common.files.sink import DiscardSink, Sink
from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import PlannedTensor

from .decoding_code import fastest_reader
from .gains import Array, Trial
from .lora_code import Variant, compiled
from .machine_code import widest_block
from .measure import Measure, probed_rows, rows_of_a_tile, sample_weights

_GREATEST_RANK = 256  # above it, a BLAS is faster
_F16_INFINITY = 0x7C00
_FITS_L2 = 1 << 19  # bytes
_TILES_AT_ONCE = 4  # since each call hands the GIL over several times


def is_one_lora(tensor: PlannedTensor) -> bool:
    if len(tensor.changes) != 1 or len((change := tensor.changes[0]).edits) != 1:
        return False
    if not isinstance(edit := change.edits[0], LowRank) or change.strength != 1 or change.old_rows is not None:
        return False
    keeps_16_bits = tensor.source.dtype == tensor.dtype and not tensor.fp8 and tensor.dtype in ("BF16", "F16")
    return keeps_16_bits and edit.rank <= _GREATEST_RANK and widest_block() > 0


def _address(array: Any) -> int:
    """A fifth of the time of `array.ctypes.data`, which counts for models of many small experts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _floats(source: Source, start: int, stop: int) -> Any:
    return source.floats(start, stop)


class PlainLora:
    """`look_for_errors` computes the tensor another way, and raises if it overflows."""

    def __init__(self, tensor: PlannedTensor, look_for_errors: Callable[[], object]) -> None:
        [edit] = tensor.changes[0].edits
        assert isinstance(edit, LowRank)
        self._tensor, self._edit, self._look_for_errors = tensor, edit, look_for_errors
        self._matrices, self._rows, self._columns = tensor.grid
        self._rank = edit.rank
        self._tile_rows = rows_of_a_tile(self._rows, self._columns, self._rank)
        self._block = math.gcd(self._columns, widest_block())
        self._read_into = fastest_reader(tensor.source)
        self._sums = numpy.zeros((3, self._columns), numpy.float32)
        self._by_rows = 4 * self._rank * self._columns <= _FITS_L2
        self._matrix, self._is_suspect = -1, False

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        """With `gains`, nothing is measured, as their trial has done that."""
        measure = Measure()
        for matrix in self._each_matrix():
            for row, count, weight in self._stretches(measured=gains is None):
                room = self._merge(sink, row, count, bool(weight), None if gains is None else gains[matrix])
                if weight:
                    self._take_sums(measure, weight, len(room) // 2)
                if self._tensor.dtype == "F16":
                    self._is_suspect |= bool((numpy.frombuffer(room, numpy.uint16) & 0x7FFF).max() >= _F16_INFINITY)
                sink.commit(len(room))
        if self._is_suspect:
            self._look_for_errors()
        measure.extend(self._tensor.source.numel)
        return measure

    def probe(self) -> Measure:
        measure, scratch = Measure(), DiscardSink()
        for _ in self._each_matrix():
            for row, count, weight in probed_rows(self._energies(), self._tensor.grid):
                self._take_sums(measure, weight, len(self._merge(scratch, row, count, True, None)) // 2)
        measure.extend(self._tensor.source.numel)
        return measure

    def try_gains(self, gains: Array) -> Trial:
        sums, scratch = numpy.zeros((3, *gains.shape)), DiscardSink()
        for matrix in self._each_matrix():
            for row, count, _ in self._stretches(measured=False):
                self._merge(scratch, row, count, True, gains[matrix])
            sums[:, matrix], self._sums[:] = self._sums, 0
        return Trial(*sums)

    def _each_matrix(self) -> Iterator[int]:
        """Makes each one's factors the current ones. Those of a lone matrix are read once."""
        for matrix in range(self._matrices):
            if matrix != self._matrix:
                self._take_factors(matrix)
            yield matrix

    def _take_factors(self, matrix: int) -> None:
        left, right = self._edit.factors(matrix, self._rows, _floats)
        self._matrix = matrix
        self._left = left = left.copy()
        self._right = right = right.reshape(self._rank, -1, self._block).swapaxes(0, 1).copy()
        self._addresses = _address(left), _address(right), _address(self._sums)
        # No entry of the product is above the product of the factors' norms.
        squares = float(numpy.vdot(left, left)) * float(numpy.vdot(right, right))
        self._is_suspect |= not squares * max(1, self._edit.scale**2) < 1e60

    def _stretches(self, measured: bool) -> Iterator[tuple[int, int, float]]:
        """The current matrix, as first rows, counts of rows and weights in the measure."""
        tiles = -(-self._rows // self._tile_rows)
        if tiles == 1:
            yield 0, self._rows, float(measured)
            return
        experts = max(self._matrices, self._edit.experts)
        weights = sample_weights(self._energies(), self._tile_rows, tiles, experts) if measured else [0.0] * tiles
        row, most = 0, _TILES_AT_ONCE if self._by_rows else 1
        for weight, alike in itertools.groupby(weights):
            end = row + len(list(alike)) * self._tile_rows
            for start in range(row, end, most * self._tile_rows):
                yield start, min(most * self._tile_rows, end - start), weight
            row = end

    def _energies(self) -> list[Any]:
        return [numpy.einsum("ij,ij->i", self._left, self._left, dtype=numpy.float64)]

    def _merge(self, sink: Sink, row: int, most_rows: int, measures: bool, gains: Array | None) -> memoryview:
        """Some rows of the current matrix, in room of the sink's that is not committed yet."""
        count, columns, rank = min(most_rows, self._rows - row), self._columns, self._rank
        room = sink.reserve(2 * count * columns)
        self._read_into((self._matrix * self._rows + row) * columns, room)
        (left, right, sums), of_gains = self._addresses, None if gains is None else _address(gains)
        whole_blocks = count - count % 4
        for first, rows, block in ((0, whole_blocks, 4), (whole_blocks, count % 4, 1)):
            if rows:
                variant = Variant(self._tensor.dtype, block, self._block, measures, gains is not None, self._by_rows)
                weights, of_rows = _address(room) + 2 * first * columns, left + 4 * (row + first) * rank
                compiled(variant)(weights, of_rows, right, sums, of_gains, rows, columns, rank, self._edit.scale)
        return room

    def _take_sums(self, measure: Measure, weight: float, elements: int) -> None:
        kept, delta, base = numpy.add.reduce(self._sums, 1, numpy.float64).tolist()
        measure.add_sums(kept, delta, base, weight, elements)
        self._sums.fill(0)
