"""Every refusal and finding of a merge, before the costly start of a server. Nothing is kept."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...audit.vllm_loading import BITSANDBYTES, why_vllm_cannot_load
from ...checkpoints.base import CONFIG
from ...execute import Result, execute
from ...findings import Finding, finding
from ...operations.operation import Operation
from ...serving.measuring import measure_changes
from ...serving.merges import as_folder
from ...sources.side_files import side_object
from ...targets.target import Draft
from ..audit import ServingFacts
from ..target import VllmTarget
from .installation import has_bitsandbytes_plugin


class _NotStarted(VllmTarget):
    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        causes = why_vllm_cannot_load(side_object(operation.plan.side_files, CONFIG), operation.plan.tensors)
        certain = [cause for cause in causes if not (cause == BITSANDBYTES and has_bitsandbytes_plugin())]
        return [*super().findings(operation, found), *(finding("cannot-serve", cause) for cause in certain)]

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        yield Draft({}, measure_changes(operation))


def check_before_start(operation: Operation, facts: ServingFacts) -> Result:
    result = execute(operation, _NotStarted(facts))
    if not operation.recipe.verify:
        return result
    with as_folder(operation) as verified:  # the logit check runs a folder
        return verified
