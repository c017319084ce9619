"""A callback that lets the trainer itself say what it trained.

Trainer(..., callbacks=[RecordCallback()])
"""

import copy
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers

from .adapters.record import RECORD, TrainerRecord
from .checks.sampling import log_probabilities, sample_of, token_batches
from .errors import MaterializeError
from .quantization.settings import find_settings
from .storage.files import replace_file

__all__ = ["RecordCallback"]


class RecordCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Writes materialize_record.json into each checkpoint: the live model's config, and its output on a few prompts.

    It changes nothing in training. If it fails, it logs a warning, and training goes on.
    """

    def __init__(self, prompts: Sequence[str] | None = None) -> None:
        if prompts is not None and (isinstance(prompts, str) or not all(isinstance(text, str) for text in prompts)):
            raise MaterializeError("prompts is not a list of texts", 'write prompts=["a prompt", "another"]')
        self._prompts = list(prompts or ())

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        """Every process runs the model, since sharded weights need them all. The one that saves writes."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        try:
            record = _record(trainer["model"], trainer.get("processing_class"), self._prompts, args)
            if args.should_save:
                replace_file(folder / RECORD, msgspec.json.encode(record))
        except Exception as error:  # a run that takes days must not end over its record
            logging.getLogger("peft_materialize").warning(f"{folder} gets no {RECORD}: {type(error).__name__}: {error}")


def _record(outer: Any, processor: Any, prompts: list[str], args: Any) -> TrainerRecord:
    inner = next(module for module in outer.modules() if isinstance(module, transformers.PreTrainedModel))
    model = outer if hasattr(type(outer), "get_base_model") else inner  # PEFT's wrapper, or else none
    tokenizer = getattr(processor, "tokenizer", processor)
    embedding = inner.get_input_embeddings()
    size = getattr(embedding, "num_embeddings", None) or inner.config.get_text_config().vocab_size
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        tokenizer = None
    added = [] if tokenizer is None else [index for index in sorted(tokenizer.added_tokens_decoder) if index < size]
    # Calling a tokenizer resets its truncation, which the trainer's next save would show.
    batches = token_batches(copy.deepcopy(tokenizer), prompts, size, added[-16:])
    with _undisturbed(outer), torch.no_grad():
        on = [log_probabilities(model, tokens) for _, tokens in batches]
        for module in outer.modules():
            if hasattr(type(module), "disable_adapters") and "_disable_adapters" in vars(module):
                module._disable_adapters = True  # PEFT's own switch would also change which parameters are trained
        samples = [
            sample_of(*batch, ours, log_probabilities(model, batch[1])) for batch, ours in zip(batches, on, strict=True)
        ]
    config = json.loads(inner.config.to_json_string(use_diff=False))
    quantization = find_settings(config, {})
    return TrainerRecord(config, quantization, _precision(inner, quantization or {}, args), samples, _class_name(inner))


def _class_name(model: Any) -> str:
    """That of transformers' own class, under any that a trainer or FSDP has derived from it."""
    return next(kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))


def _precision(model: Any, quantization: dict[str, Any], args: Any) -> str:
    """The coarsest that takes part. TF32 has the digits of float16."""
    if quantization.get("load_in_8bit"):
        return "int8"
    used = {str(parameter.dtype).removeprefix("torch.") for parameter in model.parameters()}
    used.add(quantization.get("bnb_4bit_compute_dtype", "float32"))
    if args.bf16 or "bfloat16" in used:
        return "bfloat16"
    has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "float16" if args.fp16 or "float16" in used or has_tf32 else "float32"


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
