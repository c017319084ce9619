"""Finding a checkpoint's format, and reading its quantized tensors as floats."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.tensors.dtypes import CODES, FLOATS
from peft_materialize.formats.tensors.sources import Tensors

from . import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, modelopt, mxfp4
from .dequantized import Dequantized
from .format import KV_CACHE, Format, Parts, Unsupported
from .settings import method_of

# By `quant_method`.
FORMATS: dict[str, Format] = {
    "awq": awq.FORMAT,
    "bitsandbytes": bitsandbytes.FORMAT,
    "compressed-tensors": compressed_tensors.FORMAT,
    "fp8": fp8.FORMAT,
    "gptq": gptq.FORMAT,
    "mlx": mlx.FORMAT,
    "modelopt": modelopt.FORMAT,
    "mxfp4": mxfp4.FORMAT,
}
_HINT = "pass the unquantized base"
# What a server needs to quantize activations and its KV cache. A model of floats has no place for them.
_ACTIVATION_SCALE = re.compile(r"(?P<layer>.*)[._](input|input_global|output|activation)_(scale|zero_point)")
_CACHE_SCALE = re.compile(r".*(attn|attention|_proj)\.(q|k|v|kv)_(scale|zero_point)|.*\.[kv]_proj\.[kv]_bias")


def dequantized(tensors: Tensors, quantization: Any, config: dict[str, Any], label: str) -> Tensors:
    settings = quantization if isinstance(quantization, dict) else {}
    method = method_of(settings)
    if quantization and method not in FORMATS:
        raise MaterializeError(f"{label} is quantized with {method or quantization}, which cannot be undone", _HINT)
    format_, parts = FORMATS[method or "bitsandbytes"], Parts(tensors)
    with _refusing(label, f"its {method} settings"):
        format_.check(settings)
        quantizes_more = bool(format_.at_run_time(settings))
    # Without settings, only bitsandbytes' own tensors could show a quantization, and none of those is all floats.
    for name in tensors if method or any(one.dtype not in FLOATS for one in tensors.values()) else ():
        if name in parts.tensors:
            with _refusing(label, f"the {method} tensors around {name}"):
                format_.read(parts, name, settings)
    unused = {name for name in parts.tensors if quantizes_more and _is_run_time_scale(name, parts.tensors)}
    result = {name: source for name, source in parts.tensors.items() if name not in unused}
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    stated = [CODES.get(str(part.get(key))) for part in (config, text) for key in ("dtype", "torch_dtype")]
    for name, source in result.items():
        if isinstance(source, Dequantized):
            source.nominal = next((code for code in stated if code and code in FLOATS), "BF16")
        elif _is_packed(name, result, bool(method)):
            raise MaterializeError(
                f"{label}: {name} is quantized ({method or source.dtype}) in a way that cannot be undone", _HINT
            )
    return result


def quantized_at_run_time(quantization: Any, stored: Tensors) -> list[str]:
    """What a server quantizes besides the weights, for a checkpoint that `dequantized` accepts."""
    if not quantization:
        return []
    stated = FORMATS[str(method_of(quantization))].at_run_time(quantization)
    has_cache_scales = bool(stated) and any(map(_CACHE_SCALE.fullmatch, stored))  # `fp8` states none in its config
    return list(dict.fromkeys(stated + [KV_CACHE] * has_cache_scales))


@contextmanager
def _refusing(label: str, what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise MaterializeError(f"{label} is quantized with {error}, which cannot be undone", _HINT) from error
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise MaterializeError(f"{label}: {what} are incomplete or of an unknown kind ({error})", _HINT) from error


def _is_run_time_scale(name: str, tensors: Tensors) -> bool:
    """An activation's scale belongs to a matrix. Gemma 3n's `correct_output_scale`, for one, is a parameter."""
    if match := _ACTIVATION_SCALE.fullmatch(name):
        matrix = tensors.get(f"{match['layer']}.weight") or tensors.get(match["layer"])
        return matrix is not None and len(matrix.shape) > 1
    return bool(_CACHE_SCALE.fullmatch(name))


def _is_packed(name: str, tensors: Tensors, in_quantized_model: bool) -> bool:
    """Whether a tensor that no format has claimed holds codes, which mean nothing once their scales are rewritten."""
    source = tensors[name]
    if source.dtype.startswith(("F8", "F6", "F4")):
        return in_quantized_model or f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
    is_matrix = len(source.shape) > 1 and not name.endswith("bias")  # old checkpoints' attention masks are not
    is_bytes = source.dtype in ("U8", "I8", "U32") and is_matrix and (in_quantized_model or name.endswith(".weight"))
    return is_bytes or name.endswith((".qweight", ".qzeros", ".weight_packed"))
