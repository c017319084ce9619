"""The bytes of a planned tensor. Copies and plain LoRA need no torch, which is loaded only for the rest."""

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

_COPY_BYTES = 1 << 21


@functools.cache
def _module(name: str) -> Any:
    """One of ours that needs numpy, which a cache hit must not import. An import statement for each tensor is slow."""
    return importlib.import_module(f".{name}", __package__)


@functools.cache
def _has_llvmlite() -> bool:
    try:
        _module("machine_code")
    except (ImportError, OSError):  # it is missing, or its library does not load here: torch then does it all
        return False
    return True


@dataclass(frozen=True)
class Kernel:
    device: str = "cpu"
    rounding: str = "nearest"

    def check(self) -> None:
        if self.device != "cpu":
            from .devices import open_device

            open_device(self.device)

    def write(self, tensor: PlannedTensor, sink: Sink, in_pool: bool = False) -> Measure | None:
        """Returns what rounding did, for a tensor that changes."""
        if tensor.is_copy and isinstance(source := tensor.source, Stored):
            for start in range(0, tensor.size, _COPY_BYTES):
                room = sink.reserve(min(_COPY_BYTES, tensor.size - start))
                source.file.read_into(source.offset + start, room)
                sink.commit(len(room))
            return None
        if not tensor.size:
            return None
        start_next_output_tensor()
        with ExitStack() as stack:
            return _OneTensor(self, tensor, in_pool, stack).write(sink)

    def name_for(self, tensors: Iterable[PlannedTensor]) -> str:
        """For the manifest, since the two kernels may differ by one rounding step in rare weights."""
        return "compiled" if self.rounding != "stochastic" and any(map(self.can_compile, tensors)) else "torch"

    def can_compile(self, tensor: PlannedTensor) -> bool:
        plain_lora = _module("plain_lora") if self.device == "cpu" and tensor.changes and _has_llvmlite() else None
        return bool(plain_lora and plain_lora.is_one_lora(tensor))

    def load(self, tensor: PlannedTensor) -> torch.Tensor:
        import torch

        shape = tensor.shape
        if not tensor.source.itemsize:  # torch counts such values by the byte
            shape = (*shape[:-1], byte_size(shape[-1], tensor.dtype)) if shape[-1] % 4 == 0 else (tensor.size,)
        result = torch.empty(shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        self.write(tensor, MemorySink(byte_view(result)))
        return result


class _OneTensor:
    """Chooses the code that computes a tensor. torch is loaded, and set to exact arithmetic, on first need."""

    def __init__(self, kernel: Kernel, tensor: PlannedTensor, in_pool: bool, stack: ExitStack) -> None:
        self._kernel, self._tensor, self._in_pool, self._stack = kernel, tensor, in_pool, stack
        self._uses_torch = False

    def write(self, sink: Sink) -> Measure | None:
        tensor, rounding = self._tensor, self._kernel.rounding
        if tensor.fp8:
            from .fp8 import write_fp8

            return write_fp8(tensor, self._device(), rounding == "stochastic", sink)
        if not tensor.changes:
            if tensor.dtype in FLOATS:
                self._renderer().write(sink)
            else:
                sink.reserve(tensor.size)[:] = byte_view(tensor.source.load())
                sink.commit(tensor.size)
            return None
        if rounding == "stochastic":
            return self._renderer(stochastic=True).write(sink)
        fastest = self._fastest_writer()
        if rounding == "nearest" or tensor.dtype not in ("BF16", "F16"):
            return fastest.write(sink)
        measure: Measure = _module("auto_rounding").write_auto(
            tensor,
            sink,
            fastest,
            with_gains=self._renderer if tensor.inputs_are_rows else lambda: fastest,
            stochastic=lambda: self._renderer(stochastic=True).write(sink),
        )
        return measure

    def _fastest_writer(self) -> Writer:
        if not self._kernel.can_compile(self._tensor):
            return self._renderer()
        if not isinstance(self._tensor.source, Stored):  # torch decodes it
            self._device()
        writer: Writer = _module("plain_lora").PlainLora(self._tensor, lambda: self._renderer().write(DiscardSink()))
        return writer

    def _renderer(self, stochastic: bool = False) -> Writer:
        from .tiles import Renderer

        return Renderer(self._tensor, self._device(), stochastic)

    def _device(self) -> torch.device:
        from .devices import open_device
        from .precision import exact_arithmetic

        if not self._uses_torch:
            self._stack.enter_context(exact_arithmetic(single_threaded=self._in_pool))
            self._uses_torch = True
        return open_device(self._kernel.device)
