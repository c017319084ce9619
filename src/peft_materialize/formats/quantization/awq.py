"""AWQ in its GEMM layout. qweight is (in, out / 8), scales is (groups, out), and qzeros is (groups, out / 8).

AWQ's scaling of the inputs is already folded into the neighbouring weights.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import ceil_div
from peft_materialize.formats.tensors.sources import Source, transposed

from .dequantized import Dequantized, expect
from .interface import FloatLayers, Format, Parts, Settings, Unsupported, with_skipped_layers
from .scaled import Scaled

if TYPE_CHECKING:
    import torch

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # the bit at which each of a word's eight codes starts


class Interleaved(Dequantized):
    """Unpacks a (columns, rows / 8) matrix of 32-bit words into a (rows, columns) matrix of 4-bit codes."""

    def __init__(self, stored: Source) -> None:
        columns, words = stored.shape
        expect(stored.dtype == "I32", f"codes in {stored.dtype}")
        super().__init__((8 * words, columns), columns)
        self._words = transposed(stored)

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        columns = self.shape[1]
        first_word = first // 8
        words = self._words.read(first_word * columns, ceil_div(last, 8) * columns).view(-1, 1, columns)
        shifts = torch.tensor(_SHIFTS, dtype=torch.int32, device="cpu")[:, None]
        codes = (words >> shifts).bitwise_and_(15).view(-1, columns)
        return codes[first - 8 * first_word : last - 8 * first_word].float()


def _check(settings: Settings) -> None:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm":
        raise Unsupported(f"awq in the layout {layout}")
    if settings.get("backend") == "llm-awq":
        raise Unsupported("awq in the layout llm-awq")
    bits = settings.get("bits", settings.get("w_bit", 4))
    if bits != 4:
        raise Unsupported(f"awq in {bits} bits")


def _read(parts: Parts, name: str, settings: Settings) -> None:
    if name.endswith(".act.scales"):
        raise Unsupported(f"awq and a scale of activations that is applied at run time ({name})")
    if not name.endswith(".qweight"):
        return
    module = name.removesuffix(".qweight")
    codes = Interleaved(parts.take(name))
    scales = parts.take(f"{module}.scales")
    zeros = Interleaved(parts.take(f"{module}.qzeros"))
    group_size = int(settings.get("group_size") or settings["q_group_size"])
    if group_size <= 0:  # each row is one group
        group_size = codes.shape[1]
    floats = Scaled(codes, transposed(scales), (1, group_size), zeros, rounded_to=scales.dtype)
    floats.is_linear = True
    parts.put(f"{module}.weight", floats)


def _with_float_layers(settings: Settings, floats: FloatLayers) -> Settings:
    return with_skipped_layers(settings, "modules_to_not_convert", floats)


FORMAT = Format(_read, _check, with_float_layers=_with_float_layers)
