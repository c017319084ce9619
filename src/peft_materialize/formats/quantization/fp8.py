"""`quant_method: fp8`: block FP8, as DeepSeek and Qwen publish it, and the older kind with one scale a tensor."""

from .codes import Bytes
from .dequantized import expect
from .format import ACTIVATIONS, KV_CACHE, FloatLayers, Format, Parts, Settings, with_names
from .scaled import Scaled, find_block


def read(parts: Parts, name: str, settings: Settings) -> None:
    if not name.endswith(("_scale_inv", ".weight_scale")):
        return
    weight = name.rpartition("_scale")[0]
    codes, scales = Bytes(parts.take(weight)), parts.take(name)
    expect(codes.stored.dtype != "I8", "codes of type I8")
    tall, wide = map(int, settings.get("weight_block_size") or (128, 128))
    parts.put(weight, Scaled(codes, scales, find_block(codes.shape, scales, [(tall, wide)])))


def at_run_time(settings: Settings) -> list[str]:
    return [ACTIVATIONS] + [KV_CACHE] * bool(settings.get("kv_cache_scheme"))


def leave_out(settings: Settings, floats: FloatLayers) -> Settings:
    """transformers reads `modules_to_not_convert`. So does vLLM, unless there are `ignored_layers`."""
    keys = ["modules_to_not_convert"] + ["ignored_layers"] * bool(settings.get("ignored_layers"))
    for key in keys:
        settings = with_names(settings, key, floats)
    return settings


FORMAT = Format(read, at_run_time=at_run_time, leave_out=leave_out)
