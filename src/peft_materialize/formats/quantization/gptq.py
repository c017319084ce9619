"""GPTQ. qweight is (in · bits / 32, out), scales is (groups, out), and qzeros is (groups, out · bits / 32)."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import ceil_div
from peft_materialize.formats.tensors.sources import Computed, Source, transposed

from .codes import PackedInts, unpack_fields
from .dequantized import expect
from .interface import FloatLayers, Format, Parts, Settings, Unsupported
from .scaled import Scaled

if TYPE_CHECKING:
    import torch

_BITS = (2, 3, 4, 8)


class ZeroPoints(Computed):
    """A layer's zero points, unpacked to the shape (out, groups).

    The format `gptq_v2` stores them as they are, and `gptq` stores each minus 1. That leaves no room for a zero point
    of 0, and the libraries differ on it. GPTQModel subtracts from whole words, so that a 0 borrows from the next field.
    AutoGPTQ's decoder wraps each field around. AutoRound never wraps.
    """

    def __init__(self, stored: Source, bits: int, outputs: int, settings: Settings) -> None:
        groups, words = stored.shape
        expect(stored.dtype == "I32" and words == ceil_div(outputs * bits, 32), "wrong sizes")
        super().__init__((outputs, groups), "F32")
        self._stored = stored
        self._bits = bits
        self._is_minus_one = _packing(settings) == "gptq"
        self._borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")) and 32 % bits == 0
        self._wraps = "autoround_version" not in settings

    def compute(self) -> torch.Tensor:
        words = self._stored.load()
        bits = self._bits
        if not self._is_minus_one:
            zeros = unpack_fields(words, bits)
        elif self._borrows:
            one_in_each_field = sum(1 << shift for shift in range(0, 32, bits))
            zeros = unpack_fields(words + one_in_each_field, bits)
        else:
            zeros = unpack_fields(words, bits).int() + 1
            if self._wraps:
                zeros = zeros % (1 << bits)
        return zeros[:, : self.shape[0]].float().T


def _packing(settings: Settings) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _check(settings: Settings) -> None:
    if _packing(settings) not in ("gptq", "gptq_v2"):
        raise Unsupported(f"gptq in the format {_packing(settings)}")
    rotation = settings.get("rotation") or (settings.get("meta") or {}).get("rotation")
    if rotation:
        raise Unsupported(f"gptq and a {rotation} rotation that is applied at run time")
    if settings.get("adapter"):
        raise Unsupported("gptq and a correcting adapter (EoRA) that is applied at run time")


def _settings_of_module(settings: Settings, module: str) -> Settings:
    """Apply the overrides of the first pattern in `dynamic` that matches the module, such as other bits or groups."""
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:"), module):
            return {**settings, **overrides}
    return settings


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if not name.endswith(".qweight"):
        return
    module = name.removesuffix(".qweight")
    module_settings = _settings_of_module(settings, module)
    bits = int(module_settings["bits"])
    if bits not in _BITS:
        raise Unsupported(f"gptq in {bits} bits")
    words = parts.take(name)
    scales = parts.take(f"{module}.scales")
    order = parts.take_optional(f"{module}.g_idx")
    expect(bool(order) or not module_settings.get("desc_act"), "act-order without g_idx")
    width = order.numel if order else words.shape[0] * 32 // bits
    group_size = int(module_settings["group_size"])
    if group_size <= 0:  # each row is one group
        group_size = width
    floats = Scaled(
        PackedInts(transposed(words), bits, width),
        transposed(scales),
        (1, group_size),
        ZeroPoints(parts.take(f"{module}.qzeros"), bits, words.shape[1], settings),
        column_blocks=order,
        rounded_to=scales.dtype,
    )
    floats.is_linear = True
    parts.put(f"{module}.weight", floats)


def _with_float_layers(settings: Settings, floats: FloatLayers) -> Settings | None:
    # GPTQModel skips the layers that match a pattern after "-:". vLLM looks at each layer's dtype, provided that no
    # list names the quantized layers. For experts, only some of its kernels can do that.
    if any(name.endswith(".experts") for name in floats.new):
        return None
    if not floats.new:
        return settings
    rest = {key: value for key, value in settings.items() if key != "modules_in_block_to_quantize"}
    skipped: Settings = {f"-:{re.escape(name)}$": {} for name in floats.new + floats.old}
    return rest | {"dynamic": skipped | (settings.get("dynamic") or {})}


FORMAT = Format(_read, _check, with_float_layers=_with_float_layers)
