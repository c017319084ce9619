"""bitsandbytes: nf4, fp4 and int8. Its tensors name their own format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from peft_materialize.common.files.text import parse_object
from peft_materialize.formats.tensors.dtypes import CODES, torch_dtype
from peft_materialize.formats.tensors.sources import Source

from .dequantized import Dequantized, expect, unpack_nibbles
from .format import FloatLayers, Format, Parts, Settings, small_bytes, with_names

if TYPE_CHECKING:
    import torch


class FourBit(Dequantized):
    """value = table[nibble] · absmax[block]. With double quantization, absmax is coded the same way, plus an offset."""

    is_linear = True

    def __init__(self, parts: Parts, name: str, state: dict[str, Any]) -> None:
        self._block, self._rounded_to = int(state["blocksize"]), CODES[state["dtype"]]
        super().__init__(tuple(map(int, state["shape"])), self._block)
        packed = self._packed = parts.take(name)
        self._absmax, self._table = parts.take(f"{name}.absmax"), parts.take(f"{name}.quant_map")
        expect(packed.numel * packed.itemsize == (self.numel + 1) // 2, "wrong sizes")
        expect(self._absmax.numel == -(-self.numel // self._block), "wrong sizes")
        expect(self._table.numel == 16 and self._block % (2 * packed.itemsize) == 0, "wrong table or block size")
        self._nested = None
        if "nested_blocksize" in state:
            nested = parts.take(f"{name}.nested_absmax"), parts.take(f"{name}.nested_quant_map")
            self._nested = *nested, int(state["nested_blocksize"]), float(state["nested_offset"])

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        scales = self._absmax.read(first, last)
        if self._nested:
            absmax, table, block, offset = self._nested
            scales = (
                table.load()[scales.int()] * absmax.load()[torch.arange(first, last, device="cpu") // block] + offset
            )
        step = self._block // 2 // self._packed.itemsize
        data = self._packed.read(first * step, min(last * step, self._packed.numel)).view(torch.uint8)
        values = unpack_nibbles(data, self._table.load().float(), high_first=True)
        if short := (last - first) * self._block - len(values):
            values = torch.nn.functional.pad(values, (0, short))
        # bitsandbytes rounds to the recorded dtype, so those are the weights that the adapter was trained against.
        return values.view(-1, self._block).mul_(scales.float()[:, None]).to(torch_dtype(self._rounded_to)).float()


class Int8(Dequantized):
    """value = code · SCB[row] / 127"""

    is_linear = True

    def __init__(self, codes: Source, scales: Source) -> None:
        rows, width = codes.shape
        expect(codes.dtype == "I8" and scales.numel == rows, "wrong sizes")
        super().__init__(codes.shape, width)
        self._codes, self._scales = codes, scales

    def decode(self, first: int, last: int) -> torch.Tensor:
        width = self.shape[1]
        values = self._codes.read(first * width, last * width).view(-1, width)
        return values.float() * self._scales.read(first, last).float()[:, None] * (1 / 127)


def is_bitsandbytes_state(name: str) -> bool:
    return ".quant_state.bitsandbytes__" in name or name.endswith(".SCB")


def read(parts: Parts, name: str, settings: Settings) -> None:
    if ".quant_state.bitsandbytes__" in name:
        weight, state = name.partition(".quant_state.")[0], parse_object(small_bytes(parts.take(name)), name)
        parts.put(weight, FourBit(parts, weight, state))
    elif name.endswith(".SCB"):
        module = name.removesuffix(".SCB")
        tiling = parts.take_if_there(f"{module}.weight_format")
        expect(tiling is None or not tiling.load().any(), "a tiled weight_format")
        parts.put(f"{module}.weight", Int8(parts.take(f"{module}.weight"), parts.take(name)))


def leave_out(settings: Settings, floats: FloatLayers) -> Settings:
    return with_names(settings, "llm_int8_skip_modules", floats)


FORMAT = Format(read, leave_out=leave_out)
