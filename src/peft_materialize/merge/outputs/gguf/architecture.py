"""Writes a model's hyperparameters as GGUF metadata, and refuses those that llama.cpp cannot reproduce."""

import math
from collections.abc import Callable
from typing import Any

import gguf
import numpy

from peft_materialize.common.errors import MaterializeError

# The hint for a model that our export does not cover.
CONVERTER_HINT = "use llama.cpp's convert_hf_to_gguf.py"
_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}


def as_language_model(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with one architecture. A bare backbone, such as LlamaModel, becomes its causal LM."""
    guess = f"{str(config.get('model_type')).capitalize()}ForCausalLM"
    name = str((config.get("architectures") or [guess])[0])
    causal_lm = name.removesuffix("Model") + "ForCausalLM"
    return config | {"architectures": [causal_lm if causal_lm in _ARCHITECTURES else name]}


def architecture_of(config: dict[str, Any], label: str) -> str:
    """Return llama.cpp's name for the model's architecture, or raise if our export does not cover it."""
    [name] = as_language_model(config)["architectures"]
    if name not in _ARCHITECTURES:
        raise MaterializeError(
            f"{label}: GGUF export does not cover {name} ({config.get('model_type')}), "
            "only Llama, Mistral, Qwen2 and Qwen3",
            CONVERTER_HINT,
        )
    return _ARCHITECTURES[name]


def head_size(config: Any) -> int:
    """Return the dimension of one attention head, given transformers' config object."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def add_hyperparameters(writer: Any, config: Any, warn: Callable[[str], None]) -> dict[str, Any]:
    """Add the hyperparameters to a `GGUFWriter`, and return any extra tensors that llama.cpp needs, by name.

    `config` is transformers' config object, which knows the defaults.
    """
    if config.hidden_act != "silu":
        raise MaterializeError(f"GGUF export does not cover the activation {config.hidden_act}", CONVERTER_HINT)
    context = config.max_position_embeddings
    window = getattr(config, "sliding_window", None)
    if window and window < context:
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
    extra_fields = {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"} & rope.keys()
    is_partial = rope.get("partial_rotary_factor", 1) != 1
    if kind not in ("default", "linear", "yarn", "llama3") or extra_fields or is_partial:
        raise MaterializeError(f"GGUF export does not cover this rope scaling: {rope}", CONVERTER_HINT)
    writer.add_rope_freq_base(rope["rope_theta"])
    original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "llama3":
        return {"rope_freqs.weight": _llama3_frequency_divisors(rope, head_size(config), original)}
    return {}


def _llama3_frequency_divisors(rope: dict[str, Any], size: int, original_context: int) -> Any:
    """Return what Llama 3's RoPE scaling divides each frequency by.

    That is `factor` for one that turns few times within the original context, 1 for one that turns many times, and a
    blend of the two in between.
    """
    turns = original_context * rope["rope_theta"] ** (-numpy.arange(0, size, 2) / size) / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled = numpy.clip((turns - low) / (high - low), 0, 1) if high != low else turns > low
    return (1 / (unscaled + (1 - unscaled) / rope["factor"])).astype(numpy.float32)
