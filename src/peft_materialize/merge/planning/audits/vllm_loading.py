"""Quantized outputs that vLLM does not load. Each case was found in its source, from 0.32 to 0.36."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from peft_materialize.common.findings import Finding, finding

BITSANDBYTES = "vLLM loads bitsandbytes only through a plugin"


def vllm_loading_findings(config: Mapping[str, Any], tensors: Collection[str]) -> list[Finding]:
    """Return a finding for each reason why vLLM cannot load an output with this config and these tensor names."""
    return [finding("vllm-cannot-load", cause) for cause in why_vllm_cannot_load(config, tensors)]


def why_vllm_cannot_load(config: Mapping[str, Any], tensors: Collection[str]) -> Iterator[str]:
    """Yield each reason why vLLM cannot load a model with this config and these tensor names."""
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return
    if settings.get("quant_method") == "bitsandbytes":
        yield BITSANDBYTES
    if settings.get("quant_method") == "gptq" and _orders_groups_by_activation(settings):
        yield "vLLM does not load GPTQ that has both groups and desc_act"
    mixers = tuple(f"{mixer}." for mixer in mamba1_mixers(tensors))
    for name in tensors:
        if name.startswith(mixers) and "scale" in name.rpartition(".")[2]:
            yield f"vLLM takes Mamba-1's projections only as floats, and {name.rpartition('.')[0]} is quantized"
            return


def mamba1_mixers(tensors: Collection[str]) -> set[str]:
    """Return the modules that are Mamba-1 mixers. They have an x_proj, which Mamba-2's lack."""
    return {name.partition(".x_proj.")[0] for name in tensors if ".x_proj." in name}


def _orders_groups_by_activation(settings: dict[str, Any]) -> bool:
    rules = (settings.get("dynamic") or {}).items()
    variants = [settings, *(settings | changes for pattern, changes in rules if not pattern.startswith("-:"))]
    return any(variant.get("desc_act") and variant.get("group_size") != -1 for variant in variants)
