"""A running vLLM as a target: measure the changed tensors, run the checks, and only then touch the model."""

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
        self._reload = reload
        self._held = held

    def find_existing(self, operation: Operation) -> Manifest | None:
        if self._held and self._held.key == operation.key:
            return self._held
        return None

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        def commit(manifest: Manifest) -> Manifest:
            self._reload(manifest)
            return manifest

        with super().draft(operation) as measured:
            yield Draft({}, measured.measures, commit)


def reload_workers(rpc: Callable[..., list[Any]], spec: MergeSpec, only_changes: bool) -> None:
    """Have every worker load the merge. `rpc` calls a method on all of them, and returns their answers.

    If one fails, all load the last model again, and this raises. If that fails too, the error is `NoUsableModel`.
    """

    def first_failure(method: str, *arguments: Any) -> Failure | None:
        try:
            return next(filter(None, rpc(method, *arguments)), None)
        except Exception as error:  # the workers' methods raise nothing, so the engine itself has failed
            raise NoUsableModel(f"{_UNUSABLE}: {error}", "restart vLLM") from error

    failure = first_failure("materialize_load", spec, only_changes)
    if not failure:
        return
    of_restore = first_failure("materialize_restore")
    if of_restore:
        message = f"{_UNUSABLE}: {failure['message']}; and the last model did not come back: {of_restore['message']}"
        if failure["needs_restart"]:
            raise RestartNeededAndNoUsableModel(message)
        raise NoUsableModel(message, "restart vLLM")
    message = f"the swap failed, and vLLM holds the last model again: {failure['message']}"
    if failure["needs_restart"]:
        raise RestartNeeded(message)
    raise EnvironmentFailure(message, "swap again")
