"""What runs in each of vLLM's workers: reloading the model in place, and bringing the last good one back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ...errors import MaterializeError, os_errors
from ...serving.merges import Order, Warnings, open_for_vllm, order_for, reopen
from ...serving.weights import Origins, Weights, origins_of, torch_defaults
from .reloading import reload_all, reload_changes

_log = logging.getLogger("vllm.materialize")


@dataclass
class Held:
    """What a worker's model holds."""

    order: Order | None = None  # None: what vLLM's own loader gave it
    origins: Origins = field(default_factory=dict)
    damaged: bool = False
    last_good: Order | None = None
    first_manifest: dict[str, Any] = field(default_factory=dict)


_HELD: "WeakKeyDictionary[Any, Held]" = WeakKeyDictionary()


def held_by(model: Any) -> Held:
    return _HELD.setdefault(model, Held())


class WorkerExtension:
    """Pass `worker_extension_cls=WORKER_EXTENSION` to `vllm.LLM`. The load format needs no extension.

    A failure is returned as text. If one of several workers raised, vLLM would leave the others' answers in their
    queues, and take them for the answers to its next call.
    """

    def materialize_load(self, order: Order, only_changes: bool) -> str | None:
        held = _held(self)
        if not held.damaged:
            held.last_good = held.order
        return _error_of(lambda: _load(self, order, only_changes))

    def materialize_restore(self) -> str | None:
        held = _held(self)
        if held.order is held.last_good and not held.damaged:
            return None
        return _error_of(lambda: _load(self, held.last_good, only_changes=False))

    def materialize_started_with(self) -> dict[str, Any]:
        return {"order": _held(self).order, "manifest": _held(self).first_manifest}

    def materialize_swap(self, options: dict[str, Any]) -> None:
        """Loads a merge, with no check and no reset of a cache."""
        _load(self, order_for(open_for_vllm(options, Warnings())), only_changes=False)


def extend_workers() -> None:
    """Give every worker of this process the extension's methods, and leave `worker_extension_cls` to the user."""
    from vllm.v1.worker.worker_base import WorkerBase

    for name, method in vars(WorkerExtension).items():
        if name.startswith("materialize_"):
            setattr(WorkerBase, name, method)


def _held(worker: Any) -> Held:
    return held_by(worker.get_model())


def _error_of(work: Callable[[], None]) -> str | None:
    try:
        with os_errors():
            work()
    except MaterializeError as error:
        return error.message
    except Exception as error:
        _log.exception("reloading the weights failed")
        return f"{type(error).__name__}: {error}"
    return None


def _load(worker: Any, order: Order | None, only_changes: bool) -> None:
    held = _held(worker)
    with torch_defaults():
        weights = Weights(reopen(order)) if order else None
    before, held.origins, held.damaged = held.origins, {}, True
    if weights is None:
        reload_all(worker, None)
    elif not (only_changes and before and reload_changes(worker, weights, before)):
        reload_all(worker, weights.named(weights.plan.tensors))
    held.order, held.origins, held.damaged = order, origins_of(weights.plan) if weights else {}, False
