"""What the live model computes on a few prompts, with its adapter on and off."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from peft_materialize.merge.checks.sampling import logits_of, sample_of, token_batches
from peft_materialize.merge.inputs.adapters.record import Sample

from .live_model import LiveModel


def samples_of(model: LiveModel, prompts: list[str]) -> list[Sample]:
    """One prompt at a time, since the logits of one can take hundreds of megabytes."""
    # Calling a tokenizer resets its truncation, which the trainer's next save would show.
    batches = token_batches(copy.deepcopy(model.tokenizer), prompts, model.vocabulary_size, model.added_tokens)
    with _undisturbed(model.outer), torch.no_grad():
        return [_sample(model, text, tokens) for text, tokens in batches]


def _sample(model: LiveModel, text: str | None, tokens: list[int]) -> Sample:
    [on] = logits_of(model.runnable, [tokens])
    # PEFT's own switch would also change which parameters are trained.
    layers = [module for module in model.outer.modules() if vars(module).get("_disable_adapters") is False]
    for layer in layers:
        layer._disable_adapters = True
    [off] = logits_of(model.runnable, [tokens])
    for layer in layers:
        layer._disable_adapters = False
    return sample_of(text, tokens, on, off)


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """Evaluate, and then put back all that a forward pass can move: modes, switches, buffers and random numbers."""
    saved = [
        (
            module,
            {name: value for name, value in vars(module).items() if isinstance(value, int | float | torch.Tensor)},
            dict(module._buffers),
        )
        for module in model.modules()
    ]
    device = next(model.parameters()).device
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            for module in model.modules():
                # On a CPU, a layer of bitsandbytes repacks its weights for good once it is evaluated.
                module.training &= type(module).__module__.startswith("bitsandbytes")
            yield
    finally:
        for module, switches, buffers in saved:
            vars(module).update(switches)
            module._buffers.update(buffers)  # dynamic RoPE shrinks its table for a short prompt
            if hasattr(module, "reshard"):  # FSDP leaves the outermost module's weights gathered
                module.reshard()
