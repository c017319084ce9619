"""The tensors that a worker hands to the engine's model. They are computed on all cores, a batch at a time."""

from __future__ import annotations

import multiprocessing
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from peft_materialize.common.files.memory import HUGE_PAGE, available_memory, new_buffer
from peft_materialize.common.files.sink import MemorySink
from peft_materialize.common.locations.location import natural_order
from peft_materialize.common.progress import Advance, Progress, in_parallel
from peft_materialize.formats.tensors.dtypes import byte_view, torch_dtype
from peft_materialize.formats.tensors.sources import Stored
from peft_materialize.merge.compute.plan import Plan, PlannedTensor
from peft_materialize.merge.planning.operation import Operation

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

# For each tensor that is read from a file unchanged: the file, place and dtypes that decide its values.
Origins = dict[str, tuple[Any, ...]]

_SUBLAYER = re.compile(r".*?\.\d+\.[^.]+")
_MOST_THREADS = 32  # past that, the memory's bandwidth is the limit
_SMALLEST_BATCH_BYTES = 1 << 26
_SHARE_OF_MEMORY = 16  # a batch takes at most a sixteenth of what is free, as each of a node's 8 workers has one


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Restore torch's usual defaults for the block. While vLLM loads, the default dtype and device are the model's."""
    vllms_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu") if torch.get_default_device().type != "cpu" else torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(vllms_dtype)


class Weights:
    """A merge's tensors, computed on demand. `measures` says what rounding did to those that were computed so far."""

    def __init__(self, operation: Operation) -> None:
        self._kernel = operation.kernel
        self._cores = _usable_cores()
        self._threads = operation.recipe.workers or min(len(self._cores), _MOST_THREADS)
        with torch_defaults():
            self.plan = operation.ready_plan()
        self.measures: dict[str, Measure] = {}

    def named(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield these tensors, each in memory of its own.

        Neighbours come together, since vLLM holds a fused layer's parts until it has them all.
        """
        tensors = [self.plan.tensors[name] for name in sorted(names, key=natural_order)]
        for batch in self._batches(tensors):
            computed = self._compute_batch(batch)
            for tensor in batch:
                yield tensor.name, computed.pop(tensor.name)

    def _batches(self, tensors: list[PlannedTensor]) -> Iterator[list[PlannedTensor]]:
        """Cut the list into batches that keep every thread busy, as far as the free memory allows."""
        largest_changed = max((tensor.size for tensor in tensors if tensor.changes), default=0)
        wanted_bytes = max(2 * self._threads * largest_changed, _SMALLEST_BATCH_BYTES)
        most_bytes = min(wanted_bytes, available_memory() // _SHARE_OF_MEMORY)
        batch: list[PlannedTensor] = []
        batch_bytes = 0
        for tensor in tensors:
            if batch and batch_bytes + tensor.size > most_bytes:
                yield batch
                batch = []
                batch_bytes = 0
            batch.append(tensor)
            batch_bytes += tensor.size
        if batch:
            yield batch

    def _compute_batch(self, batch: list[PlannedTensor]) -> dict[str, torch.Tensor]:
        """Compute the tensors in parallel. vLLM's loader waits meanwhile, as torch's default dtype is global."""

        def compute(tensor: PlannedTensor, advance: Advance) -> torch.Tensor:
            with suppress(AttributeError, OSError):
                os.sched_setaffinity(0, self._cores)  # for this thread alone
            return self._compute(tensor)

        largest_first = sorted(batch, key=lambda tensor: tensor.size, reverse=True)  # so that all threads end together
        with torch_defaults():
            values = in_parallel(compute, largest_first, self._threads, Progress())
        return {tensor.name: value for tensor, value in zip(largest_first, values, strict=True)}

    def _compute(self, tensor: PlannedTensor) -> torch.Tensor:
        if not tensor.source.itemsize:  # packed values of under a byte, whose shape the kernel knows
            return self._kernel.load(tensor)
        values = _allocate(tensor)
        measure = self._kernel.write(tensor, MemorySink(byte_view(values)), in_pool=True)
        if measure:
            self.measures[tensor.name] = measure
        return values


def _allocate(tensor: PlannedTensor) -> torch.Tensor:
    """Return memory for the tensor's values. A large one gets huge pages, as page faults cost more than the merge."""
    dtype = torch_dtype(tensor.dtype)
    if tensor.size < HUGE_PAGE:
        return torch.empty(tensor.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(new_buffer(tensor.size), dtype=dtype).view(tensor.shape)


def _usable_cores() -> set[int]:
    """Return the cores of this process and of its parent. On a CPU, vLLM pins a worker's own thread to one core."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(0)
    if multiprocessing.parent_process() is not None:
        with suppress(OSError):
            cores |= os.sched_getaffinity(os.getppid())
    return cores


def origins_of(plan: Plan) -> Origins:
    """Return where each tensor comes from that the plan reads unchanged. A computed tensor has no entry."""
    origins: Origins = {}
    for name, tensor in plan.tensors.items():
        source = tensor.source
        if not tensor.changes and isinstance(source, Stored) and source.file.sha256:
            origins[name] = (source.file.sha256, source.offset, source.dtype, tensor.dtype)
    return origins


def differing(plan: Plan, held: Origins) -> set[str]:
    """Return the plan's tensors that are not known to equal those that the model holds."""
    unchanged = {name for name, origin in origins_of(plan).items() if held.get(name) == origin}
    return plan.tensors.keys() - unchanged


def with_their_sublayers(names: Iterable[str], plan: Plan) -> set[str]:
    """Add the other tensors of each one's sublayer. An engine may fuse them, such as q, k and v, and then needs all."""
    sublayers = set(map(_sublayer, names))
    return {name for name in plan.tensors if _sublayer(name) in sublayers}


def _sublayer(name: str) -> str:
    """Return a prefix such as `model.layers.3.self_attn`. Tensors outside the layers share "", as they may be tied."""
    match = _SUBLAYER.match(name)
    return match[0] if match else ""
