"""The bytes of a planned tensor. Copies and plain LoRA need no torch, which is loaded only for the rest."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..storage.sink import DiscardSink, MemorySink, Sink
from ..tensors.dtypes import FLOATS, byte_size, byte_view, torch_dtype
from ..tensors.sources import Stored, next_turn

if TYPE_CHECKING:
    import torch

    from ..plan.plan import PlannedTensor
    from .measure import Measure

_COPY_BYTES = 1 << 21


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
        next_turn()
        if tensor.changes and self == Kernel():
            from .plain_lora import is_one_lora

            if is_one_lora(tensor):
                return self._plain_lora(tensor, sink, in_pool)
        return self._with_torch(tensor, sink, in_pool)

    def _plain_lora(self, tensor: PlannedTensor, sink: Sink, in_pool: bool) -> Measure:
        from .plain_lora import write_plain_lora

        with ExitStack() as stack:
            if not isinstance(tensor.source, Stored):  # torch decodes it
                from .precision import exact_arithmetic

                stack.enter_context(exact_arithmetic(single_threaded=in_pool))
            return write_plain_lora(tensor, sink, lambda: self._with_torch(tensor, DiscardSink(), in_pool))

    def _with_torch(self, tensor: PlannedTensor, sink: Sink, in_pool: bool) -> Measure | None:
        from .devices import open_device
        from .fp8 import write_fp8
        from .precision import exact_arithmetic
        from .tiles import Renderer

        if tensor.dtype not in FLOATS and not tensor.changes and not tensor.fp8:
            sink.reserve(tensor.size)[:] = byte_view(tensor.source.load())
            sink.commit(tensor.size)
            return None
        with exact_arithmetic(single_threaded=in_pool):
            if tensor.fp8:
                return write_fp8(tensor, open_device(self.device), self.rounding == "stochastic", sink)
            renderer = Renderer(tensor, open_device(self.device), self.rounding == "stochastic")
            renderer.write(sink)
        return renderer.measure if tensor.changes else None

    def load(self, tensor: PlannedTensor) -> torch.Tensor:
        import torch

        shape = tensor.shape
        if not tensor.source.itemsize:  # torch counts such values by the byte
            shape = (*shape[:-1], byte_size(shape[-1], tensor.dtype)) if shape[-1] % 4 == 0 else (tensor.size,)
        result = torch.empty(shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        self.write(tensor, MemorySink(byte_view(result)))
        return result
