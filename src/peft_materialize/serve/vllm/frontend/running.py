"""A running vLLM as a target: compute each changed tensor once, run the checks, and only then touch the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.merge.manifest import Manifest
from peft_materialize.merge.outputs.target import Draft
from peft_materialize.merge.planning.operation import Operation
from peft_materialize.serve.merges import MergeSpec
from peft_materialize.serve.refusals import NoUsableModel, RestartNeeded, RestartNeededAndNoUsableModel
from peft_materialize.serve.vllm.compatibility import StartedModel
from peft_materialize.serve.vllm.target import StartedVllm
from peft_materialize.serve.vllm.workers.extension import Failure

_UNUSABLE = "the swap failed midway, and vLLM holds no usable model"


class RunningVllm(StartedVllm):
    """`reload` makes the engine hold the merge. `held` is the manifest of what it holds now, if that is certain."""

    def __init__(self, started: StartedModel, reload: Callable[[Manifest], None], held: Manifest | None = None) -> None:
        super().__init__(started)
        self._reload, self._held = reload, held

    def find_existing(self, operation: Operation) -> Manifest | None:
        return self._held if self._held and self._held.key == operation.key else None

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        def commit(manifest: Manifest) -> Manifest:
            self._reload(manifest)
            return manifest

        with super().draft(operation) as measured:
            yield Draft({}, measured.measures, commit)


def reload_workers(rpc: Callable[..., list[Any]], spec: MergeSpec, only_changes: bool) -> None:
    """Afterwards each worker has proved that it holds the new model, or the last one, or `NoUsableModel` is raised."""

    def first_failure(method: str, *arguments: Any) -> Failure | None:
        try:
            return next(filter(None, rpc(method, *arguments)), None)
        except Exception as error:  # the workers' methods raise nothing, so the engine itself has failed
            raise NoUsableModel(f"{_UNUSABLE}: {error}", "restart vLLM") from error

    if not (failure := first_failure("materialize_load", spec, only_changes)):
        return
    if second := first_failure("materialize_restore"):
        message = f"{_UNUSABLE}: {failure['message']}; and the last model did not come back: {second['message']}"
        raise (
            RestartNeededAndNoUsableModel(message)
            if failure["needs_restart"]
            else NoUsableModel(message, "restart vLLM")
        )
    message = f"the swap failed, and vLLM holds the last model again: {failure['message']}"
    raise RestartNeeded(message) if failure["needs_restart"] else EnvironmentFailure(message, "swap again")
