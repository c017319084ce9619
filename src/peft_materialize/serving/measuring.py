"""Computing a merge's tensors only to see what rounding leaves of their change."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ..kernels.kernel import Kernel
from ..operations.operation import Operation
from ..plan.plan import PlannedTensor
from ..progress import in_parallel
from ..storage.sink import DiscardSink

if TYPE_CHECKING:
    from ..kernels.measure import Measure

# An engine's dtype -> its code, and the dtypes that lose digits when it casts them.
_CASTS = {"bfloat16": ("BF16", ("F16", "F32", "F64")), "float16": ("F16", ("F32", "F64"))}


def measure_changes(operation: Operation) -> dict[str, Measure]:
    tensors = [tensor for tensor in operation.ready_plan().tensors.values() if not tensor.is_copy]
    return _measure(tensors, operation.kernel, operation)


def measure_cast(operation: Operation, dtype: str | None) -> list[Measure]:
    """An engine that serves a narrower dtype rounds the merge again, which the manifest's delta_kept does not show."""
    code, wider = _CASTS.get(dtype or "", ("", ()))
    if not any(tensor.dtype in wider for tensor in operation.plan.tensors.values()):
        return []
    tensors = [one for one in operation.ready_plan().tensors.values() if one.changes and not one.fp8]
    cast = [dataclasses.replace(tensor, dtype=code) for tensor in tensors if tensor.dtype in wider]
    return list(_measure(cast, dataclasses.replace(operation.kernel, rounding="nearest"), operation).values())


def _measure(tensors: list[PlannedTensor], kernel: Kernel, operation: Operation) -> dict[str, Measure]:
    measures = in_parallel(
        lambda tensor, _: kernel.write(tensor, DiscardSink(), in_pool=True),
        tensors,
        operation.recipe.workers,
        operation.progress,
    )
    return {tensor.name: measure for tensor, measure in zip(tensors, measures, strict=True) if measure}
