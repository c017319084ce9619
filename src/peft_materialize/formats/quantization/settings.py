"""Where a model folder says how it is quantized."""

from collections.abc import Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile

from . import modelopt
from .format import Settings

_KEY = "quantization_config"
_AT_THE_TOP = ("quantization", "compression_config")  # MLX's key, and an old one of compressed-tensors


def find_settings(config: dict[str, Any], side_files: Mapping[str, InputFile]) -> Any:
    """Falsy if the model is not quantized."""
    text = config.get("text_config")
    places = [config.get(key) for key in (_KEY, *_AT_THE_TOP)] + [text.get(_KEY) if isinstance(text, dict) else None]
    if not (found := next(filter(None, places), None)) and modelopt.SIDE_FILE in side_files:
        return {"quant_method": "modelopt"} | side_files[modelopt.SIDE_FILE].read_object()
    return found


def method_of(settings: Settings) -> str | None:
    """Some formats leave `quant_method` out, or have had several names."""
    if method := settings.get("quant_method"):
        return "modelopt" if str(method).startswith("modelopt") else str(method).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    if {"config_groups", "sparsity_config"} & settings.keys():
        return "compressed-tensors"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else None


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the same model as floats."""
    return _without_nested({key: value for key, value in config.items() if key not in _AT_THE_TOP or not value})


def _without_nested(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nested(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (_KEY, "_pre_quantization_dtype") or value is None
    }


def with_settings(config: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """At the top, where both transformers and vLLM look first."""
    return config | {_KEY: settings}
