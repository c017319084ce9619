"""Every refusal and finding of a merge, before the costly start of a server. Nothing is kept."""

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.pipeline import Result, check_only, execute
from peft_materialize.merge.planning.audits.vllm_loading import BITSANDBYTES, why_vllm_cannot_load
from peft_materialize.merge.planning.operation import Operation
from peft_materialize.serve.vllm.audit import ServingFacts
from peft_materialize.serve.vllm.target import VllmTarget

from .installation import has_bitsandbytes_plugin


class _NotStarted(VllmTarget):
    """A vLLM that is yet to start, and so must also be able to load the merge's format."""

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        causes = why_vllm_cannot_load(side_object(operation.plan.side_files, CONFIG), operation.plan.tensors)
        certain = [cause for cause in causes if not (cause == BITSANDBYTES and has_bitsandbytes_plugin())]
        return [*super().findings(operation, found), *(finding("cannot-serve", cause) for cause in certain)]


def check_before_start(operation: Operation, facts: ServingFacts) -> Result:
    """Run a merge's checks as for a server with these facts, and raise if one fails."""
    result = execute(operation, _NotStarted(facts))
    if operation.recipe.verify:  # the logit check needs a folder
        return check_only(operation)
    return result
