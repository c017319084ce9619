"""vLLM as a target of `execute`. It adds its own findings, so each way into vLLM passes the gate with them.

The checks need to know what rounding does to each changed tensor, which takes computing it. These measures are kept in
the cache. So a server does not compute a merge for its checks if a sweep has just done that, or it did itself before.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import structs

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.memo import Memo
from peft_materialize.common.findings import Finding
from peft_materialize.common.version import MERGE_REVISION, __version__
from peft_materialize.merge.outputs.nowhere import measure_changes
from peft_materialize.merge.outputs.target import Draft, Target
from peft_materialize.merge.planning.operation import Operation

from .audit import ServingFacts, cast_findings, graver_in_vllm

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

    from .compatibility import StartedModel

# For each dtype that vLLM may serve: its code, and the dtypes that lose digits when vLLM casts them to it.
_CASTS = {"bfloat16": ("BF16", ("F16", "F32", "F64")), "float16": ("F16", ("F32", "F64"))}


class VllmTarget(Target):
    """A vLLM that is to serve the merge. By itself, this target only measures the changed tensors."""

    def __init__(self, facts: ServingFacts) -> None:
        self._facts = facts

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        measures = _measure_cast(operation, self._facts.dtype)
        of_cast = cast_findings(measures, self._facts, operation.plan.main_dtype)
        return [*graver_in_vllm(found, self._facts), *of_cast]

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        def measure() -> dict[str, Measure]:
            tensors = operation.ready_plan().tensors.values()
            return measure_changes(tensors, operation.kernel, operation.recipe.workers, operation.progress)

        yield Draft({}, _recall_or_measure(operation, None, measure))


class StartedVllm(VllmTarget):
    """A vLLM that has read a config and a tokenizer already, which the merge must fit."""

    def __init__(self, started: StartedModel) -> None:
        super().__init__(started.facts)
        self._started = started

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        own = super().findings(operation, found)
        if any(map(operation.recipe.policy.refuses, [*found, *own])):  # a restart would not help, so none is asked for
            return own
        label = ", ".join(operation.labels[1:] or operation.labels)
        return [*own, *self._started.check(operation.plan, label)]


def _measure_cast(operation: Operation, served_dtype: str | None) -> list[Measure]:
    """Measure the changed tensors that vLLM rounds again, to a narrower dtype. `delta_kept` does not show that."""
    if served_dtype not in _CASTS:
        return []
    code, wider_dtypes = _CASTS[served_dtype]
    if not any(tensor.dtype in wider_dtypes for tensor in operation.plan.tensors.values()):
        return []

    def measure() -> dict[str, Measure]:
        changed = [tensor for tensor in operation.ready_plan().tensors.values() if tensor.changes and not tensor.fp8]
        cast = [structs.replace(tensor, dtype=code) for tensor in changed if tensor.dtype in wider_dtypes]
        kernel = dataclasses.replace(operation.kernel, rounding="nearest")
        return measure_changes(cast, kernel, operation.recipe.workers, operation.progress)

    return list(_recall_or_measure(operation, served_dtype, measure).values())


def _recall_or_measure(
    operation: Operation, cast_to: str | None, measure: Callable[[], dict[str, Measure]]
) -> dict[str, Measure]:
    """Return the stored measures of this merge, after the cast if there is one, or else call `measure`."""
    from peft_materialize.merge.compute.kernels.measure import Measure  # it imports numpy

    operation.hash_inputs()
    key = digest_of([operation.key, cast_to, operation.kernel.device, MERGE_REVISION, __version__])
    return Memo("measures-v1", "measures", dict[str, Measure]).recall_or_compute(key, measure)
