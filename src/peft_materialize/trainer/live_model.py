"""The model that a trainer hands to its callbacks, under whatever wrappers."""

from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FullyShardedDataParallel


class LiveModel:
    def __init__(self, outer: Any, processor: Any) -> None:
        self.outer = outer
        self.inner: Any = next(one for one in outer.modules() if isinstance(one, transformers.PreTrainedModel))
        # PEFT's and FSDP's wrappers take part in a forward pass. Others, such as sentence-transformers', take no ids.
        is_wrapper = hasattr(type(outer), "get_base_model") or isinstance(outer, FullyShardedDataParallel)
        self.runnable = outer if is_wrapper else self.inner
        tokenizer = getattr(processor, "tokenizer", processor)
        self.tokenizer = tokenizer if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) else None
        rows = getattr(self.inner.get_input_embeddings(), "num_embeddings", None)
        self.vocabulary_size: int = rows or self.inner.config.get_text_config().vocab_size

    @property
    def added_tokens(self) -> list[int]:
        """The last few, which ordinary text never has, and which training may have given a meaning."""
        ids = sorted(self.tokenizer.added_tokens_decoder) if self.tokenizer is not None else []
        return [index for index in ids if index < self.vocabulary_size][-16:]

    @property
    def class_name(self) -> str:
        """That of transformers' own class, under any that a trainer or FSDP has derived from it."""
        return next(kind.__name__ for kind in type(self.inner).__mro__ if kind.__module__.startswith("transformers"))

    def precision(self, quantization: dict[str, Any], args: Any) -> str:
        """The coarsest that takes part. TF32 has the digits of float16, and FP8 is nearest to int8."""
        mixed = {AcceleratorState().mixed_precision, getattr(args, "mixed_precision", "no")}
        if quantization.get("load_in_8bit") or "fp8" in mixed:
            return "int8"
        used = {str(parameter.dtype).removeprefix("torch.") for parameter in self.inner.parameters()}
        used.add(quantization.get("bnb_4bit_compute_dtype", "float32"))
        if args.bf16 or "bf16" in mixed or "bfloat16" in used:
            return "bfloat16"
        has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return "float16" if args.fp16 or "fp16" in mixed or "float16" in used or has_tf32 else "float32"
