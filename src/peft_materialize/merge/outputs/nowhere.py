"""A target that keeps nothing. It computes each changed tensor, so that the checks which measure can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from peft_materialize.common.files.sink import DiscardSink
from peft_materialize.common.progress import Progress, in_parallel
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import PlannedTensor
from peft_materialize.merge.planning.operation import Operation

from .target import Draft, Target

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure


class Nowhere(Target):
    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        tensors = operation.ready_plan().tensors.values()
        yield Draft({}, measure_changes(tensors, operation.kernel, operation.recipe.workers, operation.progress))


def measure_changes(
    tensors: Iterable[PlannedTensor], kernel: Kernel, workers: int | None, progress: Progress
) -> dict[str, Measure]:
    changed = [tensor for tensor in tensors if not tensor.is_copy]
    measures = in_parallel(lambda one, _: kernel.write(one, DiscardSink(), in_pool=True), changed, workers, progress)
    return {tensor.name: measure for tensor, measure in zip(changed, measures, strict=True) if measure}
