"""Other trainers' formats, rewritten as PEFT's."""

import re
from typing import Any

from ...errors import MaterializeError
from ...tensors.sources import Part, Source, Tensors, transposed

_TINKER_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>w[123])\.lora_A\.weight")
_MLX_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


def is_mlx(config: dict[str, Any]) -> bool:
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def mlx_config(config: dict[str, Any], label: str) -> dict[str, Any]:
    """MLX-LM multiplies by `scale` directly, which is alpha / rank in PEFT."""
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


def from_mlx(key: str, source: Source) -> tuple[str, Source]:
    """A linear layer's lora_a is (in, r) and its lora_b (r, out). An embedding's are (vocabulary, r) and (r, width)."""
    module, _, part = key.rpartition(".")
    if part not in _MLX_PARTS:
        return key, source
    is_embedding = bool(re.search(r"embed|wte", module.rpartition(".")[2]))
    if len(source.shape) > 2 or is_embedding:
        # On a tied model MLX-LM also applies an embedding's LoRA as the head, and its DoRA uses another axis.
        raise MaterializeError(
            f"{key}: MLX-LM's LoRA on embeddings and on experts is not supported", "merge it with mlx_lm.fuse"
        )
    return f"{module}.{_MLX_PARTS[part]}", source if part == "m" else transposed(source)


def from_tinker(tensors: Tensors) -> Tensors:
    """Its head is `unembed_tokens`. Its experts are 3-D factors, of which one may be shared by all experts."""
    result = {re.sub(r"^(?:.*\.)?unembed_tokens\.", "lm_head.", key): source for key, source in tensors.items()}
    for key in list(result):
        match, partner = _TINKER_EXPERTS.fullmatch(key), key.replace(".lora_A.", ".lora_B.")
        if not match or partner not in result:
            continue
        pair = {"A": result[key], "B": result[partner]}
        counts = {source.shape[0] if len(source.shape) == 3 else 0 for source in pair.values()}
        if 0 in counts or len(counts - {1}) != 1:
            continue
        del result[key], result[partner]
        for expert in range(max(counts)):
            for letter, source in pair.items():
                name = f"{match['experts']}.{expert}.{match['matrix']}.lora_{letter}.weight"
                result[name] = _matrix(source, expert % source.shape[0])
    return result


def _matrix(stack: Source, index: int) -> Source:
    return Part(stack.shape[1:], stack, index * (stack.numel // stack.shape[0]))
