"""W += scale · left·right on 16-bit weights, in one pass, compiled for this CPU when it is first needed.

llvmlite ships LLVM in its wheels, so no compiler is needed, and a few lines compile in milliseconds. Each weight is one
chain of fused multiply-adds in fp32, in the order of the rank, so its bits do not depend on the CPU's vector width.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import binding, ir

_INDEX, _POINTER = ir.IntType(64), ir.PointerType()
_HALF, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
# weights, left, right, sums, rows, columns, rank, scale
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_float)
_COMPILING = threading.Lock()
# llvmlite's library object takes `__dict__` for the name of a function. vLLM on a CPU reads that of everything in every
# module when it starts a worker, and would crash in a process that has merged.
binding.ffi.lib._fntab["__dict__"] = {}


class Variant(NamedTuple):
    """Works on blocks of `rows` by `columns` weights, which must divide the matrix. A block stays in registers."""

    dtype: str  # BF16 or F16
    rows: int
    columns: int
    measures: bool  # also adds up kept·delta, delta² and base², in three vectors of `columns` floats


@functools.cache
def widest_block() -> int:
    """The columns that fit the registers, or 0 if this CPU would have to emulate the arithmetic."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return 16
    features = binding.get_host_cpu_features()
    return 0 if not (features.get("fma") and features.get("f16c")) else 64 if features.get("avx512bw") else 16


@functools.cache
def compiled(variant: Variant) -> Callable[..., None]:
    """The function runs without the GIL. `right` is laid out as (columns / block, rank, block)."""
    with _COMPILING:
        return _SIGNATURE(_engine(variant).get_function_address("merge"))


@functools.cache  # the engine owns the code
def _engine(variant: Variant) -> Any:
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_Writer(variant).module)), machine)
    engine.finalize_object()
    return engine


class _Writer:
    def __init__(self, variant: Variant) -> None:
        self._variant, self.module = variant, ir.Module()
        self._floats, self._halves, self._words = (
            ir.VectorType(kind, variant.columns) for kind in (_FLOAT, _HALF, _WORD)
        )
        signature = ir.FunctionType(self._floats, [self._floats] * 3)
        self._fma = ir.Function(self.module, signature, f"llvm.fma.v{variant.columns}f32")
        signature = ir.FunctionType(ir.VoidType(), [_POINTER] * 4 + [_INDEX] * 3 + [_FLOAT])
        function = ir.Function(self.module, signature, "merge")
        code = self._code = ir.IRBuilder(function.append_basic_block())
        weights, left, right, self._sums, rows, columns, rank, scale = function.args
        with self._loop(columns, variant.columns) as column, self._loop(rows, variant.rows) as first:
            block = [code.add(first, _INDEX(offset)) for offset in range(variant.rows)]
            lefts = [self._at(left, code.mul(row, rank), _FLOAT) for row in block]
            products = self._products(lefts, self._at(right, code.mul(column, rank), _FLOAT), rank)
            for row, product in zip(block, products, strict=True):
                place = self._at(weights, code.add(code.mul(row, columns), column), _HALF)
                self._add(place, code.fmul(product, self._repeated(scale)))
        code.ret_void()

    @contextmanager
    def _loop(self, stop: Any, step: int) -> Iterator[Any]:
        """for index in range(0, stop, step), where stop is a positive multiple of step"""
        code = self._code
        before, body = code.block, code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index = code.phi(_INDEX)
        index.add_incoming(_INDEX(0), before)
        yield index
        index.add_incoming(following := code.add(index, _INDEX(step)), code.block)
        code.cbranch(code.icmp_signed("<", following, stop), body, after := code.append_basic_block())
        code.position_at_end(after)

    def _at(self, pointer: Any, offset: Any, kind: Any) -> Any:
        return self._code.gep(pointer, [offset], source_etype=kind)

    def _repeated(self, value: Any) -> Any:
        first = self._code.insert_element(self._floats(None), value, _WORD(0))
        return self._code.shuffle_vector(first, first, self._words(None))

    def _products(self, lefts: list[Any], right: Any, rank: Any) -> list[Any]:
        """One vector for each row of the block."""
        code, before, results = self._code, self._code.block, []
        with self._loop(rank, 1) as k:
            sums = [code.phi(self._floats) for _ in lefts]
            of_right = code.load(
                self._at(right, code.mul(k, _INDEX(self._variant.columns)), _FLOAT), typ=self._floats, align=4
            )
            for left, so_far in zip(lefts, sums, strict=True):
                of_left = self._repeated(code.load(self._at(left, k, _FLOAT), typ=_FLOAT))
                results.append(code.call(self._fma, [of_left, of_right, so_far]))
                so_far.add_incoming(self._floats(None), before)
                so_far.add_incoming(results[-1], code.block)
        return results

    def _add(self, place: Any, change: Any) -> None:
        code = self._code
        base = self._widened(code.load(place, typ=self._halves, align=2))
        exact = code.fadd(base, change)
        code.store(written := self._rounded(exact), place, align=2)
        if self._variant.measures:
            delta, kept = code.fsub(exact, base), code.fsub(self._widened(written), base)
            for index, pair in enumerate([(kept, delta), (delta, delta), (base, base)]):
                total = self._at(self._sums, _INDEX(index * self._variant.columns), _FLOAT)
                code.store(code.call(self._fma, [*pair, code.load(total, typ=self._floats, align=4)]), total, align=4)

    def _widened(self, bits: Any) -> Any:
        code = self._code
        if self._variant.dtype == "F16":
            return code.fpext(code.bitcast(bits, ir.VectorType(ir.HalfType(), self._variant.columns)), self._floats)
        return code.bitcast(code.shl(code.zext(bits, self._words), self._words(16)), self._floats)

    def _rounded(self, values: Any) -> Any:
        """To nearest, and ties to even. A bfloat16 is the upper half of an fp32."""
        code, words = self._code, self._words
        if self._variant.dtype == "F16":
            return code.bitcast(code.fptrunc(values, ir.VectorType(ir.HalfType(), self._variant.columns)), self._halves)
        bits = code.bitcast(values, words)
        half_step = code.add(code.and_(code.lshr(bits, words(16)), words(1)), words(0x7FFF))
        return code.trunc(code.lshr(code.add(bits, half_step), words(16)), self._halves)
