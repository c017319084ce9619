"""Helpers to write a small vector function in LLVM's IR, and to compile it for this CPU at run time.

llvmlite ships LLVM in its wheels, so no compiler needs to be installed. Such a function compiles in milliseconds.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

INDEX = ir.IntType(64)
POINTER = ir.PointerType()
FLOAT = ir.FloatType()
BYTE = ir.IntType(8)
HALF = ir.IntType(16)  # the bits of a bf16 or an fp16
WORD = ir.IntType(32)  # the bits of an fp32

_CTYPES = {POINTER: ctypes.c_void_p, INDEX: ctypes.c_int64, FLOAT: ctypes.c_float}
_COMPILING = threading.Lock()
_ENGINES: list[Any] = []  # each owns the machine code of one function, so it must stay alive
# llvmlite's library object treats `__dict__` as the name of a C function. When vLLM starts a CPU worker, it reads that
# attribute of every object in every module, and would crash in a process that has merged.
binding.ffi.lib._fntab["__dict__"] = {}


def address_of(buffer: Any) -> int:
    """Return a buffer's address, in a fifth of the time of `array.ctypes.data`. That counts with many small experts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def require_executable_memory() -> None:
    """Raise OSError if this process may not run generated code, as under SELinux or systemd's MemoryDenyWriteExecute.

    LLVM compiles without complaint there, and the first call then ends in a segmentation fault.
    """
    binding.check_jit_execution()


@functools.cache
def widest_block() -> int:
    """Return how many columns of a block fit this CPU's registers, or 0 if it lacks the instructions that we need."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return 16
    features = binding.get_host_cpu_features()
    if not (features.get("fma") and features.get("f16c")):
        return 0
    return 64 if features.get("avx512bw") else 16


class FunctionBuilder:
    """Builds a function that works on vectors of `lanes` values, and returns nothing.

    A subclass emits the body through `self.code` and the helpers here, which take and return values of the IR.
    """

    def __init__(self, parameter_types: list[Any], lanes: int) -> None:
        self._parameter_types = parameter_types
        self.lanes = lanes
        self._module = ir.Module()
        # The vector types. Calling one with a number gives a constant vector, and with None a vector of zeros.
        self.floats = ir.VectorType(FLOAT, lanes)
        self.halves = ir.VectorType(HALF, lanes)
        self.words = ir.VectorType(WORD, lanes)
        self._fma = ir.Function(self._module, ir.FunctionType(self.floats, [self.floats] * 3), f"llvm.fma.v{lanes}f32")
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), parameter_types), "run")
        self.arguments = function.args
        self.code = ir.IRBuilder(function.append_basic_block())

    def compile(self) -> Callable[..., None]:
        """End the function and compile it. The result takes addresses as integers, and runs without the GIL."""
        self.code.ret_void()
        with _COMPILING:
            machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
                cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=2, jit=True
            )
            engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine)
            _ENGINES.append(engine)
            engine.finalize_object()
            signature = ctypes.CFUNCTYPE(None, *(_CTYPES[kind] for kind in self._parameter_types))
            return signature(engine.get_function_address("run"))

    @contextmanager
    def loop(self, stop: Any, step: int) -> Iterator[Any]:
        """Emit `for index in range(0, stop, step)` around the block. `stop` must be a positive multiple of `step`."""
        code = self.code
        before = code.block
        body = code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index = code.phi(INDEX)
        index.add_incoming(INDEX(0), before)
        yield index
        next_index = code.add(index, INDEX(step))
        index.add_incoming(next_index, code.block)
        after = code.append_basic_block()
        code.cbranch(code.icmp_signed("<", next_index, stop), body, after)
        code.position_at_end(after)

    def address(self, array: Any, index: Any, item_type: Any) -> Any:
        """Return the address of `array[index]`."""
        return self.code.gep(array, [index], source_etype=item_type)

    def load_floats(self, address: Any) -> Any:
        """Load a vector of fp32 values."""
        return self.code.load(address, typ=self.floats, align=4)

    def store_floats(self, values: Any, address: Any) -> None:
        """Store a vector of fp32 values."""
        self.code.store(values, address, align=4)

    def add_column_sums(self, sums: Any, columns: Any, column: Any, products: list[tuple[Any, Any]]) -> None:
        """Add the product of each pair of vectors to its own row of the fp32 array `sums`, from `column` on."""
        code = self.code
        for index, (first, second) in enumerate(products):
            total = self.address(sums, code.add(code.mul(INDEX(index), columns), column), FLOAT)
            self.store_floats(self.fma(first, second, self.load_floats(total)), total)

    def fma(self, first: Any, second: Any, addend: Any) -> Any:
        """Return `first * second + addend`, rounded once."""
        return self.code.call(self._fma, [first, second, addend])

    def broadcast(self, value: Any) -> Any:
        """Return a vector with one fp32 value in every lane."""
        first = self.code.insert_element(self.floats(None), value, WORD(0))
        return self.code.shuffle_vector(first, first, self.words(None))

    def broadcast_item(self, array: Any, index: Any) -> Any:
        """Return a vector with the fp32 value `array[index]` in every lane."""
        return self.broadcast(self.code.load(self.address(array, index, FLOAT), typ=FLOAT))

    def widen(self, bits: Any, dtype: str) -> Any:
        """Convert a vector of the bits of BF16 or F16 values to fp32."""
        code = self.code
        if dtype == "F16":
            return code.fpext(code.bitcast(bits, ir.VectorType(ir.HalfType(), self.lanes)), self.floats)
        return code.bitcast(code.shl(code.zext(bits, self.words), self.words(16)), self.floats)

    def round(self, values: Any, dtype: str) -> Any:
        """Round a vector of fp32 to the nearest BF16 or F16 values, with ties to even, and return their bits."""
        code = self.code
        if dtype == "F16":
            return code.bitcast(code.fptrunc(values, ir.VectorType(ir.HalfType(), self.lanes)), self.halves)
        # A bfloat16 is the upper half of an fp32. So add half a step, and cut the lower half off.
        bits = code.bitcast(values, self.words)
        is_odd = code.and_(code.lshr(bits, self.words(16)), self.words(1))
        half_step = code.add(is_odd, self.words(0x7FFF))
        return code.trunc(code.lshr(code.add(bits, half_step), self.words(16)), self.halves)
