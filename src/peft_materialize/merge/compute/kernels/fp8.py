"""Writing a matrix as FP8 with a scale for each row. The merged values go from fp32 to FP8 in one rounding.

The codes and the scales may lie in different shards, so each of the two is computed by a pass of its own.
"""

import torch
from torch import Tensor

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.sink import Sink
from peft_materialize.formats.quantization.codes import e4m3_values
from peft_materialize.formats.tensors.dtypes import byte_view, torch_dtype
from peft_materialize.merge.compute.plan import Fp8Rows, PlannedTensor

from .measure import Measure
from .stochastic import StochasticRounder
from .tiles import Renderer

_LARGEST, _LEAST_NORMAL = 448.0, 2.0**-6  # of E4M3
_LEAST_SCALE = 2.0**-100  # for a row of zeros


def write_fp8(tensor: PlannedTensor, device: torch.device, stochastic: bool, sink: Sink) -> Measure | None:
    """For codes that change, returns how much of the change they have over the base, quantized in the same way."""
    assert tensor.fp8
    rounder = StochasticRounder(tensor.seed or tensor.name) if stochastic and tensor.changes else None
    measure = Measure()
    for row, before, after, weight in Renderer(tensor, device).edited_tiles():
        after = after.float().cpu()
        scales = _scales(after, row, tensor.fp8)
        if not scales.isfinite().all():
            raise MaterializeError(
                f"{tensor.name} has NaN or infinity, which FP8 cannot hold", "check the inputs for bad values"
            )
        if tensor.fp8.part == "scales":
            _write(scales.to(torch_dtype(tensor.dtype)), sink)
            continue
        noise = rounder.noise(after) if rounder else None
        codes = _codes(after / scales, noise)
        _write(codes, sink)
        if weight:
            base = before.float()
            base_scales = _scales(base, row, tensor.fp8)
            moved = e4m3_values(codes) * scales - e4m3_values(_codes(base / base_scales, noise)) * base_scales
            measure.add(base, after, base + moved, weight)
    measure.extrapolate_base(tensor.source.numel)
    return measure if tensor.changes and tensor.fp8.part == "codes" else None


def _write(values: Tensor, sink: Sink) -> None:
    sink.reserve(values.nbytes)[:] = byte_view(values)
    sink.commit(values.nbytes)


def _scales(tile: Tensor, row: int, fp8: Fp8Rows) -> Tensor:
    """(rows, 1), in fp32, of values that the scales' own dtype holds."""
    scales = (tile.abs().amax(1, keepdim=True) / _LARGEST).clamp_(min=_LEAST_SCALE)
    if fp8.old_grid:
        # A power of two only moves each code's exponent. So the base's values stay exact, and gain no second error.
        old = fp8.old_grid.scales_of_rows(row, row + len(tile))[:, :1].abs()
        doublings = (scales / old).log2_().sub_(1e-6).ceil_()
        scales = torch.where(old > 0, old * doublings.exp2_(), scales)
    return scales.to(torch_dtype(fp8.scale_dtype)).float()


def _codes(values: Tensor, noise: Tensor | None) -> Tensor:
    """Round to nearest, or with 16 bits of noise to either neighbour, so that the mean is exact. Changes `values`."""
    values.clamp_(-_LARGEST, _LARGEST)
    if noise is None:
        return values.to(torch.float8_e4m3fn)
    sizes = values.abs()
    # Subnormal codes have the step of the least normal ones, so they are moved up among those to be rounded.
    lift = sizes.clone().lt_(_LEAST_NORMAL).mul_(_LEAST_NORMAL)  # by way of bools, it is several times slower
    # E4M3 keeps 3 of an fp32's 23 bits of mantissa: add noise to the other 20, and cut them off.
    bits = sizes.add_(lift).view(torch.int32).add_(noise, alpha=16).add_(8).bitwise_and_(-(1 << 20))
    return bits.view(torch.float32).sub_(lift).copysign_(values).to(torch.float8_e4m3fn)
