"""MLX-LM. Its numbered checkpoints are files that share their folder's config."""

import re

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.sources import Tensors, transposed
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, Dialect, Trainer, holds

_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_WEIGHTS = r"(\d+_)?adapters\.safetensors"


def detect(folder: Subfolder) -> bool:
    return holds(folder, _WEIGHTS)


def _is_its_adapter(config: Config, tensors: Tensors) -> bool:
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)


def _translate_config(config: Config, label: str) -> Config:
    """MLX-LM multiplies by `scale` directly, which is alpha / rank in PEFT."""
    kind = config.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise MaterializeError(f"{label}: MLX-LM's fine_tune_type {kind!r} is not an adapter", "use mlx_lm.fuse")
    settings = config.get("lora_parameters")
    if not isinstance(settings, dict) or not all(type(settings.get(key)) in (int, float) for key in ("rank", "scale")):
        raise MaterializeError(f"{label}: lora_parameters needs a rank and a scale", "restore the trainer's file")
    return {
        "peft_type": "LORA",
        "r": settings["rank"],
        "lora_alpha": settings["scale"] * settings["rank"],
        "use_dora": kind == "dora",
        "base_model_name_or_path": config.get("model"),
    }


def _translate_tensors(tensors: Tensors) -> Tensors:
    """A linear layer's `lora_a` is (in, r) and its `lora_b` is (r, out): the transposes of PEFT's."""
    translated = {}
    for key, source in tensors.items():
        module, _, part = key.rpartition(".")
        if part not in _PARTS:
            translated[key] = source
            continue
        is_embedding = re.search(r"embed|wte", module.rpartition(".")[2])
        if len(source.shape) > 2 or is_embedding:
            # On a tied model MLX-LM also applies an embedding's LoRA as the head, and its DoRA uses another axis.
            raise MaterializeError(
                f"{key}: MLX-LM's LoRA on embeddings and on experts is not supported", "merge it with mlx_lm.fuse"
            )
        translated[f"{module}.{_PARTS[part]}"] = source if part == "m" else transposed(source)
    return translated


TRAINER = Trainer(
    "MLX-LM",
    detect,
    files={_WEIGHTS: Role.OTHER_ADAPTER},
    adapter_names=("adapters.safetensors",),
    step_names=(r"(\d+)_adapters\.safetensors",),
    dialect=Dialect(_is_its_adapter, _translate_config, _translate_tensors),
)
