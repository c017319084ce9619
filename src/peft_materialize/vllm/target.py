"""vLLM as a target of `execute`: compute each changed tensor once, run the checks, and only then touch the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..cache.entries import remove_entry
from ..errors import EnvironmentFailure
from ..execute import Result, execute, held_in_cache
from ..findings import finding
from ..kernels.kernel import Kernel
from ..kernels.thresholds import LOST_BELOW
from ..manifest import Manifest
from ..operations.operation import Operation
from ..plan.plan import PlannedTensor
from ..progress import in_parallel
from ..serving.merges import Order
from ..serving.refusals import NoUsableModel
from ..storage.sink import DiscardSink
from ..targets.target import Draft, Target

if TYPE_CHECKING:
    from ..kernels.measure import Measure
    from .compatibility import StartedModel

# vLLM's dtype -> its code, and the dtypes that lose digits when it casts them.
_CASTS = {"bfloat16": ("BF16", ("F16", "F32", "F64")), "float16": ("F16", ("F32", "F64"))}


class _Nowhere(Target):
    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        yield Draft({}, _measure_changes(operation))


def rehearse(operation: Operation) -> Result:
    """Every refusal, check and warning of a merge, with nothing kept. It stands before the costly start of a server."""
    if not operation.recipe.verify:
        return execute(operation, _Nowhere())
    with held_in_cache(operation) as result:  # the logit check runs a folder
        pass
    if not result.cached:
        remove_entry(operation.key)
    return result


class RunningVllm(Target):
    """`reload` makes the engine hold the merge. `held` is the manifest of what it holds now, if that is certain."""

    def __init__(self, started: StartedModel, reload: Callable[[Manifest], None], held: Manifest | None = None) -> None:
        self._started, self._reload, self._held = started, reload, held

    def find_existing(self, operation: Operation) -> Manifest | None:
        return self._held if self._held and self._held.key == operation.key else None

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        def commit(manifest: Manifest) -> Manifest:
            self._reload(manifest)
            return manifest

        self._started.refuse_changes(operation)
        warn_of_cast(operation, self._started.dtype)
        yield Draft({}, _measure_changes(operation), commit)


def _measure(tensors: list[PlannedTensor], kernel: Kernel, operation: Operation) -> dict[str, Measure]:
    measures = in_parallel(
        lambda tensor, _: kernel.write(tensor, DiscardSink(), in_pool=True),
        tensors,
        operation.recipe.workers,
        operation.progress,
    )
    return {tensor.name: measure for tensor, measure in zip(tensors, measures, strict=True) if measure}


def _measure_changes(operation: Operation) -> dict[str, Measure]:
    tensors = [tensor for tensor in operation.ready_plan().tensors.values() if not tensor.is_copy]
    return _measure(tensors, operation.kernel, operation)


def warn_of_cast(operation: Operation, dtype: str) -> None:
    """vLLM rounds a merge again if it serves a narrower dtype, which the manifest's delta_kept does not show."""
    code, wider = _CASTS.get(dtype, ("", ()))
    tensors = [tensor for tensor in operation.ready_plan().tensors.values() if tensor.changes and tensor.dtype in wider]
    cast = [dataclasses.replace(tensor, dtype=code) for tensor in tensors]
    measures = _measure(cast, dataclasses.replace(operation.kernel, rounding="nearest"), operation).values()
    kept, delta = sum(measure.kept for measure in measures), sum(measure.delta for measure in measures)
    if kept < LOST_BELOW * delta:
        warning = (
            f"vLLM serves {dtype}, and rounding to that keeps only {kept / delta:.1%} of the change; "
            f"start vLLM with --dtype {operation.plan.main_dtype}"
        )
        operation.progress.report(operation.recipe.policy.enforce([finding("serving-cast", warning)]))


def reload_workers(rpc: Callable[..., list[Any]], order: Order, only_changes: bool) -> None:
    """Afterwards all workers hold the new model, or all hold the last good one, or `NoUsableModel` is raised."""

    def first_error(method: str, *arguments: Any) -> str | None:
        try:
            return next(filter(None, rpc(method, *arguments)), None)
        except Exception as error:  # the workers' methods raise nothing, so the engine itself has failed
            raise _no_usable_model(str(error)) from error

    if not (failure := first_error("materialize_load", order, only_changes)):
        return
    if second := first_error("materialize_restore"):
        raise _no_usable_model(f"{failure}; and the last model did not come back: {second}")
    raise EnvironmentFailure(f"the swap failed, and vLLM holds the last model again: {failure}", "swap again")


def _no_usable_model(cause: str) -> NoUsableModel:
    return NoUsableModel(f"the swap failed midway, and vLLM holds no usable model: {cause}", "restart vLLM")
