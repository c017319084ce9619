"""`Kernel` computes the bytes of a planned tensor, with the cheapest code that can.

A copy and a plain LoRA need no torch, which takes seconds to import. So this module imports the others on demand.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from peft_materialize.common.files.sink import DiscardSink, MemorySink, Sink
from peft_materialize.formats.tensors.dtypes import FLOATS, byte_size, byte_view, torch_dtype
from peft_materialize.formats.tensors.sources import Stored, start_next_output_tensor

if TYPE_CHECKING:
    import torch

    from peft_materialize.merge.compute.plan import PlannedTensor

    from .auto_rounding import Writer
    from .measure import Measure

_COPY_CHUNK_BYTES = 1 << 21


@functools.cache
def _module(name: str) -> Any:
    """Import a module of this package on demand. An `import` statement in a function would be slow for each tensor."""
    return importlib.import_module(f".{name}", __package__)


@functools.cache
def _can_run_compiled_code() -> bool:
    """Return whether llvmlite works in this process. If not, torch computes every tensor."""
    try:
        _module("jit").require_executable_memory()
    except (ImportError, OSError):  # llvmlite is missing, its library does not load, or the system forbids its code
        return False
    return True


@dataclass(frozen=True)
class Kernel:
    """Computes planned tensors on one device, with one of the values of `--rounding`."""

    device: str = "cpu"
    rounding: str = "nearest"

    def check(self) -> None:
        """Raise if the device is not available."""
        if self.device != "cpu":
            from .devices import open_device

            open_device(self.device)

    def write(self, tensor: PlannedTensor, sink: Sink, in_pool: bool = False) -> Measure | None:
        """Write a tensor's bytes to the sink. If it has changes, return how much of them the rounding kept.

        Pass `in_pool` from one of several worker threads, so that torch does not start more threads of its own.
        """
        if tensor.is_copy:
            _copy(tensor, sink)
            return None
        if not tensor.size:
            return None
        start_next_output_tensor()
        with ExitStack() as stack:
            return _TensorJob(self, tensor, in_pool, stack).write(sink)

    def load(self, tensor: PlannedTensor) -> torch.Tensor:
        """Compute a tensor into CPU memory."""
        import torch

        shape = tensor.shape
        if not tensor.source.itemsize:  # values are smaller than a byte, and torch counts those by the byte
            rows_are_whole_bytes = shape[-1] % 4 == 0
            shape = (*shape[:-1], byte_size(shape[-1], tensor.dtype)) if rows_are_whole_bytes else (tensor.size,)
        result = torch.empty(shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        self.write(tensor, MemorySink(byte_view(result)))
        return result

    def name_for(self, tensors: Iterable[PlannedTensor]) -> str:
        """Return "compiled" or "torch" for the manifest. The two may differ by one rounding step in rare weights."""
        if self.rounding != "stochastic" and any(tensor.changes and self.can_compile(tensor) for tensor in tensors):
            return "compiled"
        return "torch"

    def can_compile(self, tensor: PlannedTensor) -> bool:
        """Return whether the compiled kernel can merge this tensor on this machine."""
        if self.device != "cpu" or not (tensor.changes or tensor.fp8) or not _can_run_compiled_code():
            return False
        if tensor.fp8:
            rounds_stochastically = self.rounding == "stochastic" and bool(tensor.changes)
            return not rounds_stochastically and bool(_module("plain_fp8").is_plain_fp8(tensor))
        return bool(_module("plain_lora").is_one_lora(tensor))


def _copy(tensor: PlannedTensor, sink: Sink) -> None:
    source = tensor.source
    assert isinstance(source, Stored)
    size = tensor.size
    for start in range(0, size, _COPY_CHUNK_BYTES):
        buffer = sink.reserve(min(_COPY_CHUNK_BYTES, size - start))
        source.file.read_into(source.offset + start, buffer)
        sink.commit(len(buffer))


class _TensorJob:
    """Chooses the code that computes one tensor. It imports and sets up torch only if that code needs it."""

    def __init__(self, kernel: Kernel, tensor: PlannedTensor, in_pool: bool, stack: ExitStack) -> None:
        self._kernel = kernel
        self._tensor = tensor
        self._in_pool = in_pool
        self._stack = stack  # holds torch's settings until the tensor is written
        self._torch_is_set_up = False

    def write(self, sink: Sink) -> Measure | None:
        tensor = self._tensor
        rounding = self._kernel.rounding
        if tensor.fp8:
            return self._write_fp8(sink)
        if not tensor.changes:
            self._write_unchanged(sink)
            return None
        if rounding == "stochastic":
            return self._stochastic_writer().write(sink)
        fastest = self._fastest_writer()
        if rounding == "nearest" or tensor.dtype not in ("BF16", "F16"):
            return fastest.write(sink)

        def writer_for_gains() -> Writer:
            # The compiled kernel can only apply a gain to each column.
            return self._torch_writer() if tensor.inputs_are_rows else fastest

        write_auto = _module("auto_rounding").write_auto
        measure: Measure = write_auto(tensor, sink, fastest, writer_for_gains, self._stochastic_writer)
        return measure

    def _write_fp8(self, sink: Sink) -> Measure | None:
        if self._kernel.can_compile(self._tensor):
            measure: Measure | None = _module("plain_fp8").write_plain_fp8(self._tensor, sink)
            return measure
        from .fp8 import write_fp8

        return write_fp8(self._tensor, self._set_up_torch(), self._kernel.rounding == "stochastic", sink)

    def _write_unchanged(self, sink: Sink) -> None:
        """Write a tensor that has no edits, but must be cast, decoded or assembled."""
        tensor = self._tensor
        if tensor.dtype in FLOATS:
            self._torch_writer().write(sink)
        else:
            sink.reserve(tensor.size)[:] = byte_view(tensor.source.load())
            sink.commit(tensor.size)

    def _fastest_writer(self) -> Writer:
        if not self._kernel.can_compile(self._tensor):
            return self._torch_writer()
        if not isinstance(self._tensor.source, Stored):
            self._set_up_torch()  # which decodes the base
        writer: Writer = _module("plain_lora").PlainLora(self._tensor, self._check_for_overflow)
        return writer

    def _check_for_overflow(self) -> None:
        self._torch_writer().write(DiscardSink())

    def _stochastic_writer(self) -> Writer:
        return self._torch_writer(stochastic=True)

    def _torch_writer(self, stochastic: bool = False) -> Writer:
        from .tiles import TorchWriter

        return TorchWriter(self._tensor, self._set_up_torch(), stochastic)

    def _set_up_torch(self) -> torch.device:
        """Put this thread's torch into exact fp32 until the tensor is written, and return the device."""
        from .devices import open_device
        from .precision import exact_arithmetic

        if not self._torch_is_set_up:
            self._stack.enter_context(exact_arithmetic(single_threaded=self._in_pool))
            self._torch_is_set_up = True
        return open_device(self._kernel.device)
