"""The usual case without torch: one LoRA on bf16 or fp16 weights, on the CPU."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from ..plan.edits import LowRank
from ..plan.plan import Change, PlannedTensor
from ..storage.sink import DiscardSink, Sink
from .decoding_code import fastest_reader
from .gains import Array, Trial
from .lora_code import Variant, compiled
from .machine_code import widest_block
from .measure import Measure, probed_rows, rows_of_a_tile, sample_weights

_GREATEST_RANK = 128  # above it, a BLAS is faster
_F16_INFINITY = 0x7C00


def is_one_lora(tensor: PlannedTensor) -> bool:
    match tensor.changes:
        case [Change([LowRank(rank=rank)], strength=1, old_rows=None)] if rank <= _GREATEST_RANK:
            keeps_its_dtype = tensor.source.dtype == tensor.dtype and not tensor.fp8
            return keeps_its_dtype and tensor.dtype in ("BF16", "F16") and widest_block() > 0
    return False


class PlainLora:
    """`look_for_errors` computes the tensor another way, and raises if it overflows."""

    def __init__(self, tensor: PlannedTensor, look_for_errors: Callable[[], object]) -> None:
        [edit] = tensor.changes[0].edits
        assert isinstance(edit, LowRank)
        self._tensor, self._edit, self._look_for_errors = tensor, edit, look_for_errors
        self._matrices, self._rows, self._columns = tensor.grid
        self._tile_rows = rows_of_a_tile(self._rows, self._columns, edit.rank)
        self._block = math.gcd(self._columns, widest_block())
        self._read_into = fastest_reader(tensor.source)
        self._sums = numpy.zeros((3, self._columns), numpy.float32)
        self._matrix, self._is_suspect = -1, False

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        """With `gains`, nothing is measured, as their trial has done that."""
        measure, starts = Measure(), range(0, self._rows, self._tile_rows)
        for matrix in self._each_matrix():
            energies = self._energies() if len(starts) > 1 else []
            weights = sample_weights(energies, self._tile_rows, len(starts), max(self._matrices, self._edit.experts))
            for row, weight in zip(starts, weights, strict=True):
                measures = bool(weight) and gains is None
                bits = self._merge(sink, row, self._tile_rows, measures, None if gains is None else gains[matrix])
                if measures:
                    self._take_sums(measure, weight, len(bits))
                self._is_suspect |= self._tensor.dtype == "F16" and bool((bits & 0x7FFF).max() >= _F16_INFINITY)
                sink.commit(bits.nbytes)
        if self._is_suspect:
            self._look_for_errors()
        measure.extend(self._tensor.source.numel)
        return measure

    def probe(self) -> Measure:
        measure, scratch = Measure(), DiscardSink()
        for _ in self._each_matrix():
            for row, count, weight in probed_rows(self._energies(), self._tensor.grid):
                self._take_sums(measure, weight, len(self._merge(scratch, row, count, True, None)))
        measure.extend(self._tensor.source.numel)
        return measure

    def try_gains(self, gains: Array) -> Trial:
        sums, scratch = numpy.zeros((3, *gains.shape)), DiscardSink()
        for matrix in self._each_matrix():
            for row in range(0, self._rows, self._tile_rows):
                self._merge(scratch, row, self._tile_rows, True, gains[matrix])
            sums[:, matrix], self._sums[:] = self._sums, 0
        return Trial(*sums)

    def _each_matrix(self) -> Iterator[int]:
        """Makes each one's factors the current ones. Those of a lone matrix are read once."""
        for matrix in range(self._matrices):
            if matrix != self._matrix:
                edit, self._matrix = self._edit, matrix
                left, right = edit.factors(matrix, self._rows, lambda source, start, stop: source.floats(start, stop))
                self._left = numpy.ascontiguousarray(left)
                self._right = numpy.ascontiguousarray(right.reshape(edit.rank, -1, self._block).swapaxes(0, 1))
                greatest = float(numpy.abs(left).max()) * float(numpy.abs(right).max()) * edit.rank
                self._is_suspect |= not greatest * max(1, abs(edit.scale)) < 1e30
            yield matrix

    def _energies(self) -> list[Any]:
        return [numpy.einsum("ij,ij->i", self._left, self._left, dtype=numpy.float64)]

    def _merge(self, sink: Sink, row: int, most_rows: int, measures: bool, gains: Array | None) -> Any:
        """Some rows of the current matrix, in room of the sink's that is not committed yet. Returns their bits."""
        count, columns = min(most_rows, self._rows - row), self._columns
        room = sink.reserve(2 * count * columns)
        self._read_into((self._matrix * self._rows + row) * columns, room)
        bits = numpy.frombuffer(room, numpy.uint16)
        merge = compiled(Variant(self._tensor.dtype, math.gcd(count, 4), self._block, measures, gains is not None))
        addresses = [array.ctypes.data for array in (bits, self._left[row:], self._right, self._sums)]
        merge(
            *addresses, None if gains is None else gains.ctypes.data, count, columns, self._edit.rank, self._edit.scale
        )
        return bits

    def _take_sums(self, measure: Measure, weight: float, elements: int) -> None:
        kept, delta, base = self._sums.sum(1, numpy.float64).tolist()
        measure.add_sums(kept, delta, base, weight, elements)
        self._sums[:] = 0
