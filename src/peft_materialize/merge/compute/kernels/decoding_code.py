"""(code − zero) · scale as 16-bit weights, in one pass of machine code where `Scaled.decode` takes about eight.

The bits are the same, since the same fp32 operations run in the same order.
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

from .machine_code import BYTE, HALF, INDEX, POINTER, Function

_LANES = 16
_BYTES = ir.VectorType(BYTE, _LANES)


class _Codes(NamedTuple):
    kind: str  # F8_E4M3, E2M1, I8, or "unsigned" for field + offset
    bits: int
    offset: int = 0


def fastest_reader(source: Source) -> Callable[[int, memoryview], None]:
    """Like `source.read_into`, for whole rows of a BF16 or F16 source."""
    if not isinstance(source, Scaled) or source.biases or source.column_blocks:
        return source.read_into
    width, wide = source.shape[-1], min(source.block[1], source.shape[-1])
    if width % wide or wide % _LANES:
        return source.read_into
    match source.codes:
        case ByteCodes(stored=stored) if stored.dtype in ("F8_E4M3", "I8"):
            codes = _Codes(stored.dtype, 8)
        case PackedInts(stored=stored, bits=4 | 8 as bits, offset=offset):
            codes = _Codes("unsigned", bits, offset)
        case PackedFp4(stored=stored):
            codes = _Codes("E2M1", 4)
        case _:
            return source.read_into
    return functools.partial(_read_rows, source, stored, codes)


def _read_rows(source: Scaled, stored: Source, codes: _Codes, start: int, buffer: memoryview) -> None:
    count, width = len(buffer) // 2, source.shape[-1]
    first, last = start // width, (start + count) // width
    scales = source.scales_of_rows(first, last).contiguous().numpy()
    if not numpy.isfinite(scales).all():  # our rounding can turn some kinds of NaN into zero
        source.read_into(start, buffer)
        return
    zeros = (
        source.for_rows(source.zeros, first, last).contiguous().numpy() if source.zeros else numpy.zeros_like(scales)
    )
    packed = numpy.empty(count * codes.bits // 8, numpy.uint8)
    stored.read_into(first * stored.shape[-1], packed.data)
    addresses = (array.ctypes.data for array in (numpy.frombuffer(buffer, numpy.uint16), packed, scales, zeros))
    _compiled(codes, source.dtype)(*addresses, scales.size, count // scales.size)


@functools.cache
def _compiled(codes: _Codes, dtype: str) -> Callable[..., None]:
    return _Decode(codes, dtype).finish()


class _Decode(Function):
    """Works on `runs` runs of `length` codes. Each run has one scale and one zero point."""

    def __init__(self, codes: _Codes, dtype: str) -> None:
        super().__init__([POINTER] * 4 + [INDEX] * 2, _LANES)
        code = self.code
        weights, packed, scales, zeros, runs, length = self.arguments
        with self.loop(runs, 1) as run:
            scale, zero = self.repeated_from(scales, run), self.repeated_from(zeros, run)
            with self.loop(length, _LANES) as column:
                index = code.add(code.mul(run, length), column)
                values = self._values(self._fields(packed, index, codes.bits), codes)
                scaled = code.fmul(code.fsub(values, zero), scale)
                code.store(self.rounded(scaled, dtype), self.at(weights, index, HALF), align=2)

    def _fields(self, packed: Any, index: Any, bits: int) -> Any:
        """A byte for each code."""
        code = self.code
        if bits == 8:
            return code.load(self.at(packed, index, BYTE), typ=_BYTES, align=1)
        pairs, spread = (ir.VectorType(kind, _LANES // 2) for kind in (BYTE, HALF))
        wide = code.zext(code.load(self.at(packed, code.lshr(index, INDEX(1)), BYTE), typ=pairs, align=1), spread)
        return code.bitcast(code.and_(code.or_(wide, code.shl(wide, spread(4))), spread(0x0F0F)), _BYTES)

    def _values(self, fields: Any, codes: _Codes) -> Any:
        """Small floats are moved into an fp16's bits, as in `e4m3_values` and `unpack_e2m1`."""
        code, floats, halves = self.code, self.floats, self.halves
        if codes.kind == "I8":
            return code.sitofp(fields, floats)
        if codes.kind == "unsigned":
            return code.fadd(code.uitofp(fields, floats), floats(float(codes.offset)))
        if codes.kind == "E2M1":
            moved = code.ashr(code.shl(code.zext(fields, halves), halves(12)), halves(3))
            return code.fmul(self.widened(code.and_(moved, halves(~0x7000)), "F16"), floats(2.0**14))
        moved = code.shl(code.sext(fields, halves), halves(7))
        values = code.fmul(self.widened(code.and_(moved, halves(~0x4000)), "F16"), floats(256.0))
        is_nan = code.icmp_unsigned("==", code.and_(fields, _BYTES(0x7F)), _BYTES(0x7F))
        return code.select(is_nan, floats(math.nan), values)
