"""Small vector functions, compiled for this CPU when they are first needed.

llvmlite ships LLVM in its wheels, so no compiler is needed, and a few lines compile in milliseconds.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

INDEX, POINTER = ir.IntType(64), ir.PointerType()
BYTE, HALF, WORD, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_IN_C = {POINTER: ctypes.c_void_p, INDEX: ctypes.c_int64, FLOAT: ctypes.c_float}
_COMPILING = threading.Lock()
_ENGINES: list[Any] = []  # each owns the code of one function
# llvmlite's library object takes `__dict__` for the name of a function. vLLM on a CPU reads that of everything in every
# module when it starts a worker, and would crash in a process that has merged.
binding.ffi.lib._fntab["__dict__"] = {}


@functools.cache
def widest_block() -> int:
    """The columns that fit the registers, or 0 if this CPU would have to emulate the arithmetic."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return 16
    features = binding.get_host_cpu_features()
    return 0 if not (features.get("fma") and features.get("f16c")) else 64 if features.get("avx512bw") else 16


class Function:
    """A function that is being written, on vectors of `lanes` values. It returns nothing."""

    def __init__(self, parameters: list[Any], lanes: int) -> None:
        self._parameters, self._lanes, self._module = parameters, lanes, ir.Module()
        self.floats, self.halves, self.words = (ir.VectorType(kind, lanes) for kind in (FLOAT, HALF, WORD))
        self.fma = ir.Function(self._module, ir.FunctionType(self.floats, [self.floats] * 3), f"llvm.fma.v{lanes}f32")
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), parameters), "run")
        self.arguments, self.code = function.args, ir.IRBuilder(function.append_basic_block())

    def finish(self) -> Callable[..., None]:
        """Compile it. The result runs without the GIL."""
        self.code.ret_void()
        with _COMPILING:
            machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
                cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=2, jit=True
            )
            _ENGINES.append(engine := binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine))
            engine.finalize_object()
            signature = ctypes.CFUNCTYPE(None, *(_IN_C[kind] for kind in self._parameters))
            return signature(engine.get_function_address("run"))

    @contextmanager
    def loop(self, stop: Any, step: int) -> Iterator[Any]:
        """for index in range(0, stop, step), where stop is a positive multiple of step"""
        code = self.code
        before, body = code.block, code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index = code.phi(INDEX)
        index.add_incoming(INDEX(0), before)
        yield index
        index.add_incoming(following := code.add(index, INDEX(step)), code.block)
        code.cbranch(code.icmp_signed("<", following, stop), body, after := code.append_basic_block())
        code.position_at_end(after)

    def at(self, pointer: Any, offset: Any, kind: Any) -> Any:
        return self.code.gep(pointer, [offset], source_etype=kind)

    def repeated(self, value: Any) -> Any:
        first = self.code.insert_element(self.floats(None), value, WORD(0))
        return self.code.shuffle_vector(first, first, self.words(None))

    def repeated_from(self, floats: Any, offset: Any) -> Any:
        return self.repeated(self.code.load(self.at(floats, offset, FLOAT), typ=FLOAT))

    def widened(self, bits: Any, dtype: str) -> Any:
        """From the bits of BF16 or F16 to fp32."""
        code = self.code
        if dtype == "F16":
            return code.fpext(code.bitcast(bits, ir.VectorType(ir.HalfType(), self._lanes)), self.floats)
        return code.bitcast(code.shl(code.zext(bits, self.words), self.words(16)), self.floats)

    def rounded(self, values: Any, dtype: str) -> Any:
        """To nearest, and ties to even. A bfloat16 is the upper half of an fp32."""
        code, words = self.code, self.words
        if dtype == "F16":
            return code.bitcast(code.fptrunc(values, ir.VectorType(ir.HalfType(), self._lanes)), self.halves)
        bits = code.bitcast(values, words)
        half_step = code.add(code.and_(code.lshr(bits, words(16)), words(1)), words(0x7FFF))
        return code.trunc(code.lshr(code.add(bits, half_step), words(16)), self.halves)
