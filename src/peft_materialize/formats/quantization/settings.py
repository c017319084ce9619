"""Finds, removes and sets a model's quantization settings, which are usually config.json's `quantization_config`."""

from collections.abc import Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile

from . import modelopt
from .interface import Settings

_KEY = "quantization_config"
_AT_THE_TOP = ("quantization", "compression_config")  # MLX's key, and an old one of compressed-tensors


def find_settings(config: dict[str, Any], side_files: Mapping[str, InputFile]) -> Any:
    """Return the model's quantization settings, wherever its format keeps them, or None if it is not quantized."""
    for key in (_KEY, *_AT_THE_TOP):
        if config.get(key):
            return config[key]
    text_config = config.get("text_config")
    if isinstance(text_config, dict) and text_config.get(_KEY):
        return text_config[_KEY]
    if modelopt.SIDE_FILE in side_files:
        return {"quant_method": "modelopt"} | side_files[modelopt.SIDE_FILE].read_object()
    return None


def method_of(settings: Settings) -> str | None:
    """Return the format's name, such as "gptq". Some formats leave `quant_method` out, or have had several names."""
    method = settings.get("quant_method")
    if method:
        return "modelopt" if str(method).startswith("modelopt") else str(method).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    if {"config_groups", "sparsity_config"} & settings.keys():
        return "compressed-tensors"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else None


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the same model stored as floats."""
    return _without_nested({key: value for key, value in config.items() if key not in _AT_THE_TOP or not value})


def _without_nested(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nested(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (_KEY, "_pre_quantization_dtype") or value is None
    }


def with_settings(config: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the config with these settings at its top level, where both transformers and vLLM look first."""
    return config | {_KEY: settings}
