"""MLX-LM."""

import re
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.tensors.sources import Source, transposed

from .format import TrainerFormat

_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


def _is_mlx(config: dict[str, Any]) -> bool:
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def rewrite_config(config: dict[str, Any], label: str) -> dict[str, Any]:
    """MLX-LM multiplies by `scale` directly, which is alpha / rank in PEFT."""
    if not _is_mlx(config):
        return config
    kind, settings = config.get("fine_tune_type", "lora"), config.get("lora_parameters")
    if kind not in ("lora", "dora"):
        raise MaterializeError(f"{label}: MLX-LM's fine_tune_type {kind!r} is not an adapter", "use mlx_lm.fuse")
    if not isinstance(settings, dict) or not all(type(settings.get(key)) in (int, float) for key in ("rank", "scale")):
        raise MaterializeError(f"{label}: lora_parameters needs a rank and a scale", "restore the trainer's file")
    return {
        "peft_type": "LORA",
        "r": settings["rank"],
        "lora_alpha": settings["scale"] * settings["rank"],
        "use_dora": kind == "dora",
        "base_model_name_or_path": config.get("model"),
    }


def rewrite_key(key: str, source: Source, config: dict[str, Any]) -> tuple[str, Source]:
    """A linear layer's lora_a is (in, r) and its lora_b (r, out). An embedding's are (vocabulary, r) and (r, width)."""
    module, _, part = key.rpartition(".")
    if part not in _PARTS or not _is_mlx(config):
        return key, source
    is_embedding = bool(re.search(r"embed|wte", module.rpartition(".")[2]))
    if len(source.shape) > 2 or is_embedding:
        # On a tied model MLX-LM also applies an embedding's LoRA as the head, and its DoRA uses another axis.
        raise MaterializeError(
            f"{key}: MLX-LM's LoRA on embeddings and on experts is not supported", "merge it with mlx_lm.fuse"
        )
    return f"{module}.{_PARTS[part]}", source if part == "m" else transposed(source)


FORMAT = TrainerFormat(
    weights=("adapters.safetensors",),
    other_weights=r"\d+_adapters\.safetensors",
    step_names=(r"(\d+)_adapters\.safetensors",),
    harmless=(r"\d+_adapters\.safetensors",),
    rewrite_config=rewrite_config,
    rewrite_key=rewrite_key,
)
