"""GPTQ. qweight is (in · bits / 32, out), scales is (groups, out), and qzeros is (groups, out · bits / 32)."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.sources import Computed, Source, transposed

from .codes import PackedInts, unpack_fields
from .dequantized import expect
from .format import FloatLayers, Format, Parts, Settings, Unsupported
from .scaled import Scaled

if TYPE_CHECKING:
    import torch

_BITS = (2, 3, 4, 8)


class ZeroPoints(Computed):
    """As (out, groups). The format `gptq_v2` stores them as they are, and `gptq` stores each less 1.

    That leaves no room for a zero point of 0, and the writers differ. GPTQModel subtracts from whole words, so that
    it borrows from the next field. AutoRound never wraps a field around. AutoGPTQ's decoder does.
    """

    def __init__(self, stored: Source, bits: int, outputs: int, settings: Settings) -> None:
        groups, words = stored.shape
        expect(stored.dtype == "I32" and words == -(-outputs * bits // 32), "wrong sizes")
        super().__init__((outputs, groups), "F32")
        self._stored, self._bits = stored, bits
        self._is_less_one = _packing(settings) == "gptq"
        self._borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")) and 32 % bits == 0
        self._wraps = "autoround_version" not in settings

    def compute(self) -> torch.Tensor:
        words, bits = self._stored.load(), self._bits
        if not self._is_less_one:
            zeros = unpack_fields(words, bits)
        elif self._borrows:
            zeros = unpack_fields(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
        else:
            zeros = unpack_fields(words, bits).int() + 1
            zeros = zeros % (1 << bits) if self._wraps else zeros
        return zeros[:, : self.shape[0]].float().T


def _packing(settings: Settings) -> str:
    stated = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else str(stated).lower()


def check(settings: Settings) -> None:
    if _packing(settings) not in ("gptq", "gptq_v2"):
        raise Unsupported(f"gptq in the format {_packing(settings)}")
    if rotation := settings.get("rotation") or (settings.get("meta") or {}).get("rotation"):
        raise Unsupported(f"gptq and a {rotation} rotation that is applied at run time")
    if settings.get("adapter"):
        raise Unsupported("gptq and a correcting adapter (EoRA) that is applied at run time")


def _of_module(settings: Settings, module: str) -> Settings:
    """`dynamic` gives other bits or groups to the layers that match a pattern. The first match holds."""
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:"), module):
            return {**settings, **overrides}
    return settings


def read(parts: Parts, name: str, settings: Settings) -> None:
    if not name.endswith(".qweight"):
        return
    module = name.removesuffix(".qweight")
    own = _of_module(settings, module)
    if (bits := int(own["bits"])) not in _BITS:
        raise Unsupported(f"gptq in {bits} bits")
    words, scales, order = parts.take(name), parts.take(f"{module}.scales"), parts.take_if_there(f"{module}.g_idx")
    expect(bool(order) or not own.get("desc_act"), "act-order without g_idx")
    width, group = order.numel if order else words.shape[0] * 32 // bits, int(own["group_size"])
    floats = Scaled(
        PackedInts(transposed(words), bits, width),
        transposed(scales),
        (1, group if group > 0 else width),
        ZeroPoints(parts.take(f"{module}.qzeros"), bits, words.shape[1], settings),
        column_blocks=order,
        rounded_to=scales.dtype,
    )
    floats.is_linear = True
    parts.put(f"{module}.weight", floats)


def leave_out(settings: Settings, floats: FloatLayers) -> Settings | None:
    """GPTQModel skips the layers that match a pattern after "-:". vLLM looks at each layer's dtype, if no list names
    the quantized ones. It has no such way for experts on every one of its kernels.
    """
    if any(name.endswith(".experts") for name in floats.new):
        return None
    if not floats.new:
        return settings
    rest = {key: value for key, value in settings.items() if key != "modules_in_block_to_quantize"}
    skipped: Settings = {f"-:{re.escape(name)}$": {} for name in floats.new + floats.old}
    return rest | {"dynamic": skipped | (settings.get("dynamic") or {})}


FORMAT = Format(read, check, leave_out=leave_out)
