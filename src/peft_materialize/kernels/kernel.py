"""The bytes of a planned tensor. Copies need no torch, so the disk is busy while it loads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..storage.sink import MemorySink, Sink
from ..tensors.sources import FLOATS, Stored, byte_view, next_turn, torch_dtype

if TYPE_CHECKING:
    import torch

    from ..plan.plan import PlannedTensor
    from .rounding import Measure

_COPY_BYTES = 1 << 21


@dataclass(frozen=True)
class Arithmetic:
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
                source.read_into(start // source.itemsize, room)
                sink.commit(len(room))
            return None
        if not tensor.size:
            return None
        from .devices import exact_arithmetic, open_device
        from .tiles import Renderer

        if tensor.dtype not in FLOATS and not tensor.changes:
            sink.reserve(tensor.size)[:] = byte_view(tensor.source.load())
            sink.commit(tensor.size)
            return None
        next_turn()
        with exact_arithmetic(single_threaded=in_pool):
            renderer = Renderer(tensor, open_device(self.device), self.rounding == "stochastic")
            renderer.write(sink)
        return renderer.measure if tensor.changes else None

    def load(self, tensor: PlannedTensor) -> torch.Tensor:
        import torch

        result = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        self.write(tensor, MemorySink(byte_view(result)))
        return result


def rounding_facts(measures: dict[str, Measure]) -> dict[str, Any]:
    """The manifest's account of rounding."""

    def share(part: float, whole: float) -> float | None:
        return float(f"{part / whole:.6g}") if whole > 0 else None

    return {
        "delta_kept": share(sum(m.kept for m in measures.values()), sum(m.delta for m in measures.values())),
        "tensors": {
            name: {
                "delta_kept": share(m.kept, m.delta),
                "relative_change": share(math.sqrt(m.delta), math.sqrt(m.base)),
            }
            for name, m in measures.items()
        },
    }
