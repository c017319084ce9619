"""Float weights as a trainer sees them after bitsandbytes has quantized them on loading, as in QLoRA."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from peft_materialize.formats.tensors.dtypes import torch_dtype
from peft_materialize.formats.tensors.sources import Computed, Source

from .dequantized import Dequantized

if TYPE_CHECKING:
    import torch

_BLOCK, _NESTED_BLOCK = 64, 256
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
    kind: str  # a value of --base-quantization
    skipped: tuple[str, ...] | None = None  # llm_int8_skip_modules, which takes the place of the usual ones


def stated_on_load(settings: Any) -> OnLoad | None:
    """What a `quantization_config` asks of bitsandbytes, if it is one of bitsandbytes'."""
    if not isinstance(settings, dict):
        return None
    listed = settings.get("llm_int8_skip_modules")
    skipped = tuple(map(str, listed)) if isinstance(listed, list) else None
    if settings.get("load_in_8bit"):
        return OnLoad("none" if settings.get("llm_int8_has_fp16_weight") else "int8", skipped)
    if not settings.get("load_in_4bit") or (table := str(settings.get("bnb_4bit_quant_type", "fp4"))) not in _TABLES:
        return None
    return OnLoad(table + ("-double" if settings.get("bnb_4bit_use_double_quant") else ""), skipped)


def as_loaded(weight: Source, kind: str) -> Dequantized:
    """`weight` is (out, in)."""
    result = _Int8(weight) if kind == "int8" else _FourBit(weight, kind)
    result.nominal = weight.dtype
    return result


def _blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    import torch

    return torch.nn.functional.pad(values.float(), (0, -len(values) % size)).view(-1, size)


def _nearest(blocks: torch.Tensor, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block as entries of a sorted table, and the greatest magnitudes that they are shares of."""
    import torch

    greatest = blocks.abs().amax(1, keepdim=True)
    shares = blocks * (1 / greatest.clamp(min=1e-38))
    codes = torch.bucketize(shares, (table[1:] + table[:-1]) / 2, out_int32=True)
    return table.index_select(0, codes.view(-1)).view(blocks.shape), greatest


def _eight_bit_table() -> torch.Tensor:
    """Zero, one, and ± the middles of 2^k equal steps from 0.1 to 1, times 10^(k − 6), for k up to 6."""
    import torch

    edges = [torch.linspace(0.1, 1, 2**k + 1, dtype=torch.float32, device="cpu") for k in range(7)]
    positive = torch.cat([10.0 ** (k - 6) * ((ends[1:] + ends[:-1]) / 2) for k, ends in enumerate(edges)])
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])


class _RoundedScales(Computed):
    """Double quantization rounds the blocks' scales to 8 bits around their mean, which takes a pass of its own."""

    def __init__(self, weight: Source) -> None:
        super().__init__((-(-weight.numel // _BLOCK),), "F32")
        self._weight = weight

    def compute(self) -> torch.Tensor:
        import torch

        size, step = self._weight.numel, 1 << 18
        parts = (_blocks(self._weight.read(start, min(start + step, size)), _BLOCK) for start in range(0, size, step))
        scales = torch.cat([part.abs().amax(1) for part in parts])
        mean = float(scales.double().numpy().mean())  # numpy's sum does not depend on the number of threads
        shares, greatest = _nearest(_blocks(scales - mean, _NESTED_BLOCK), _eight_bit_table())
        return (shares * greatest).view(-1)[: self.numel] + mean


class _FourBit(Dequantized):
    def __init__(self, weight: Source, kind: str) -> None:
        super().__init__(weight.shape, _BLOCK)
        self._weight, self._table = weight, _TABLES[kind.removesuffix("-double")]
        self._scales = _RoundedScales(weight) if kind.endswith("-double") else None

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        blocks = _blocks(self._weight.read(first * _BLOCK, min(last * _BLOCK, self.numel)), _BLOCK)
        shares, scales = _nearest(blocks, torch.tensor(self._table, dtype=torch.float32, device="cpu"))
        scales = self._scales.read(first, last)[:, None] if self._scales else scales
        return shares.mul_(scales).to(torch_dtype(self._weight.dtype)).float()


class _Int8(Dequantized):
    def __init__(self, weight: Source) -> None:
        super().__init__(weight.shape, weight.shape[1])
        self._weight = weight

    def decode(self, first: int, last: int) -> torch.Tensor:
        width = self.shape[1]
        rows = self._weight.read(first * width, last * width).view(-1, width).half().float()  # it casts to fp16 first
        greatest = rows.abs().amax(1, keepdim=True)
        return (rows * (127 / greatest)).nan_to_num_(0).round_() * greatest * (1 / 127)
