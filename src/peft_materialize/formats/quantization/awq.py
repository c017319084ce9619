"""AWQ in its GEMM layout. qweight is (in, out / 8), scales is (groups, out), and qzeros is (groups, out / 8).

AWQ's scaling of the inputs is already folded into the neighbouring weights.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.sources import Source, transposed

from .dequantized import Dequantized, expect
from .format import FloatLayers, Format, Parts, Settings, Unsupported, with_names
from .scaled import Scaled

if TYPE_CHECKING:
    import torch

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where each of a word's eight outputs lies


class Interleaved(Dequantized):
    """The 4-bit fields of a (columns, rows / 8) matrix of words, as (rows, columns)."""

    def __init__(self, stored: Source) -> None:
        columns, words = stored.shape
        expect(stored.dtype == "I32", f"codes in {stored.dtype}")
        super().__init__((8 * words, columns), columns)
        self._words = transposed(stored)

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        columns, low = self.shape[1], first // 8
        words = self._words.read(low * columns, -(-last // 8) * columns).view(-1, 1, columns)
        fields = (words >> torch.tensor(_SHIFTS, dtype=torch.int32, device="cpu")[:, None]).bitwise_and_(15)
        return fields.view(-1, columns)[first - 8 * low : last - 8 * low].float()


def check(settings: Settings) -> None:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm" or settings.get("backend") == "llm-awq":
        raise Unsupported(f"awq in the layout {layout if layout != 'gemm' else 'llm-awq'}")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise Unsupported(f"awq in {bits} bits")


def read(parts: Parts, name: str, settings: Settings) -> None:
    if name.endswith(".act.scales"):
        raise Unsupported(f"awq and a scale of activations that is applied at run time ({name})")
    if not name.endswith(".qweight"):
        return
    module = name.removesuffix(".qweight")
    codes, scales = Interleaved(parts.take(name)), parts.take(f"{module}.scales")
    group = int(settings.get("group_size") or settings["q_group_size"])
    block, zeros = (1, group if group > 0 else codes.shape[1]), Interleaved(parts.take(f"{module}.qzeros"))
    floats = Scaled(codes, transposed(scales), block, zeros, rounded_to=scales.dtype)
    floats.is_linear = True
    parts.put(f"{module}.weight", floats)


def leave_out(settings: Settings, floats: FloatLayers) -> Settings:
    return with_names(settings, "modules_to_not_convert", floats)


FORMAT = Format(read, check, leave_out=leave_out)
