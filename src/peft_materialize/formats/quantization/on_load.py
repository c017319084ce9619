"""Reproduces the rounding that bitsandbytes applies when a trainer loads a float base in 4 or 8 bits, as in QLoRA.

The adapter was trained against the rounded weights, so those are what it must be merged into.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from peft_materialize.formats.tensors.dtypes import ceil_div, torch_dtype
from peft_materialize.formats.tensors.sources import Computed, Source

from .dequantized import Dequantized

if TYPE_CHECKING:
    import torch

_BLOCK = 64  # weights that share a scale
_NESTED_BLOCK = 256  # scales that share a second scale, in double quantization
# The values that the 4-bit codes stand for, sorted.
_TABLES = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(value / 12 for value in (-12, -8, -6, -4, -3, -2, -1 / 16, 0, 1 / 16, 2, 3, 4, 6, 8, 12)),
}  # fmt: skip


@dataclass(frozen=True)
class OnLoad:
    """How a trainer had bitsandbytes quantize the base."""

    kind: str  # a value of --base-quantization, such as "nf4-double"
    skipped: tuple[str, ...] | None = None  # llm_int8_skip_modules, which replaces the usual exceptions
    experts: str | None = None  # the kind of the fused experts, which bitsandbytes leaves whole unless a trainer asks


def stated_on_load(settings: Any) -> OnLoad | None:
    """Return what a `quantization_config` asks of bitsandbytes, or None if it asks nothing of it."""
    if not isinstance(settings, dict):
        return None
    listed = settings.get("llm_int8_skip_modules")
    skipped = tuple(map(str, listed)) if isinstance(listed, list) else None
    if settings.get("load_in_8bit"):
        return OnLoad("none" if settings.get("llm_int8_has_fp16_weight") else "int8", skipped)
    kind = str(settings.get("bnb_4bit_quant_type", "fp4"))
    if not settings.get("load_in_4bit") or kind not in _TABLES:
        return None
    if settings.get("bnb_4bit_use_double_quant"):
        kind += "-double"
    return OnLoad(kind, skipped)


def as_loaded(weight: Source, kind: str) -> Dequantized:
    """Return a weight of shape (out, in) as it is after bitsandbytes has quantized and dequantized it."""
    result = _Int8(weight) if kind == "int8" else _FourBit(weight, kind)
    result.stated_dtype = weight.dtype
    return result


def _blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    """Reshape flat values to fp32 rows of `size`, with the last one padded with zeros."""
    import torch

    return torch.nn.functional.pad(values.float(), (0, -len(values) % size)).view(-1, size)


def _nearest(blocks: torch.Tensor, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Divide each block by its absmax, and round it to a sorted table. Return the rounded blocks and the absmaxes."""
    import torch

    absmax = blocks.abs().amax(1, keepdim=True)
    normalized = blocks * (1 / absmax.clamp(min=1e-38))
    midpoints = (table[1:] + table[:-1]) / 2
    codes = torch.bucketize(normalized, midpoints, out_int32=True)
    return table.index_select(0, codes.view(-1)).view(blocks.shape), absmax


def _eight_bit_table() -> torch.Tensor:
    """Return the 256 values of bitsandbytes' dynamic 8-bit type, sorted.

    They are 0, 1, and for each k from 0 to 6, ± 10^(k − 6) times the midpoints of 2^k equal steps from 0.1 to 1.
    """
    import torch

    edges = [torch.linspace(0.1, 1, 2**k + 1, dtype=torch.float32, device="cpu") for k in range(7)]
    positive = torch.cat([10.0 ** (k - 6) * ((ends[1:] + ends[:-1]) / 2) for k, ends in enumerate(edges)])
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])


class _RoundedScales(Computed):
    """The blocks' scales after double quantization. They are rounded around their mean, which takes a whole pass."""

    def __init__(self, weight: Source) -> None:
        super().__init__((ceil_div(weight.numel, _BLOCK),), "F32")
        self._weight = weight

    def compute(self) -> torch.Tensor:
        import torch

        size = self._weight.numel
        step = 1 << 18
        parts = (_blocks(self._weight.read(start, min(start + step, size)), _BLOCK) for start in range(0, size, step))
        scales = torch.cat([part.abs().amax(1) for part in parts])
        mean = float(scales.double().numpy().mean())  # numpy's sum does not depend on the number of threads
        normalized, absmax = _nearest(_blocks(scales - mean, _NESTED_BLOCK), _eight_bit_table())
        return (normalized * absmax).view(-1)[: self.numel] + mean


class _FourBit(Dequantized):
    def __init__(self, weight: Source, kind: str) -> None:
        super().__init__(weight.shape, _BLOCK)
        self._weight = weight
        self._table = _TABLES[kind.removesuffix("-double")]
        self._scales = _RoundedScales(weight) if kind.endswith("-double") else None

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        blocks = _blocks(self._weight.read(first * _BLOCK, min(last * _BLOCK, self.numel)), _BLOCK)
        normalized, scales = _nearest(blocks, torch.tensor(self._table, dtype=torch.float32, device="cpu"))
        if self._scales:
            scales = self._scales.read(first, last)[:, None]
        return normalized.mul_(scales).to(torch_dtype(self._weight.dtype)).float()


class _Int8(Dequantized):
    def __init__(self, weight: Source) -> None:
        super().__init__(weight.shape, weight.shape[1])
        self._weight = weight

    def decode(self, first: int, last: int) -> torch.Tensor:
        width = self.shape[1]
        rows = self._weight.read(first * width, last * width).view(-1, width)
        rows = rows.half().float()  # bitsandbytes casts to fp16 first
        absmax = rows.abs().amax(1, keepdim=True)
        codes = (rows * (127 / absmax)).nan_to_num_(0).round_()
        return codes * absmax * (1 / 127)
