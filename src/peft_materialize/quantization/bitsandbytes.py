"""bitsandbytes: nf4, fp4 and int8. Its tensors name their own format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..storage.text import parse_object
from ..tensors.dtypes import CODES, byte_view, torch_dtype
from ..tensors.sources import Source, Stored, Tensors
from .dequantized import Dequantized, expect, unpack_nibbles

if TYPE_CHECKING:
    import torch


class FourBit(Dequantized):
    """value = table[nibble] · absmax[block]. With double quantization, absmax is coded the same way, plus an offset."""

    is_linear = True

    def __init__(self, tensors: Tensors, name: str, state: dict[str, Any]) -> None:
        self._block, self._rounded_to = int(state["blocksize"]), CODES[state["dtype"]]
        super().__init__(tuple(map(int, state["shape"])), self._block)
        packed = self._packed = tensors[name]
        self._absmax, self._table = tensors.pop(f"{name}.absmax"), tensors.pop(f"{name}.quant_map")
        expect(packed.numel * packed.itemsize == (self.numel + 1) // 2, "wrong sizes")
        expect(self._absmax.numel == -(-self.numel // self._block), "wrong sizes")
        expect(self._table.numel == 16 and self._block % (2 * packed.itemsize) == 0, "wrong table or block size")
        self._nested = None
        if "nested_blocksize" in state:
            parts = tensors.pop(f"{name}.nested_absmax"), tensors.pop(f"{name}.nested_quant_map")
            self._nested = *parts, int(state["nested_blocksize"]), float(state["nested_offset"])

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


def restore(tensors: Tensors, name: str, settings: dict[str, Any]) -> None:
    if ".quant_state.bitsandbytes__" in name:
        raw, weight = tensors.pop(name), name.partition(".quant_state.")[0]
        data = raw.file.read(raw.offset, raw.numel) if isinstance(raw, Stored) else bytes(byte_view(raw.load()))
        tensors[weight] = FourBit(tensors, weight, parse_object(data, name))
    elif name.endswith(".SCB"):
        module = name.removesuffix(".SCB")
        tiling = tensors.pop(f"{module}.weight_format", None)
        expect(tiling is None or not tiling.load().any(), "a tiled weight_format")
        tensors[f"{module}.weight"] = Int8(tensors[f"{module}.weight"], tensors.pop(name))
