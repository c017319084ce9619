"""Merging while vLLM starts. No model is being served yet, so the tensors are measured as they are loaded."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from peft_materialize.common.progress import Progress
from peft_materialize.merge.outputs.target import Draft
from peft_materialize.merge.pipeline import execute
from peft_materialize.merge.planning.operation import Operation
from peft_materialize.serve.merges import Silent, open_for_serving, refuse_options_without_merge, reopen, spec_of
from peft_materialize.serve.vllm.compatibility import StartedModel
from peft_materialize.serve.vllm.settings import read_settings
from peft_materialize.serve.vllm.target import StartedVllm
from peft_materialize.serve.weights import Weights, origins_of, torch_defaults

from .extension import extend_workers, state_of

Tensors = Iterator[tuple[str, torch.Tensor]]


class VllmLog(Progress):
    """Puts warnings into vLLM's log."""

    def on_warning(self, message: str) -> None:
        logging.getLogger("vllm.materialize").warning(message)


class StartingVllm(StartedVllm):
    """A vLLM that is loading its model. Writing the merge means handing its tensors to `load`."""

    def __init__(self, started: StartedModel, load: Callable[[Tensors], None]) -> None:
        super().__init__(started)
        self._load = load

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        weights = Weights(operation)
        self._load(weights.named(weights.plan.tensors))
        yield Draft({}, weights.measures)


def load_first(extra_config: Any, model: Any, model_config: Any, load: Callable[[Tensors | None], None]) -> None:
    """Compute and check the merge that the extra config names, and load it into a new model.

    `load` puts tensors into the model. Given None, it reads them as vLLM always does.
    """
    if model_config.runner_type == "draft":
        load(_draft_tensors(extra_config, model_config))
        return
    models_dtype = torch.get_default_dtype()

    def load_in_models_dtype(tensors: Tensors) -> None:
        torch.set_default_dtype(models_dtype)
        load(tensors)
        torch.set_default_dtype(torch.float32)

    options, _ = read_settings(extra_config, model_config)
    refuse_options_without_merge(options)
    with torch_defaults():
        operation = open_for_serving(options, VllmLog())
        result = execute(operation, StartingVllm(StartedModel(model_config), load_in_models_dtype))
    state = state_of(model)
    state.spec = spec_of(operation)
    state.origins = origins_of(operation.ready_plan())
    state.first_manifest = result.manifest
    extend_workers()


def _draft_tensors(extra_config: Any, draft_config: Any) -> Tensors | None:
    """Return the merged tensors for the draft model of speculative decoding, or None if it is a model of its own."""
    target_config = get_current_vllm_config().speculative_config.target_model_config
    if draft_config.model != target_config.model:
        return None
    options, _ = read_settings(extra_config, target_config)
    with torch_defaults():
        weights = Weights(open_for_serving(options, Silent()))
    return weights.named(weights.plan.tensors)


def held_tensors(model: Any) -> Tensors | None:
    """Return the tensors of the merge that the model holds, or None if vLLM's own loader filled it."""
    spec = state_of(model).spec
    if spec is None:
        return None
    weights = Weights(reopen(spec))
    return weights.named(weights.plan.tensors)
