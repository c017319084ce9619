"""Finds the adapter tensors that have no place in the model, and provably change nothing."""

from collections.abc import Collection

from peft_materialize.formats.architecture.configs import text_settings
from peft_materialize.formats.architecture.lookup import completed_config
from peft_materialize.formats.tensors.dtypes import FLOATS, torch_dtype
from peft_materialize.formats.tensors.sources import Source, same_values
from peft_materialize.merge.inputs.base import Base

from .keys import LORA_KEY, parameter_name
from .methods import moves_base
from .reading import Adapter


def idle_keys(adapter: Adapter, unmatched: Collection[str], base: Base) -> list[str]:
    """Return those of the unmatched keys that can be dropped. If all could, it is another model's adapter."""
    idle = [
        key for key in unmatched if _is_untrained(adapter, key) or _is_the_bases_own(key, adapter.tensors[key], base)
    ]
    return idle if len(idle) < len(adapter.tensors) else []


def _is_untrained(adapter: Adapter, key: str) -> bool:
    """Return whether the key is part of a LoRA whose B is still zero, as on a layer that the model never calls."""
    match = LORA_KEY.fullmatch(key)
    if not match or adapter.config.get("use_dora") or moves_base(adapter.config):
        return False
    stem = key.removesuffix(match["part"])
    parts = ("lora_B.weight", "lora_B.bias", "lora_embedding_A")
    zero_at_first = [adapter.tensors[stem + part] for part in parts if stem + part in adapter.tensors]
    return bool(zero_at_first) and not any(source.load().any() for source in zero_at_first)


def _is_the_bases_own(key: str, values: Source, base: Base) -> bool:
    """Return whether it is a copy of a tensor that the base stores, or of a buffer that the model computes."""
    import torch

    name = parameter_name(key)
    if name in base.tensors:
        return same_values(values, base.tensors[name])
    steps = torch.arange(values.numel, dtype=torch.float64, device="cpu")
    if name.endswith(".position_ids"):
        return values.load().view(-1).double().equal(steps)
    if name.endswith("inv_freq"):
        rope = text_settings(completed_config(base.config)).get("rope_parameters") or {}
        usual = float(rope.get("rope_theta", 0)) ** (-steps / values.numel)
        step = torch.finfo(torch_dtype(values.dtype)).eps if values.dtype in FLOATS else 0
        is_usual = values.load().view(-1).double().allclose(usual, rtol=max(step, 1e-5), atol=1e-7)
        return rope.get("rope_type") == "default" and is_usual
    return False
