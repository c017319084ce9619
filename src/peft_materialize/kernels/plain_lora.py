"""The usual case without torch: one LoRA on bf16 or fp16 weights, on the CPU, rounded to nearest."""

import math
from collections.abc import Callable
from typing import Any

import numpy

from ..plan.edits import LowRank
from ..plan.plan import Change, PlannedTensor
from ..storage.sink import Sink
from .decoding_code import fastest_reader
from .lora_code import Variant, compiled
from .machine_code import widest_block
from .measure import Measure, rows_of_a_tile, sample_weights

_GREATEST_RANK = 128  # above it, a BLAS is faster
_F16_INFINITY = 0x7C00


def is_one_lora(tensor: PlannedTensor) -> bool:
    match tensor.changes:
        case [Change([LowRank(rank=rank)], strength=1, old_rows=None)] if rank <= _GREATEST_RANK:
            keeps_its_dtype = tensor.source.dtype == tensor.dtype and not tensor.fp8
            return keeps_its_dtype and tensor.dtype in ("BF16", "F16") and widest_block() > 0
    return False


def _factors(edit: LowRank, matrix: int, rows: int) -> tuple[Any, Any]:
    """(rows, r) and (r, columns)."""
    expert = matrix if edit.expert is None else edit.expert
    size = edit.a.numel // edit.experts
    a = edit.a.floats(expert * size, (expert + 1) * size).reshape(edit.rank, -1)
    b = edit.b.floats(0, edit.b.numel).reshape(edit.b.shape[0], -1)[:, expert :: edit.experts]
    left, right = (a.T, b.T) if edit.transposed else (b, a)
    return numpy.ascontiguousarray(left[edit.first_row : edit.first_row + rows]), right


def write_plain_lora(tensor: PlannedTensor, sink: Sink, look_for_errors: Callable[[], object]) -> Measure:
    """`look_for_errors` computes the tensor another way, and raises if it overflows."""
    source, [edit], measure = tensor.source, tensor.changes[0].edits, Measure()
    assert isinstance(edit, LowRank)
    matrices, rows, columns = tensor.grid
    tile_rows, block = rows_of_a_tile(rows, columns, edit.rank), math.gcd(columns, widest_block())
    starts, sums, is_suspect = range(0, rows, tile_rows), numpy.zeros((3, block), numpy.float32), False
    read_into = fastest_reader(source)
    for matrix in range(matrices):
        left, right = _factors(edit, matrix, rows)
        right = numpy.ascontiguousarray(right.reshape(edit.rank, -1, block).swapaxes(0, 1))
        greatest = float(numpy.abs(left).max()) * float(numpy.abs(right).max()) * edit.rank
        is_suspect |= not greatest * max(1, abs(edit.scale)) < 1e30
        energies = [numpy.einsum("ij,ij->i", left, left, dtype=numpy.float64)] if len(starts) > 1 else []
        weights = sample_weights(energies, tile_rows, len(starts), max(matrices, edit.experts))
        for row, weight in zip(starts, weights, strict=True):
            count = min(tile_rows, rows - row)
            room = sink.reserve(2 * count * columns)
            read_into((matrix * rows + row) * columns, room)
            bits = numpy.frombuffer(room, numpy.uint16)
            merge = compiled(Variant(tensor.dtype, math.gcd(count, 4), block, bool(weight)))
            addresses = (array.ctypes.data for array in (bits, left[row:], right, sums))
            merge(*addresses, count, columns, edit.rank, edit.scale)
            if weight:
                kept, delta, base = sums.sum(1, numpy.float64).tolist()
                measure.add_sums(kept, delta, base, weight, count * columns)
                sums[:] = 0
            is_suspect |= tensor.dtype == "F16" and bool((bits & 0x7FFF).max() >= _F16_INFINITY)
            sink.commit(len(room))
    if is_suspect:
        look_for_errors()
    measure.extend(source.numel)
    return measure
