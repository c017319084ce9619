"""Unpacks the codes of a quantized matrix to fp32, before any scale is applied.

Each class decodes whole rows into new memory, which the caller may change.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import ceil_div
from peft_materialize.formats.tensors.sources import Source

from .dequantized import Dequantized, expect

if TYPE_CHECKING:
    import torch


class ByteCodes(Dequantized):
    """Codes of one byte each: FP8 or int8."""

    def __init__(self, stored: Source) -> None:
        expect(stored.dtype in ("F8_E4M3", "F8_E5M2", "I8"), f"codes of type {stored.dtype}")
        super().__init__(stored.shape, stored.shape[-1])
        self.stored = stored

    def decode(self, first: int, last: int) -> torch.Tensor:
        codes = self.stored.read(first * self.shape[-1], last * self.shape[-1])
        return e4m3_values(codes) if self.stored.dtype == "F8_E4M3" else codes.float()


class PackedInts(Dequantized):
    """Integer codes. Each row packs `width` unsigned fields of `bits` bits, little-endian. A code is field + offset."""

    def __init__(self, stored: Source, bits: int, width: int, offset: int = 0) -> None:
        *rows, words = stored.shape
        expect(stored.dtype in ("I32", "U32") and 1 <= bits <= 8, f"{bits}-bit codes in {stored.dtype}")
        expect(words == ceil_div(width * bits, 32), "wrong sizes")
        super().__init__((*rows, width), width)
        self.stored = stored
        self.bits = bits
        self.offset = offset

    def decode(self, first: int, last: int) -> torch.Tensor:
        words = self.stored.shape[-1]
        packed = self.stored.read(first * words, last * words).view(-1, words)
        values = unpack_fields(packed, self.bits)[:, : self.shape[-1]].float().contiguous()
        return values.add_(self.offset) if self.offset else values


class PackedFp4(Dequantized):
    """FP4 (E2M1) codes, two to a byte, with the first in the low half."""

    def __init__(self, stored: Source) -> None:
        expect(stored.dtype == "U8", f"4-bit floats in {stored.dtype}")
        super().__init__((*stored.shape[:-1], 2 * stored.shape[-1]), 2 * stored.shape[-1])
        self.stored = stored

    def decode(self, first: int, last: int) -> torch.Tensor:
        return unpack_e2m1(self.stored.read(first * self.stored.shape[-1], last * self.stored.shape[-1]))


def e4m3_values(codes: torch.Tensor) -> torch.Tensor:
    """Convert FP8 (E4M3) codes to fp32, several times faster than torch's cast does.

    A code's bits, shifted into place in an fp16, give its value divided by 256.
    """
    import torch

    signed = codes.view(torch.int8)
    has_nan = signed.amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF
    if has_nan:  # which the shift would turn into a number
        return codes.float()
    fp16_bits = signed.short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return fp16_bits.view(torch.float16).float().mul_(256)


def unpack_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Convert bytes of FP4 (E2M1) codes to twice as many fp32 values.

    A code's bits, shifted into place in an fp16, give its value divided by 2¹⁴.
    """
    import torch

    halves = unpack_fields(packed.view(1, -1), 4).view(-1).short()
    halves.bitwise_left_shift_(12).bitwise_right_shift_(3)  # the sign spreads over the top four bits
    return halves.bitwise_and_(~0x7000).view(torch.float16).float().mul_(1 << 14)


def unpack_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Split each row of a matrix of words into unsigned fields of `bits` bits. Leftover bits are dropped."""
    import torch

    data = words.view(torch.uint8)
    if bits == 8:
        return data
    if bits == 4:  # spread each byte over two
        wide = data.short()
        return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    starts = torch.arange(data.shape[1] * 8 // bits, device="cpu") * bits
    pairs = data.int()  # a field lies within a byte and the next
    pairs[:, :-1] |= pairs[:, 1:] << 8
    return (pairs[:, starts // 8] >> (starts % 8).int()) & ((1 << bits) - 1)
