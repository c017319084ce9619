"""The methods that vLLM calls on each worker for us: load a merge in place, and bring the last good one back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.serve.merges import MergeSpec, reopen
from peft_materialize.serve.refusals import RestartNeeded
from peft_materialize.serve.warm_up import warm_up
from peft_materialize.serve.weights import Origins, Weights, origins_of, torch_defaults

from .reloading import Reload, refuse_unreloadable

_log = logging.getLogger("vllm.materialize")


class Failure(TypedDict):
    """An error in plain values, as a worker returns it."""

    message: str
    needs_restart: bool


@dataclass
class WorkerState:
    """What a worker's model holds."""

    spec: MergeSpec | None = None  # None if it holds what vLLM's own loader gave it
    origins: Origins = field(default_factory=dict)  # empty if they are not known
    ignored: set[str] = field(default_factory=set)  # tensors that this worker is known to have no use for
    last_good: MergeSpec | None = None  # what it held before the last swap
    last_reload: Reload | None = None  # None unless the model was touched since it held `last_good`
    is_mixed: bool = False  # a reload has begun, and is not known to have landed
    first_manifest: dict[str, Any] = field(default_factory=dict)

    def begin_reload(self) -> None:
        """Note that nothing is known of the model's weights from now on."""
        self.origins = {}
        self.is_mixed = True

    def finish_reload(self, spec: MergeSpec | None, weights: Weights | None) -> None:
        """Note that the model holds these weights."""
        self.spec = spec
        self.origins = origins_of(weights.plan) if weights else {}
        self.is_mixed = False


def state_of(model: Any) -> WorkerState:
    """Return the model's state. It is kept on the model, so that both are freed together."""
    state: WorkerState = vars(model).setdefault("_materialize_state", WorkerState())
    return state


class WorkerExtension:
    """Pass `worker_extension_cls=WORKER_EXTENSION` to `vllm.LLM`. The load format needs no extension.

    A failure is returned, and not raised. If one of several workers raised, vLLM would leave the others' answers in
    their queues, and take them for the answers to its next call.
    """

    def materialize_load(self, spec: MergeSpec, only_changes: bool) -> Failure | None:
        """Load this merge in place of the model's weights."""
        return _failure_of(lambda: _load(self, spec, only_changes))

    def materialize_restore(self) -> Failure | None:
        """Load the weights from before the last `materialize_load` again."""
        return _failure_of(lambda: _restore(self))

    def materialize_warm_up(self) -> Failure | None:
        """Import and compile what a swap needs."""
        return _failure_of(warm_up)

    def materialize_started_with(self) -> dict[str, Any]:
        """Return the spec and the manifest of the merge that vLLM started on."""
        state = _state(self)
        return {"spec": state.spec, "manifest": state.first_manifest}


def extend_workers() -> None:
    """Give every worker of this process the extension's methods, and leave `worker_extension_cls` to the user."""
    from vllm.v1.worker.worker_base import WorkerBase

    for name, method in vars(WorkerExtension).items():
        if name.startswith("materialize_"):
            setattr(WorkerBase, name, method)


def _state(worker: Any) -> WorkerState:
    return state_of(worker.get_model())


def _failure_of(work: Callable[[], None]) -> Failure | None:
    try:
        with os_errors():
            work()
    except MaterializeError as error:
        return Failure(message=error.message, needs_restart=isinstance(error, RestartNeeded))
    except Exception as error:
        _log.exception("reloading the weights failed")
        return Failure(message=f"{type(error).__name__}: {error}", needs_restart=False)
    return None


def _open(spec: MergeSpec) -> Weights:
    with torch_defaults():
        return Weights(reopen(spec))


def _load(worker: Any, spec: MergeSpec, only_changes: bool) -> None:
    state = _state(worker)
    if not state.is_mixed:
        state.last_good = state.spec
        state.last_reload = None
    refuse_unreloadable(worker)
    weights = _open(spec)
    held = state.origins
    # After a restore that failed, the damage of that reload is still to be made good.
    if state.last_reload is None:
        state.last_reload = Reload(worker.get_model())
    state.begin_reload()
    state.ignored |= state.last_reload.load(worker, weights, held, state.ignored, only_changes)
    state.finish_reload(spec, weights)


def _restore(worker: Any) -> None:
    """Undo the last reload. That is also needed where it succeeded, if another worker's did not."""
    state = _state(worker)
    if state.last_reload is None:
        return
    weights = _open(state.last_good) if state.last_good else None
    state.begin_reload()
    state.last_reload.undo(worker, weights)
    state.finish_reload(state.last_good, weights)
