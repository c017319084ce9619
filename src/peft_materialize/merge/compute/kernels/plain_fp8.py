"""The usual case of `--quantize fp8`, without torch: bf16 or fp16 weights with at most one LoRA, rounded to nearest.

`fp8.py` does the same in torch for every case, and is the easier one to read.
"""

import math
from typing import Any

import numpy

from peft_materialize.common.files.sink import Sink
from peft_materialize.formats.tensors.dtypes import ceil_div
from peft_materialize.formats.tensors.sources import Stored
from peft_materialize.merge.compute.plan import PlannedTensor

from .fp8_scales import LARGEST_CODE, LEAST_SCALE, not_finite_error
from .jit import address_of, widest_block
from .jit_fp8 import compile_encode, compile_measure, compile_row_maxima, compile_widen
from .measure import Measure, rows_of_a_tile, sample_weights
from .plain_lora import CompiledLora, only_lora


def is_plain_fp8(tensor: PlannedTensor) -> bool:
    """Return whether `write_plain_fp8` can write this tensor on this CPU."""
    source = tensor.source
    if not tensor.fp8 or not isinstance(source, Stored) or source.dtype not in ("BF16", "F16"):
        return False
    return (not tensor.changes or only_lora(tensor) is not None) and widest_block() > 0


def write_plain_fp8(tensor: PlannedTensor, sink: Sink) -> Measure | None:
    """Write the codes or the scales of a matrix. For the codes of a changed one, return the measure of its rounding."""
    assert tensor.fp8
    dtype = tensor.source.dtype
    _, rows, columns = tensor.grid
    lanes = math.gcd(columns, widest_block())
    edit = only_lora(tensor)
    lora = CompiledLora(edit, rows, columns) if edit else None
    tile_rows = rows_of_a_tile(rows, columns, edit.rank if edit else 0)
    tiles = ceil_div(rows, tile_rows)
    writes_codes = tensor.fp8.part == "codes"

    weights = [0.0] * tiles
    if lora:
        lora.load(matrix=0)
        if writes_codes:
            weights = sample_weights([lora.row_energies()], tile_rows, tiles, lora.experts)

    base_tile = numpy.empty((tile_rows, columns), numpy.uint16)
    merged_tile = numpy.empty((tile_rows, columns), numpy.float32)
    measure = Measure(noise=0.0)
    for row, sample_weight in zip(range(0, rows, tile_rows), weights, strict=True):
        base = base_tile[: rows - row]
        merged = merged_tile[: rows - row]
        tensor.source.read_into(row * columns, base.data.cast("B"))
        _call(compile_widen(dtype, lanes), base, merged)
        base_scales = _row_scales(merged, tensor, lanes) if sample_weight else None
        if lora:
            lora.add_to(address_of(merged), "F32", row, len(merged))
        scales = _row_scales(merged, tensor, lanes)

        if writes_codes:
            _call(compile_encode(lanes), merged, scales, sink.reserve(merged.size))
            sink.commit(merged.size)
        else:
            stored = (scales.view(numpy.uint32) >> 16).astype(numpy.uint16) if tensor.dtype == "BF16" else scales
            sink.reserve(stored.nbytes)[:] = stored.tobytes()
            sink.commit(stored.nbytes)

        if sample_weight:
            sums = numpy.zeros((4, columns), numpy.float32)
            _call(compile_measure(dtype, lanes), base, base_scales, merged, scales, sums)
            kept, delta, base_squares, noise = sums.sum(1, numpy.float64).tolist()
            measure.add_sums(kept, delta, base_squares, sample_weight, merged.size)
            measure.add_noise(noise, sample_weight)
    measure.extrapolate_base(tensor.source.numel)
    return measure if lora and writes_codes else None


def _call(function: Any, tile: Any, *others: Any) -> None:
    """Call a function of `jit_fp8.py` on some arrays, the first of which has the tile's shape."""
    function(address_of(tile), *map(address_of, others), *tile.shape)


def _row_scales(values: Any, tensor: PlannedTensor, lanes: int) -> Any:
    """Return each row's scale in fp32, already rounded to the dtype in which the scales are stored."""
    assert tensor.fp8
    maxima = numpy.empty(len(values), numpy.float32)
    _call(compile_row_maxima(lanes), values, maxima)
    if not numpy.isfinite(maxima).all():
        raise not_finite_error(tensor.name)
    scales = numpy.maximum(maxima / numpy.float32(LARGEST_CODE), numpy.float32(LEAST_SCALE))
    if tensor.fp8.scale_dtype == "BF16":  # round to nearest, with ties to even
        bits = scales.view(numpy.uint32)
        bits += 0x7FFF + ((bits >> 16) & 1)
        bits &= 0xFFFF0000
    return scales
