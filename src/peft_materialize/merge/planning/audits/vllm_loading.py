"""Quantized outputs that vLLM does not load. Each case was found in its source, from 0.32 to 0.36."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from peft_materialize.common.findings import Finding, finding

BITSANDBYTES = "vLLM loads bitsandbytes only through a plugin"


def vllm_loading_findings(config: Mapping[str, Any], tensors: Collection[str]) -> list[Finding]:
    """`config` is the output's, and `tensors` are the names in its shards."""
    return [finding("vllm-cannot-load", cause) for cause in why_vllm_cannot_load(config, tensors)]


def why_vllm_cannot_load(config: Mapping[str, Any], tensors: Collection[str]) -> Iterator[str]:
    if not isinstance(settings := config.get("quantization_config"), dict):
        return
    if settings.get("quant_method") == "bitsandbytes":
        yield BITSANDBYTES
    if settings.get("quant_method") == "gptq" and _orders_groups_by_activation(settings):
        yield "vLLM does not load GPTQ that has both groups and desc_act"
    mixers = tuple(f"{mixer}." for mixer in mamba1_mixers(tensors))
    scales = (name for name in tensors if "scale" in name.rpartition(".")[2])
    if mixers and (scale := next((name for name in scales if name.startswith(mixers)), None)):
        yield f"vLLM takes Mamba-1's projections only as floats, and {scale.rpartition('.')[0]} is quantized"


def mamba1_mixers(tensors: Collection[str]) -> set[str]:
    """The modules that hold a Mamba-1 layer. Mamba-2 has no x_proj."""
    return {name.partition(".x_proj.")[0] for name in tensors if ".x_proj." in name}


def _orders_groups_by_activation(settings: dict[str, Any]) -> bool:
    rules = (settings.get("dynamic") or {}).items()
    variants = [settings, *(settings | changes for pattern, changes in rules if not pattern.startswith("-:"))]
    return any(one.get("desc_act") and one.get("group_size") != -1 for one in variants)
