"""Finding a checkpoint's format, and reading its quantized tensors as floats."""

from collections.abc import Callable
from typing import Any

from ..errors import MaterializeError
from ..tensors.dtypes import CODES, FLOATS
from ..tensors.sources import Tensors
from . import bitsandbytes, fp8, mxfp4
from .dequantized import Dequantized

# By `quant_method`. Each is called for every tensor. If that one marks a group of packed values and scales, it
# replaces the group with one Dequantized.
FORMATS: dict[str, Callable[[Tensors, str, dict[str, Any]], None]] = {
    "bitsandbytes": bitsandbytes.restore,
    "fp8": fp8.restore,
    "mxfp4": mxfp4.restore,
}
_HINT = "pass the unquantized base"


def dequantized(tensors: Tensors, quantization: Any, config: dict[str, Any], label: str) -> Tensors:
    settings = quantization if isinstance(quantization, dict) else {}
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if quantization and str(method) not in FORMATS:
        raise MaterializeError(f"{label} is quantized with {method or quantization}, which cannot be undone", _HINT)
    result = dict(tensors)
    for name in tensors:
        try:
            FORMATS[method or "bitsandbytes"](result, name, settings)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise MaterializeError(
                f"{label}: the {method} tensors around {name} are incomplete or of an unknown kind ({error})", _HINT
            ) from error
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


def _is_packed(name: str, tensors: Tensors, in_quantized_model: bool) -> bool:
    """Whether a tensor that no format has claimed holds codes, which mean nothing once their scales are rewritten."""
    source = tensors[name]
    if source.dtype.startswith(("F8", "F6", "F4")):
        return in_quantized_model or f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
    is_matrix = len(source.shape) > 1 and not name.endswith("bias")  # old checkpoints' attention masks are not
    is_bytes = source.dtype in ("U8", "I8") and is_matrix and (in_quantized_model or name.endswith(".weight"))
    return is_bytes or name.endswith(".qweight")
