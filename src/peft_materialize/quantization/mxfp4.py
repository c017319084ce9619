"""MXFP4, as gpt-oss stores its experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..tensors.sources import Source, Tensors
from .dequantized import Dequantized, expect, unpack_nibbles

if TYPE_CHECKING:
    import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Mxfp4(Dequantized):
    """value = e2m1[nibble] · 2^(scale − 127), in groups of 32. A unit is one group of inputs of one expert."""

    def __init__(self, blocks: Source, scales: Source) -> None:
        experts, outputs, groups, group_bytes = blocks.shape
        expect(scales.shape == blocks.shape[:3] and blocks.dtype == scales.dtype == "U8", "wrong sizes")
        super().__init__((experts, groups * group_bytes * 2, outputs), 2 * group_bytes * outputs)
        self._blocks, self._scales = blocks, scales

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        _, outputs, groups, group_bytes = self._blocks.shape
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
        parts = []
        for expert in range(first // groups, (last - 1) // groups + 1):
            wanted = slice(max(first - expert * groups, 0), last - expert * groups)
            start, stop = expert * outputs * groups, (expert + 1) * outputs * groups
            data = self._blocks.read(start * group_bytes, stop * group_bytes).view(outputs, groups, -1)[:, wanted]
            powers = torch.exp2(self._scales.read(start, stop).view(outputs, groups, 1)[:, wanted].float() - 127)
            values = unpack_nibbles(data.reshape(-1), table, high_first=False).view(outputs, -1, 2 * group_bytes)
            parts.append(values.mul_(powers).view(outputs, -1).T)  # each expert is stored transposed
        return torch.cat(parts)


def restore(tensors: Tensors, name: str, settings: dict[str, Any]) -> None:
    if (weight := name.removesuffix("_blocks")) != name:
        tensors[weight] = Mxfp4(tensors.pop(name), tensors.pop(f"{weight}_scales"))
