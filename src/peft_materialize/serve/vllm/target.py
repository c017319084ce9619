"""vLLM as a target of `execute`. It adds its own findings, so each way into vLLM passes the gate with them."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from msgspec import structs

from peft_materialize.common.findings import Finding
from peft_materialize.merge.outputs.nowhere import Nowhere, measure_changes
from peft_materialize.merge.planning.operation import Operation

from .audit import ServingFacts, cast_findings, graver_in_vllm

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

    from .compatibility import StartedModel

# vLLM's dtype -> its code, and the dtypes that lose digits when it casts them.
_CASTS = {"bfloat16": ("BF16", ("F16", "F32", "F64")), "float16": ("F16", ("F32", "F64"))}


class VllmTarget(Nowhere):
    """By itself it only measures the changed tensors."""

    def __init__(self, facts: ServingFacts) -> None:
        self._facts = facts

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        cast = cast_findings(_measure_cast(operation, self._facts.dtype), self._facts, operation.plan.main_dtype)
        return [*graver_in_vllm(found, self._facts), *cast]


class StartedVllm(VllmTarget):
    """One that has read a config and a tokenizer already, which the merge must fit."""

    def __init__(self, started: StartedModel) -> None:
        super().__init__(started.facts)
        self._started = started

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        own = super().findings(operation, found)
        if any(map(operation.recipe.policy.refuses, [*found, *own])):  # a restart would not help, so none is asked for
            return own
        return [*own, *self._started.check(operation.plan, ", ".join(operation.labels[1:] or operation.labels))]


def _measure_cast(operation: Operation, dtype: str | None) -> list[Measure]:
    """vLLM rounds a merge again if it serves a narrower dtype, which the manifest's delta_kept does not show."""
    code, wider = _CASTS.get(dtype or "", ("", ()))
    if not any(tensor.dtype in wider for tensor in operation.plan.tensors.values()):
        return []
    changed = [tensor for tensor in operation.ready_plan().tensors.values() if tensor.changes and not tensor.fp8]
    cast = [structs.replace(tensor, dtype=code) for tensor in changed if tensor.dtype in wider]
    kernel = dataclasses.replace(operation.kernel, rounding="nearest")
    return list(measure_changes(cast, kernel, operation.recipe.workers, operation.progress).values())
