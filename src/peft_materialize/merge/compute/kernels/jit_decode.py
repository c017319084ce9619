"""Machine code that decodes quantized weights, (code − zero) · scale, to 16 bits.

It makes one pass over the weights, where `Scaled.decode` makes about eight in torch. The results have the same bits,
because the same fp32 operations run in the same order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
from llvmlite import ir

from peft_materialize.formats.quantization.codes import ByteCodes, PackedFp4, PackedInts
from peft_materialize.formats.quantization.scaled import Scaled
from peft_materialize.formats.tensors.sources import Source

from .jit import BYTE, HALF, INDEX, POINTER, FunctionBuilder

_LANES = 16
_BYTES = ir.VectorType(BYTE, _LANES)


class _CodeType(NamedTuple):
    kind: str  # "F8_E4M3", "E2M1", "I8" or "unsigned"
    bits: int
    offset: int = 0  # which is added to an unsigned field


def fastest_reader(source: Source) -> Callable[[int, memoryview], None]:
    """Return a function like `source.read_into` for whole rows of a BF16 or F16 source, compiled if that helps."""
    if not isinstance(source, Scaled) or source.biases or source.column_blocks:
        return source.read_into
    width = source.shape[-1]
    block_columns = min(source.block[1], width)
    if width % block_columns or block_columns % _LANES:
        return source.read_into
    match source.codes:
        case ByteCodes(stored=stored) if stored.dtype in ("F8_E4M3", "I8"):
            code_type = _CodeType(stored.dtype, 8)
        case PackedInts(stored=stored, bits=4 | 8 as bits, offset=offset):
            code_type = _CodeType("unsigned", bits, offset)
        case PackedFp4(stored=stored):
            code_type = _CodeType("E2M1", 4)
        case _:
            return source.read_into
    return functools.partial(_read_rows, source, stored, code_type)


def _read_rows(source: Scaled, stored: Source, code_type: _CodeType, start: int, buffer: memoryview) -> None:
    weights = numpy.frombuffer(buffer, numpy.uint16)
    first_row = start // source.shape[-1]
    last_row = (start + weights.size) // source.shape[-1]
    scales = source.scales_of_rows(first_row, last_row).contiguous().numpy()
    if not numpy.isfinite(scales).all():  # the compiled rounding can turn some kinds of NaN into zero
        source.read_into(start, buffer)
        return
    if source.zeros:
        zeros = source.for_rows(source.zeros, first_row, last_row).contiguous().numpy()
    else:
        zeros = numpy.zeros_like(scales)
    packed = numpy.empty(weights.size * code_type.bits // 8, numpy.uint8)
    stored.read_into(first_row * stored.shape[-1], packed.data)
    addresses = [array.ctypes.data for array in (weights, packed, scales, zeros)]
    _compile_decoder(code_type, source.dtype)(*addresses, scales.size, weights.size // scales.size)


@functools.cache
def _compile_decoder(code_type: _CodeType, dtype: str) -> Callable[..., None]:
    return _DecoderBuilder(code_type, dtype).compile()


class _DecoderBuilder(FunctionBuilder):
    """Builds a function that decodes `groups` groups of `group_size` codes, each with one scale and one zero point."""

    def __init__(self, code_type: _CodeType, dtype: str) -> None:
        super().__init__([POINTER] * 4 + [INDEX] * 2, _LANES)
        code = self.code
        weights, packed, scales, zeros, groups, group_size = self.arguments
        with self.loop(groups, 1) as group:
            scale = self.broadcast_item(scales, group)
            zero = self.broadcast_item(zeros, group)
            with self.loop(group_size, _LANES) as column:
                index = code.add(code.mul(group, group_size), column)
                values = self._to_floats(self._unpack(packed, index, code_type.bits), code_type)
                scaled = code.fmul(code.fsub(values, zero), scale)
                code.store(self.round(scaled, dtype), self.address(weights, index, HALF), align=2)

    def _unpack(self, packed: Any, index: Any, bits: int) -> Any:
        """Load the codes from `index` on, as a vector with one byte for each."""
        code = self.code
        if bits == 8:
            return code.load(self.address(packed, index, BYTE), typ=_BYTES, align=1)
        # Widen each byte to two, and move its upper four bits into the second.
        narrow_type = ir.VectorType(BYTE, _LANES // 2)
        wide_type = ir.VectorType(HALF, _LANES // 2)
        pairs = code.load(self.address(packed, code.lshr(index, INDEX(1)), BYTE), typ=narrow_type, align=1)
        wide = code.zext(pairs, wide_type)
        spread = code.and_(code.or_(wide, code.shl(wide, wide_type(4))), wide_type(0x0F0F))
        return code.bitcast(spread, _BYTES)

    def _to_floats(self, codes: Any, code_type: _CodeType) -> Any:
        """Convert codes to fp32. Small floats go through an fp16's bits, as in `e4m3_values` and `unpack_e2m1`."""
        code = self.code
        floats = self.floats
        halves = self.halves
        if code_type.kind == "I8":
            return code.sitofp(codes, floats)
        if code_type.kind == "unsigned":
            return code.fadd(code.uitofp(codes, floats), floats(float(code_type.offset)))
        if code_type.kind == "E2M1":
            shifted = code.ashr(code.shl(code.zext(codes, halves), halves(12)), halves(3))
            return code.fmul(self.widen(code.and_(shifted, halves(~0x7000)), "F16"), floats(2.0**14))
        shifted = code.shl(code.sext(codes, halves), halves(7))
        values = code.fmul(self.widen(code.and_(shifted, halves(~0x4000)), "F16"), floats(256.0))
        is_nan = code.icmp_unsigned("==", code.and_(codes, _BYTES(0x7F)), _BYTES(0x7F))
        return code.select(is_nan, floats(math.nan), values)
