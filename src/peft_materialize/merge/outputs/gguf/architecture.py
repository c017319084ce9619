"""A model's hyperparameters, in GGUF's terms."""

import math
from collections.abc import Callable
from typing import Any

import gguf
import numpy

from peft_materialize.common.errors import MaterializeError

CONVERTER = "use llama.cpp's convert_hf_to_gguf.py"
_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}


def as_language_model(config: dict[str, Any]) -> dict[str, Any]:
    """A backbone's config, such as LlamaModel's, as transformers reads it when it is asked for a language model."""
    guess = f"{str(config.get('model_type')).capitalize()}ForCausalLM"
    name = str((config.get("architectures") or [guess])[0])
    whole = name.removesuffix("Model") + "ForCausalLM"
    return config | {"architectures": [whole if whole in _ARCHITECTURES else name]}


def architecture_of(config: dict[str, Any], label: str) -> str:
    [name] = as_language_model(config)["architectures"]
    if name not in _ARCHITECTURES:
        raise MaterializeError(
            f"{label}: GGUF export does not cover {name} ({config.get('model_type')}), "
            "only Llama, Mistral, Qwen2 and Qwen3",
            CONVERTER,
        )
    return _ARCHITECTURES[name]


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def add_hyperparameters(writer: Any, config: Any, warn: Callable[[str], None]) -> dict[str, Any]:
    """`config` is transformers' object, which knows the defaults. Returns tensors that llama.cpp needs besides."""
    if config.hidden_act != "silu":
        raise MaterializeError(f"GGUF export does not cover the activation {config.hidden_act}", CONVERTER)
    context = config.max_position_embeddings
    if (window := getattr(config, "sliding_window", None)) and window < context:
        warn(f"llama.cpp has no sliding window for this architecture, so the context is set to the window, {window}")
        context = window
    writer.add_context_length(context)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(head_size(config))
    return _add_rope(writer, config)


def _add_rope(writer: Any, config: Any) -> dict[str, Any]:
    rope = {name: value for name, value in config.rope_parameters.items() if value is not None}
    kind = rope.get("rope_type", "default")
    tuned = {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"} & rope.keys()
    if kind not in ("default", "linear", "yarn", "llama3") or tuned or rope.get("partial_rotary_factor", 1) != 1:
        raise MaterializeError(f"GGUF export does not cover this rope scaling: {rope}", CONVERTER)
    writer.add_rope_freq_base(rope["rope_theta"])
    original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind != "llama3":
        return {}
    # Each frequency is divided by `factor` if it turns few times in the original context, by 1 if many, and by a
    # blend of the two in between.
    size = head_size(config)
    turns = original * rope["rope_theta"] ** (-numpy.arange(0, size, 2) / size) / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled = numpy.clip((turns - low) / (high - low), 0, 1) if high != low else turns > low
    return {"rope_freqs.weight": (1 / (unscaled + (1 - unscaled) / rope["factor"])).astype(numpy.float32)}
