"""Finds a checkpoint's quantization format, and presents its quantized layers as tensors of floats."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.tensors.dtypes import CODES, FLOATS
from peft_materialize.formats.tensors.sources import Tensors

from . import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, modelopt, mxfp4
from .dequantized import Dequantized
from .interface import KV_CACHE, Format, Parts, Unsupported
from .settings import method_of

# The formats that we decode, by the `quant_method` in their settings.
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
# The scales with which a server quantizes activations and its KV cache. A model of floats has no place for them.
_ACTIVATION_SCALE = re.compile(r"(?P<layer>.*)[._](input|input_global|output|activation)_(scale|zero_point)")
_CACHE_SCALE = re.compile(r".*(attn|attention|_proj)\.(q|k|v|kv)_(scale|zero_point)|.*\.[kv]_proj\.[kv]_bias")


def dequantized(tensors: Tensors, quantization: Any, config: dict[str, Any], label: str) -> Tensors:
    """Return a checkpoint's tensors with each quantized layer as one weight of floats. Nothing is decoded yet.

    `quantization` is the result of `find_settings`, and `label` names the model in errors. A checkpoint that cannot be
    decoded exactly is refused.
    """
    settings = quantization if isinstance(quantization, dict) else {}
    method = method_of(settings)
    if quantization and method not in FORMATS:
        raise MaterializeError(f"{label} is quantized with {method or quantization}, which cannot be undone", _HINT)
    format_ = FORMATS[method or "bitsandbytes"]  # the only format that can be recognized without settings
    with _refusing(label, f"its {method} settings"):
        format_.check(settings)
        quantizes_at_run_time = bool(format_.at_run_time(settings))
    if not method and all(source.dtype in FLOATS for source in tensors.values()):
        _refuse_unclaimed_codes(tensors, method, label)
        return dict(tensors)

    parts = Parts(tensors)
    for name in tensors:
        if name in parts.tensors:  # unless an earlier layer has taken it
            with _refusing(label, f"the {method} tensors around {name}"):
                format_.read(parts, name, settings)
    result = parts.tensors
    if quantizes_at_run_time:
        result = {name: source for name, source in result.items() if not _is_run_time_scale(name, parts.tensors)}
    _refuse_unclaimed_codes(result, method, label)
    stated_dtype = _stated_dtype(config)
    for source in result.values():
        if isinstance(source, Dequantized):
            source.stated_dtype = stated_dtype
    return result


def _stated_dtype(config: dict[str, Any]) -> str:
    """Return the float dtype that the config gives the model, or BF16 if it gives none."""
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    for part in (config, text_config):
        for key in ("dtype", "torch_dtype"):
            code = CODES.get(str(part.get(key)))
            if code and code in FLOATS:
                return code
    return "BF16"


def _refuse_unclaimed_codes(tensors: Tensors, method: str | None, label: str) -> None:
    """Raise for a tensor of codes that no format has decoded. Copying it would give a model that loads as nonsense."""
    for name, source in tensors.items():
        if not isinstance(source, Dequantized) and _holds_codes(name, tensors, in_quantized_model=bool(method)):
            raise MaterializeError(
                f"{label}: {name} is quantized ({method or source.dtype}) in a way that cannot be undone", _HINT
            )


def quantized_at_run_time(quantization: Any, stored: Tensors) -> list[str]:
    """Return what a server quantizes besides the weights, for a checkpoint that `dequantized` accepts."""
    if not quantization:
        return []
    stated = FORMATS[str(method_of(quantization))].at_run_time(quantization)
    # The format `fp8` does not mention the KV cache in its settings, so only its scales show that.
    if stated and KV_CACHE not in stated and any(_CACHE_SCALE.fullmatch(name) for name in stored):
        return [*stated, KV_CACHE]
    return stated


@contextmanager
def _refusing(label: str, what: str) -> Iterator[None]:
    """Turn the exceptions that a format raises for unusual settings or tensors into a refusal that names `what`."""
    try:
        yield
    except Unsupported as error:
        raise MaterializeError(f"{label} is quantized with {error}, which cannot be undone", _HINT) from error
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise MaterializeError(f"{label}: {what} are incomplete or of an unknown kind ({error})", _HINT) from error


def _is_run_time_scale(name: str, tensors: Tensors) -> bool:
    """Return whether a tensor is a scale for activations or for the KV cache."""
    match = _ACTIVATION_SCALE.fullmatch(name)
    if match:
        # Such a scale belongs to a matrix. Gemma 3n's `correct_output_scale`, for example, is an ordinary parameter.
        matrix = tensors.get(f"{match['layer']}.weight") or tensors.get(match["layer"])
        return matrix is not None and len(matrix.shape) > 1
    return bool(_CACHE_SCALE.fullmatch(name))


def _holds_codes(name: str, tensors: Tensors, in_quantized_model: bool) -> bool:
    source = tensors[name]
    if source.dtype.startswith(("F8", "F6", "F4")):
        return in_quantized_model or f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
    # Old checkpoints store their attention masks as matrices of bytes, named `bias`.
    is_matrix = len(source.shape) > 1 and not name.endswith("bias")
    is_bytes = source.dtype in ("U8", "I8", "U32") and is_matrix and (in_quantized_model or name.endswith(".weight"))
    return is_bytes or name.endswith((".qweight", ".qzeros", ".weight_packed"))
