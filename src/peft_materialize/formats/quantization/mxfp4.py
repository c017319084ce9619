"""MXFP4, as gpt-oss stores its experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.sources import Source

from .codes import unpack_e2m1
from .dequantized import Dequantized, expect
from .interface import FloatLayers, Format, Parts, Settings

if TYPE_CHECKING:
    import torch


class Mxfp4(Dequantized):
    """A stack of experts, as (experts, in, out): value = FP4 code · 2^(scale − 127), with a scale for 32 inputs.

    The unit of decoding is one such group of inputs, for all the outputs of one expert.
    """

    def __init__(self, blocks: Source, scales: Source) -> None:
        experts, outputs, groups, group_bytes = blocks.shape
        expect(scales.shape == blocks.shape[:3] and blocks.dtype == scales.dtype == "U8", "wrong sizes")
        super().__init__((experts, groups * group_bytes * 2, outputs), 2 * group_bytes * outputs)
        self._blocks = blocks
        self._scales = scales

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        _, outputs, groups, group_bytes = self._blocks.shape
        parts = []
        for expert in range(first // groups, (last - 1) // groups + 1):
            wanted = slice(max(first - expert * groups, 0), last - expert * groups)
            start = expert * outputs * groups
            stop = start + outputs * groups
            data = self._blocks.read(start * group_bytes, stop * group_bytes).view(outputs, groups, -1)[:, wanted]
            powers = torch.exp2(self._scales.read(start, stop).view(outputs, groups, 1)[:, wanted].float() - 127)
            values = unpack_e2m1(data.reshape(-1)).view(outputs, -1, 2 * group_bytes)
            parts.append(values.mul_(powers).view(outputs, -1).T)  # each expert is stored transposed
        return torch.cat(parts)


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if name.endswith("_blocks"):
        weight = name.removesuffix("_blocks")
        parts.put(weight, Mxfp4(parts.take(name), parts.take(f"{weight}_scales")))


def _with_float_layers(settings: Settings, floats: FloatLayers) -> Settings | None:
    # vLLM reads no list of layers for this format. It loads all experts as MXFP4, and every other layer as floats.
    return None if floats.new else settings


FORMAT = Format(_read, with_float_layers=_with_float_layers)
