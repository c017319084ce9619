"""NVIDIA's ModelOpt: FP8 by tensor, channel or block, and NVFP4."""

from .codes import Bytes, PackedFp4
from .format import ACTIVATIONS, KV_CACHE, FloatLayers, Format, Parts, Settings, Unsupported, with_names
from .scaled import Scaled, find_block

SIDE_FILE = "hf_quant_config.json"  # older exports have their settings only here
_WEIGHTS_ONLY = ("W4A16_NVFP4", "FP8_PB_WO", "NONE")
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", *_WEIGHTS_ONLY)


def _inner(settings: Settings) -> Settings:
    """The side file nests what config.json has at the top."""
    inner: Settings = settings.get("quantization") or settings
    return inner


def _algorithms(settings: Settings) -> set[str]:
    inner = _inner(settings)
    layers = inner["quantized_layers"].values() if inner.get("quant_algo") == "MIXED_PRECISION" else [inner]
    return {str(layer.get("quant_algo")).upper() for layer in layers}


def check(settings: Settings) -> None:
    if others := _algorithms(settings) - set(_ALGORITHMS):
        raise Unsupported(f"modelopt's {min(others)}")


def read(parts: Parts, name: str, settings: Settings) -> None:
    if name.endswith(".pre_quant_scale"):
        raise Unsupported(f"modelopt and a scale of activations that is applied at run time ({name})")
    if not name.endswith(".weight_scale"):
        return
    weight = name.removesuffix("_scale")
    stored, scales = parts.take(weight), parts.take(name)
    if stored.dtype == "U8":
        block = (1, int(_inner(settings).get("group_size") or 16))
        parts.put(weight, Scaled(PackedFp4(stored), scales, block, times=parts.take(f"{name}_2")))
    else:
        blocks = [(128, 128)] if len(scales.shape) > 1 else []
        parts.put(weight, Scaled(Bytes(stored), scales, find_block(stored.shape, scales, blocks)))


def at_run_time(settings: Settings) -> list[str]:
    inner = _inner(settings)
    cache = inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
    return [ACTIVATIONS] * bool(_algorithms(settings) - set(_WEIGHTS_ONLY)) + [KV_CACHE] * bool(cache)


def leave_out(settings: Settings, floats: FloatLayers) -> Settings:
    if "quantization" in settings:
        return settings | {"quantization": with_names(_inner(settings), "exclude_modules", floats)}
    return with_names(settings, "ignore", floats)


FORMAT = Format(read, check, at_run_time, leave_out)
