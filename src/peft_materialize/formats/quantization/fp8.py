"""`quant_method: fp8`: block FP8, as DeepSeek and Qwen publish it, and the older kind with one scale a tensor."""

from .codes import ByteCodes
from .dequantized import expect
from .interface import FloatLayers, Format, Parts, Settings, run_time_parts, with_skipped_layers
from .scaled import Scaled, find_block


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if not name.endswith(("_scale_inv", ".weight_scale")):
        return
    weight = name.rpartition("_scale")[0]
    codes = ByteCodes(parts.take(weight))
    scales = parts.take(name)
    expect(codes.stored.dtype != "I8", "codes of type I8")
    block_rows, block_columns = map(int, settings.get("weight_block_size") or (128, 128))
    block = find_block(codes.shape, scales, [(block_rows, block_columns)])
    parts.put(weight, Scaled(codes, scales, block))


def _at_run_time(settings: Settings) -> list[str]:
    return run_time_parts(activations=True, kv_cache=settings.get("kv_cache_scheme"))


def _with_float_layers(settings: Settings, floats: FloatLayers) -> Settings:
    # transformers reads `modules_to_not_convert`. So does vLLM, unless there are `ignored_layers`.
    settings = with_skipped_layers(settings, "modules_to_not_convert", floats)
    if settings.get("ignored_layers"):
        settings = with_skipped_layers(settings, "ignored_layers", floats)
    return settings


FORMAT = Format(_read, at_run_time=_at_run_time, with_float_layers=_with_float_layers)
