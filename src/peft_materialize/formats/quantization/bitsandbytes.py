"""bitsandbytes' nf4, fp4 and int8. The names of the tensors show the format, so no config is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from peft_materialize.common.files.text import parse_object
from peft_materialize.formats.tensors.dtypes import CODES, ceil_div, torch_dtype
from peft_materialize.formats.tensors.sources import Source

from .dequantized import Dequantized, expect
from .interface import FloatLayers, Format, Parts, Settings, small_bytes, with_skipped_layers

if TYPE_CHECKING:
    import torch


class _DoubleQuantization(NamedTuple):
    absmax: Source
    table: Source
    block_size: int
    offset: float


class FourBit(Dequantized):
    """A weight in nf4 or fp4: value = table[code] · absmax[block].

    With double quantization, absmax is itself quantized in the same way, around an offset.
    """

    is_linear = True

    def __init__(self, parts: Parts, name: str, state: dict[str, Any]) -> None:
        self._block_size = int(state["blocksize"])
        self._rounded_to = CODES[state["dtype"]]
        super().__init__(tuple(map(int, state["shape"])), self._block_size)
        self._packed = parts.take(name)
        self._absmax = parts.take(f"{name}.absmax")
        self._table = parts.take(f"{name}.quant_map")
        itemsize = self._packed.itemsize  # FSDP needs the bytes stored as a wider dtype
        expect(self._packed.numel * itemsize == ceil_div(self.numel, 2), "wrong sizes")
        expect(self._absmax.numel == ceil_div(self.numel, self._block_size), "wrong sizes")
        expect(self._table.numel == 16 and self._block_size % (2 * itemsize) == 0, "wrong table or block size")
        self._nested = None
        if "nested_blocksize" in state:
            self._nested = _DoubleQuantization(
                absmax=parts.take(f"{name}.nested_absmax"),
                table=parts.take(f"{name}.nested_quant_map"),
                block_size=int(state["nested_blocksize"]),
                offset=float(state["nested_offset"]),
            )

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        scales = self._absmax.read(first, last)
        if self._nested:
            nested = self._nested
            nested_blocks = torch.arange(first, last, device="cpu") // nested.block_size
            scales = nested.table.load()[scales.int()] * nested.absmax.load()[nested_blocks] + nested.offset
        items_per_block = self._block_size // 2 // self._packed.itemsize
        packed = self._packed.read(first * items_per_block, min(last * items_per_block, self._packed.numel))
        values = _look_up_codes(packed.view(torch.uint8), self._table.load().float())
        padding = (last - first) * self._block_size - len(values)  # the last block may be short
        if padding:
            values = torch.nn.functional.pad(values, (0, padding))
        values = values.view(-1, self._block_size).mul_(scales.float()[:, None])
        # bitsandbytes rounds to the recorded dtype, so those are the weights that the adapter was trained against.
        return values.to(torch_dtype(self._rounded_to)).float()


def _look_up_codes(packed: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Return two entries of the table for each byte, first for its high half and then for its low half.

    Each pair of fp32 values is fetched as one 64-bit word, which halves the lookups.
    """
    import torch

    byte = torch.arange(256, device="cpu")
    pairs = torch.stack((table[byte >> 4], table[byte & 15]), 1).view(torch.int64).view(-1)
    return pairs.index_select(0, packed.int()).view(torch.float32)


class Int8(Dequantized):
    """A weight in LLM.int8: value = code · SCB[row] / 127."""

    is_linear = True

    def __init__(self, codes: Source, scales: Source) -> None:
        rows, width = codes.shape
        expect(codes.dtype == "I8" and scales.numel == rows, "wrong sizes")
        super().__init__(codes.shape, width)
        self._codes = codes
        self._scales = scales

    def decode(self, first: int, last: int) -> torch.Tensor:
        width = self.shape[1]
        values = self._codes.read(first * width, last * width).view(-1, width)
        return values.float() * self._scales.read(first, last).float()[:, None] * (1 / 127)


def is_bitsandbytes_state(name: str) -> bool:
    """Return whether a tensor's name marks a layer that bitsandbytes has quantized."""
    return ".quant_state.bitsandbytes__" in name or name.endswith(".SCB")


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if ".quant_state.bitsandbytes__" in name:
        weight = name.partition(".quant_state.")[0]
        state = parse_object(small_bytes(parts.take(name)), name)  # JSON, stored as a tensor of bytes
        parts.put(weight, FourBit(parts, weight, state))
    elif name.endswith(".SCB"):
        module = name.removesuffix(".SCB")
        tiling = parts.take_optional(f"{module}.weight_format")
        expect(tiling is None or not tiling.load().any(), "a tiled weight_format")
        parts.put(f"{module}.weight", Int8(parts.take(f"{module}.weight"), parts.take(name)))


def _with_float_layers(settings: Settings, floats: FloatLayers) -> Settings:
    return with_skipped_layers(settings, "llm_int8_skip_modules", floats)


FORMAT = Format(_read, with_float_layers=_with_float_layers)
