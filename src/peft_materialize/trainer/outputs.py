"""What the live model computes on a few prompts, with its adapter on and off."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from peft_materialize.merge.checks.sampling import Prompt, logits_of, make_prompts, sample_of
from peft_materialize.merge.inputs.adapters.record import Sample

from .live_model import LiveModel
from .safety import forbidding_collectives


def tokenize_prompts(model: LiveModel, texts: list[str]) -> list[Prompt]:
    """Tokenize the user's texts, or ours if there are none."""
    # Calling a tokenizer resets its truncation, which the trainer's next save would show.
    tokenizer = copy.deepcopy(model.tokenizer)
    return make_prompts(tokenizer, texts, model.vocabulary_size, model.added_tokens)


def run_prompts(model: LiveModel, prompts: list[Prompt]) -> list[Sample]:
    """Run the model on one prompt at a time, since the logits of one can take hundreds of megabytes."""
    samples = []
    # A compiled layer would be compiled anew for each prompt, and use up the recompilations that training needs.
    with _evaluating(model.outer), torch.no_grad(), torch.compiler.set_stance("force_eager"), forbidding_collectives():
        for prompt in prompts:
            [on] = logits_of(model.runnable, [prompt.tokens])
            with _adapters_off(model.outer):
                [off] = logits_of(model.runnable, [prompt.tokens])
            samples.append(sample_of(prompt, on, off))
    return samples


@contextmanager
def _adapters_off(model: Any) -> Iterator[None]:
    """Turn the adapter's layers off. PEFT's own switch would also change which parameters are trained."""
    layers = [module for module in model.modules() if vars(module).get("_disable_adapters") is False]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Switch to evaluation, and then put back all that a forward pass can move: modes, buffers and random numbers."""
    saved = []
    for module in model.modules():
        attributes = {
            name: value for name, value in vars(module).items() if isinstance(value, int | float | torch.Tensor)
        }
        saved.append((module, attributes, dict(module._buffers)))
    device = next(model.parameters()).device
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            for module in model.modules():
                # On a CPU, a layer of bitsandbytes repacks its weights for good once it is evaluated.
                if not type(module).__module__.startswith("bitsandbytes"):
                    module.training = False
            yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).update(attributes)
            module._buffers.update(buffers)  # dynamic RoPE shrinks its table for a short prompt
