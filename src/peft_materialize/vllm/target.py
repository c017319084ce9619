"""vLLM as a target of `execute`. It adds its own findings, so each way into vLLM passes the gate with them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..findings import Finding
from ..operations.operation import Operation
from ..serving.measuring import measure_cast
from ..targets.target import Target
from .audit import ServingFacts, cast_findings, graver_in_vllm

if TYPE_CHECKING:
    from .compatibility import StartedModel


class VllmTarget(Target):
    def __init__(self, facts: ServingFacts) -> None:
        self._facts = facts

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        cast = cast_findings(measure_cast(operation, self._facts.dtype), self._facts, operation.plan.main_dtype)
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
