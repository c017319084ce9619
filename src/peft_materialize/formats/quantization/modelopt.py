"""NVIDIA's ModelOpt: FP8 by tensor, channel or block, and NVFP4."""

from .codes import ByteCodes, PackedFp4
from .interface import FloatLayers, Format, Parts, Settings, Unsupported, run_time_parts, with_skipped_layers
from .scaled import Scaled, find_block

SIDE_FILE = "hf_quant_config.json"  # older exports have their settings only here
_WEIGHTS_ONLY = ("W4A16_NVFP4", "FP8_PB_WO", "NONE")
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", *_WEIGHTS_ONLY)


def _inner(settings: Settings) -> Settings:
    """Return the settings proper. The side file nests them under "quantization", and config.json does not."""
    inner: Settings = settings.get("quantization") or settings
    return inner


def _algorithms(settings: Settings) -> set[str]:
    inner = _inner(settings)
    layers = inner["quantized_layers"].values() if inner.get("quant_algo") == "MIXED_PRECISION" else [inner]
    return {str(layer.get("quant_algo")).upper() for layer in layers}


def _check(settings: Settings) -> None:
    unknown = _algorithms(settings) - set(_ALGORITHMS)
    if unknown:
        raise Unsupported(f"modelopt's {min(unknown)}")


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if name.endswith(".pre_quant_scale"):
        raise Unsupported(f"modelopt and a scale of activations that is applied at run time ({name})")
    if not name.endswith(".weight_scale"):
        return
    weight = name.removesuffix("_scale")
    stored = parts.take(weight)
    scales = parts.take(name)
    if stored.dtype == "U8":
        block = (1, int(_inner(settings).get("group_size") or 16))
        parts.put(weight, Scaled(PackedFp4(stored), scales, block, global_multiplier=parts.take(f"{name}_2")))
    else:
        blocks = [(128, 128)] if len(scales.shape) > 1 else []
        parts.put(weight, Scaled(ByteCodes(stored), scales, find_block(stored.shape, scales, blocks)))


def _at_run_time(settings: Settings) -> list[str]:
    inner = _inner(settings)
    return run_time_parts(
        activations=_algorithms(settings) - set(_WEIGHTS_ONLY),
        kv_cache=inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo"),
    )


def with_float_layers(settings: Settings, floats: FloatLayers) -> Settings:
    """Exempt the float layers, in the settings of either config.json or the side file."""
    if "quantization" in settings:
        return settings | {"quantization": with_skipped_layers(_inner(settings), "exclude_modules", floats)}
    return with_skipped_layers(settings, "ignore", floats)


FORMAT = Format(_read, _check, _at_run_time, with_float_layers)
