"""compressed-tensors, which llm-compressor writes: FP8, int8, packed integers, NVFP4 and the MX formats.

A layer's kind is read from its tensors, since the config's targets can only be matched against a built model.
"""

import struct
from typing import Any

from peft_materialize.formats.tensors.dtypes import ceil_div
from peft_materialize.formats.tensors.sources import Source, transposed

from .codes import ByteCodes, PackedFp4, PackedInts
from .dequantized import Dequantized, expect
from .interface import (
    FloatLayers,
    Format,
    Parts,
    Settings,
    Unsupported,
    run_time_parts,
    small_bytes,
    with_skipped_layers,
)
from .scaled import Block, Scaled, find_block

METHOD = "compressed-tensors"
_PACKINGS = (
    "dense", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
# The places of a rotation that is already part of the stored weights.
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")


def _groups(settings: Settings) -> list[dict[str, Any]]:
    return list((settings.get("config_groups") or {}).values())


def _weight_schemes(settings: Settings) -> list[dict[str, Any]]:
    return [group["weights"] for group in _groups(settings) if group.get("weights")]


def _check(settings: Settings) -> None:
    for part in (settings, settings.get("sparsity_config") or {}, *_groups(settings)):
        packing = part.get("format") or "dense"
        if packing not in _PACKINGS:
            raise Unsupported(f"{METHOD} in the format {packing}")
    for scheme in _groups(settings.get("transform_config") or {}):
        if any(use["location"] not in _FOLDED_INTO_WEIGHTS for use in scheme.get("apply") or ()):
            raise Unsupported(f"a {scheme.get('type')} rotation that is applied at run time (transform_config)")


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if not name.endswith(".weight_scale"):
        return
    weight = name.removesuffix("_scale")
    schemes = _weight_schemes(settings)
    packed = parts.take_optional(f"{weight}_packed")
    if not packed and parts.tensors[weight].itemsize > 1:
        raise Unsupported(f"{METHOD} but saved uncompressed, so that {weight} is only rounded at run time")
    scales = parts.take(name)
    zeros = parts.take_optional(f"{weight}_zero_point")
    expect(bool(zeros) or any(scheme.get("symmetric", True) for scheme in schemes), "no zero points")
    codes: Dequantized
    if not packed:
        codes = ByteCodes(parts.take(weight))
    elif packed.dtype == "U8":
        codes = PackedFp4(packed)
    else:
        bits, width = _bits_and_width(packed, scales, parts.take(f"{weight}_shape"), schemes)
        offset = -(1 << (bits - 1))
        codes = PackedInts(packed, bits, width, offset)
        if zeros and zeros.dtype == "I32":  # they are packed along the columns, unlike the codes
            zeros = transposed(PackedInts(transposed(zeros), bits, scales.shape[-2], offset))
    global_scale = parts.take_optional(f"{weight}_global_scale")
    expect(bool(global_scale) or scales.dtype != "F8_E4M3", "no weight_global_scale")
    order = parts.take_optional(f"{weight}_g_idx")
    is_ordered = all(scheme.get("actorder") in ("group", "dynamic", True) for scheme in schemes)
    expect(bool(order) or not is_ordered, "group order without weight_g_idx")
    floats = Scaled(
        codes,
        scales,
        find_block(codes.shape, scales, _declared_blocks(schemes)),
        zeros,
        column_blocks=order,
        global_divisor=global_scale,
        rounded_to="BF16" if scales.itemsize == 1 else scales.dtype,
    )
    parts.put(weight, floats)


def _declared_blocks(schemes: list[dict[str, Any]]) -> list[Block]:
    blocks = [(1, int(scheme["group_size"])) for scheme in schemes if (scheme.get("group_size") or 0) > 0]
    for scheme in schemes:
        structure = scheme.get("block_structure")  # [128, 128], or "128x128" in older files
        if structure:
            rows, columns = structure.split("x") if isinstance(structure, str) else structure
            blocks.append((int(rows), int(columns)))
    return blocks


def _bits_and_width(packed: Source, scales: Source, shape: Source, schemes: list[dict[str, Any]]) -> tuple[int, int]:
    """Return the bits of each packed integer code, and the number of codes in a row."""
    integer_schemes = [scheme for scheme in schemes if scheme.get("type", "int") == "int"]
    kinds = {(int(scheme.get("num_bits", 8)), scheme.get("group_size") or 0) for scheme in integer_schemes}
    # With a single scheme, the shapes usually tell. That saves reading `weight_shape`, which on the Hub is a request.
    if len(kinds) == 1:
        [(bits, group)] = kinds
        if scales.shape[-1] * group * bits == packed.shape[-1] * 32:
            return bits, scales.shape[-1] * group
    expect(shape.dtype in ("I32", "I64") and shape.numel > 1, "a weight_shape that is no shape")
    integer_format = "q" if shape.dtype == "I64" else "i"
    width = struct.unpack(f"<{shape.numel}{integer_format}", small_bytes(shape))[-1]
    fitting = {bits for bits, _ in kinds if ceil_div(width * bits, 32) == packed.shape[-1]}
    expect(len(fitting) == 1, "wrong sizes")
    return fitting.pop(), width


def _at_run_time(settings: Settings) -> list[str]:
    activations = any(group.get(f"{side}_activations") for group in _groups(settings) for side in ("input", "output"))
    return run_time_parts(activations=activations, kv_cache=settings.get("kv_cache_scheme"))


def _with_float_layers(settings: Settings, floats: FloatLayers) -> Settings:
    return with_skipped_layers(settings, "ignore", floats)


def fp8_dynamic(ignore: list[str]) -> Settings:
    """Return the settings of the scheme FP8_DYNAMIC, with the layers in `ignore` left as floats.

    Weights have a scale for each row, and the server computes one for each token's activations.
    """
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": METHOD,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


FORMAT = Format(_read, _check, _at_run_time, _with_float_layers)
