"""The tensors that a worker hands to the engine's model, each computed when it is asked for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from peft_materialize.common.files.sink import MemorySink
from peft_materialize.common.locations.location import natural_order
from peft_materialize.formats.tensors.dtypes import byte_view, torch_dtype
from peft_materialize.formats.tensors.sources import Stored
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.planning.operation import Operation

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

# A tensor's name -> the file, place and dtypes that decide its values. A computed tensor has no entry.
Origins = dict[str, tuple[Any, ...]]
_SUBLAYER = re.compile(r".*?\.\d+\.[^.]+")


@contextmanager
def torch_defaults() -> Iterator[None]:
    """While vLLM loads, torch's default dtype is the model's. A merge must come out as it does anywhere else."""
    theirs = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu") if torch.get_default_device().type != "cpu" else torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(theirs)


class Weights:
    def __init__(self, operation: Operation) -> None:
        self._kernel = operation.kernel
        with torch_defaults():
            self.plan = operation.ready_plan()
        self.measures: dict[str, Measure] = {}

    def named(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each in memory of its own, and neighbours together: vLLM holds a fused layer's parts until it has all."""
        for name in sorted(names, key=natural_order):
            yield name, self._compute(name)

    def _compute(self, name: str) -> torch.Tensor:
        tensor = self.plan.tensors[name]
        with torch_defaults():
            if not tensor.changes:
                return self._kernel.load(tensor)
            values = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype))
            if measure := self._kernel.write(tensor, MemorySink(byte_view(values))):
                self.measures[name] = measure
            return values


def origins_of(plan: Plan) -> Origins:
    return {
        name: (source.file.sha256, source.offset, source.dtype, tensor.dtype)
        for name, tensor in plan.tensors.items()
        if not tensor.changes and isinstance(source := tensor.source, Stored) and source.file.sha256
    }


def differing(plan: Plan, held: Origins) -> set[str]:
    """The tensors that are not known to equal those that the model holds."""
    return plan.tensors.keys() - {name for name, origin in origins_of(plan).items() if held.get(name) == origin}


def with_their_sublayers(names: Iterable[str], plan: Plan) -> set[str]:
    """An engine may fuse the tensors of a sublayer, such as q, k and v, and then needs all of them."""
    sublayers = set(map(_sublayer, names))
    return {name for name in plan.tensors if _sublayer(name) in sublayers}


def _sublayer(name: str) -> str:
    """Such as model.layers.3.self_attn. All tensors outside the numbered layers count as one, as they may be tied."""
    return match[0] if (match := _SUBLAYER.match(name)) else ""
