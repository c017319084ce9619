"""The model that a trainer hands to its callbacks, under whatever wrappers."""

import functools
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState

_ADDED_TOKENS = 16


class LiveModel:
    """`outer` is the model as the trainer has it, and `inner` the transformers model inside."""

    def __init__(self, outer: Any, processor: Any) -> None:
        self.outer = getattr(outer, "_orig_mod", outer)  # without torch.compile's wrapper
        self.inner: Any = next(module for module in outer.modules() if isinstance(module, transformers.PreTrainedModel))
        # PEFT's wrapper takes part in a forward pass. Others, such as sentence-transformers', take no ids.
        self.runnable = self.outer if hasattr(type(self.outer), "get_base_model") else self.inner
        self.adapter_names = set(getattr(self.inner, "peft_config", ()))
        tokenizer = getattr(processor, "tokenizer", processor)
        self.tokenizer = tokenizer if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) else None
        rows = getattr(self.inner.get_input_embeddings(), "num_embeddings", None)
        self.vocabulary_size: int = rows or self.inner.config.get_text_config().vocab_size

    @functools.cached_property
    def added_tokens(self) -> list[int]:
        """The ids of the last few added tokens. Ordinary text never has them, and training may have set their rows."""
        if self.tokenizer is None:
            return []
        ids = [token for token in sorted(self.tokenizer.added_tokens_decoder) if token < self.vocabulary_size]
        return ids[-_ADDED_TOKENS:]

    @property
    def class_name(self) -> str:
        """The name of transformers' own class, under any that a trainer or FSDP has derived from it."""
        return next(cls.__name__ for cls in type(self.inner).__mro__ if cls.__module__.startswith("transformers"))

    def precision(self, quantization: dict[str, Any], args: Any) -> str:
        """Return the coarsest precision that takes part in a forward pass: float32, float16, bfloat16 or int8."""
        mixed = {AcceleratorState().mixed_precision, getattr(args, "mixed_precision", "no")}
        if quantization.get("load_in_8bit") or "fp8" in mixed:  # FP8 is nearest to int8
            return "int8"
        dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in self.inner.parameters()}
        dtypes.add(quantization.get("bnb_4bit_compute_dtype", "float32"))
        if args.bf16 or "bf16" in mixed or "bfloat16" in dtypes:
            return "bfloat16"
        uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"  # which has the digits of float16
        if args.fp16 or "fp16" in mixed or "float16" in dtypes or uses_tf32:
            return "float16"
        return "float32"
