"""Writes a matrix as FP8 (E4M3) with a scale for each row, in torch. The merge goes from fp32 to FP8 in one rounding.

The codes and the scales are two tensors, which may lie in different shards. So each is computed in a pass of its own.
"""

import torch
from torch import Tensor

from peft_materialize.common.files.sink import Sink
from peft_materialize.formats.quantization.codes import e4m3_values
from peft_materialize.formats.tensors.dtypes import byte_view, torch_dtype
from peft_materialize.merge.compute.plan import Fp8Rows, PlannedTensor

from .fp8_scales import LARGEST_CODE, LEAST_SCALE, not_finite_error
from .measure import Measure
from .stochastic import StochasticRounder
from .tiles import TorchWriter

_LEAST_NORMAL = 2.0**-6  # of E4M3


def write_fp8(tensor: PlannedTensor, device: torch.device, stochastic: bool, sink: Sink) -> Measure | None:
    """Write the codes or the scales of a matrix. For the codes of a changed one, return the measure of its rounding.

    The measure's `kept` compares the output with the base quantized in the same way, so that it is 0 for an output
    that holds none of the change. Its `noise` compares the output with the exact merge.
    """
    assert tensor.fp8
    rounder = StochasticRounder(tensor.seed or tensor.name) if stochastic and tensor.changes else None
    measure = Measure(noise=0.0)
    for row, before, after, sample_weight in TorchWriter(tensor, device).edited_tiles():
        merged = after.float().cpu()
        scales = _row_scales(merged, row, tensor.fp8)
        if not scales.isfinite().all():
            raise not_finite_error(tensor.name)
        if tensor.fp8.part == "scales":
            _write(scales.to(torch_dtype(tensor.dtype)), sink)
            continue
        random_bits = rounder.noise(merged) if rounder else None
        codes = _codes(merged / scales, random_bits)
        _write(codes, sink)
        if sample_weight:
            base = before.float()
            base_scales = _row_scales(base, row, tensor.fp8)
            written = e4m3_values(codes) * scales
            written_base = e4m3_values(_codes(base / base_scales, random_bits)) * base_scales
            measure.add(base, merged, base + (written - written_base), sample_weight)
            error = written.sub_(merged).view(-1)
            measure.add_noise(float(error.dot(error)), sample_weight)
    measure.extrapolate_base(tensor.source.numel)
    return measure if tensor.changes and tensor.fp8.part == "codes" else None


def _write(values: Tensor, sink: Sink) -> None:
    sink.reserve(values.nbytes)[:] = byte_view(values)
    sink.commit(values.nbytes)


def _row_scales(tile: Tensor, row: int, fp8: Fp8Rows) -> Tensor:
    """Return each row's scale as (rows, 1) in fp32, already rounded to the dtype in which the scales are stored."""
    scales = (tile.abs().amax(1, keepdim=True) / LARGEST_CODE).clamp_(min=LEAST_SCALE)
    if fp8.old_grid:
        # Multiplying the old scale by a power of two only shifts each code's exponent. So the base's values stay
        # exact, and are not rounded a second time.
        old = fp8.old_grid.scales_of_rows(row, row + len(tile))[:, :1].abs()
        doublings = (scales / old).log2_().sub_(1e-6).ceil_()
        scales = torch.where(old > 0, old * doublings.exp2_(), scales)
    return scales.to(torch_dtype(fp8.scale_dtype)).float()


def _codes(values: Tensor, random_bits: Tensor | None) -> Tensor:
    """Round to E4M3: to nearest, or stochastically if 16 random bits for each value are given. Overwrites `values`."""
    values.clamp_(-LARGEST_CODE, LARGEST_CODE)
    if random_bits is None:
        return values.to(torch.float8_e4m3fn)
    magnitudes = values.abs()
    # Subnormal codes have the same step as the least normal ones, so they are lifted among those to be rounded.
    lift = magnitudes.clone().lt_(_LEAST_NORMAL).mul_(_LEAST_NORMAL)  # a tensor of bools would be several times slower
    # E4M3 keeps 3 of an fp32's 23 bits of mantissa. So add noise to the other 20, and cut them off.
    bits = magnitudes.add_(lift).view(torch.int32).add_(random_bits, alpha=16).add_(8).bitwise_and_(-(1 << 20))
    return bits.view(torch.float32).sub_(lift).copysign_(values).to(torch.float8_e4m3fn)
