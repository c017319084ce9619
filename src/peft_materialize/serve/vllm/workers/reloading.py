"""vLLM's `reload_weights`, with a proof that the model ends up as after a fresh start."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

import torch

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.serve.data_flow import NamedTensors
from peft_materialize.serve.proof import Proof
from peft_materialize.serve.refusals import RestartNeeded
from peft_materialize.serve.weights import Origins, Weights, differing, origins_of, with_their_sublayers

from .repairs import abandon_reload, catching_direct_copies, repacking_experts

_log = logging.getLogger("vllm.materialize")


def refuse_unreloadable(worker: Any) -> None:
    """Raise `RestartNeeded` if a reload would go wrong in a way that no proof could see afterwards."""
    from vllm.model_executor.model_loader import weight_utils

    model = worker.get_model()
    reload_calls_hooks = hasattr(weight_utils, "finalize_model_weights")  # in newer releases
    if hasattr(model, "process_weights_after_loading") and not reload_calls_hooks:
        raise RestartNeeded(f"{type(model).__name__} derives tensors from its weights only when vLLM starts")
    if worker.vllm_config.model_config.enable_sleep_mode and _weights_are_asleep():
        raise RestartNeeded('the weights have no memory while vLLM sleeps: call wake_up(tags=["weights"]) first')


def _weights_are_asleep() -> bool:
    """Ask the allocator. The engine's `is_sleeping` cannot tell, as it stays true until the KV cache is back too."""
    from vllm.device_allocator import get_mem_allocator_instance

    blocks = get_mem_allocator_instance().pointer_to_data.values()
    return any(block.is_asleep for block in blocks if block.tag == "weights")


class Reload:
    """One swap of one worker's model, and the way back if it fails."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._proof = Proof(model)
        # The sent tensors that reached the model, and the parameters that they reached. Undoing must do the same.
        self._arrived: set[str] = set()
        self._written: set[str] = set()

    def load(self, worker: Any, weights: Weights, held: Origins, ignored: set[str], only_changes: bool) -> set[str]:
        """Load the weights, and raise unless they landed. Return the tensors that proved to be of no use here.

        `held` says what the model holds now, and `ignored` has the tensors that are known to be of no use. With
        `only_changes`, it first tries to send only the sublayers that differ.
        """
        plan = weights.plan
        proof = self._proof
        changed = differing(plan, held)
        if held:
            expected = changed - ignored
        else:  # all may have changed, but only the computed ones are sure to have
            expected = plan.tensors.keys() - origins_of(plan).keys() - ignored
        names = with_their_sublayers(changed, plan)
        may_be_partial = only_changes and len(names) < len(plan.tensors) and not _reloads_directly(self._model)
        if may_be_partial and self._lands_alone(worker, weights.named(names), expected):
            _refuse(proof.find_stale_copies(changed))
            return set()
        self._send(worker, weights.named(plan.tensors))
        unused = proof.flow.sent - proof.arrived
        _refuse(
            proof.find_missing(proof.flow.copied_to_meta),
            proof.find_damage(),
            proof.find_skipped(unused & expected),
            proof.find_stale_copies(changed),
        )
        return unused & expected

    def _lands_alone(self, worker: Any, tensors: NamedTensors, expected: set[str]) -> bool:
        """Send only these tensors, and return whether they landed. That is faster, but some models need them all."""
        proof = self._proof
        try:
            self._send(worker, tensors)
            cause = _first(proof.find_missing(expected | proof.flow.copied_to_meta), proof.find_damage())
        except (MaterializeError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = repr(error)
        if cause:
            _log.info("reloading only what changed did not do (%s), so every tensor is reloaded", cause)
        return cause is None

    def undo(self, worker: Any, weights: Weights | None) -> None:
        """Load the old `weights`, and raise unless they landed. None stands for those that vLLM's own loader reads."""
        self._send(worker, weights.named(weights.plan.tensors) if weights else _read_by_vllm(worker))
        proof = self._proof
        # Two checkpoints of one model may differ in their names, as when only one of them stores its tied head.
        required = self._arrived & proof.flow.sent
        cause = _first(proof.find_missing(required), proof.find_damage(), proof.find_unwritten(self._written))
        if cause:
            raise EnvironmentFailure(cause)

    def _send(self, worker: Any, tensors: NamedTensors) -> None:
        """Have vLLM reload these tensors, while the proof follows them."""
        flow = self._proof.flow
        flow.forget_names()
        try:
            with repacking_experts(self._model), catching_direct_copies(self._model, flow), flow:
                worker.reload_weights(weights_iterator=flow.sending(tensors))
        except BaseException:
            abandon_reload(self._model)
            self._proof.before.put_back()
            raise
        finally:
            self._arrived |= self._proof.arrived
            self._written |= self._proof.written


def _first(*causes: Iterable[str]) -> str | None:
    return next(itertools.chain(*causes), None)


def _refuse(*causes: Iterable[str]) -> None:
    cause = _first(*causes)
    if cause:
        raise RestartNeeded(f"vLLM cannot reload this model in place: {cause}")


def _reloads_directly(model: Any) -> bool:
    """Return whether vLLM writes straight into the parameters, as newer releases may. It then needs every tensor."""
    from vllm.model_executor.model_loader import reload

    return hasattr(reload, "direct") and bool(reload.direct.reloads_directly(model))


def _read_by_vllm(worker: Any) -> NamedTensors:
    from vllm.model_executor.model_loader import get_model_loader

    config = worker.vllm_config
    tensors: NamedTensors = get_model_loader(config.load_config).get_all_weights(
        config.model_config, worker.get_model()
    )
    return tensors
