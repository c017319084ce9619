"""Measures a merge's rounding without writing it."""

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
    """A target that computes each changed tensor and keeps nothing, so that the checks of its rounding can run."""

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        tensors = operation.ready_plan().tensors.values()
        yield Draft({}, measure_changes(tensors, operation.kernel, operation.recipe.workers, operation.progress))


def measure_changes(
    tensors: Iterable[PlannedTensor], kernel: Kernel, workers: int | None, progress: Progress
) -> dict[str, Measure]:
    """Compute every tensor that is not a plain copy, and return the measures of those that change, by name."""

    def measure_tensor(tensor: PlannedTensor, _: object) -> Measure | None:
        return kernel.write(tensor, DiscardSink(), in_pool=True)

    changed = [tensor for tensor in tensors if not tensor.is_copy]
    measures = in_parallel(measure_tensor, changed, workers, progress)
    return {tensor.name: measure for tensor, measure in zip(changed, measures, strict=True) if measure}
