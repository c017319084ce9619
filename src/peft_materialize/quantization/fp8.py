"""Block FP8, as DeepSeek and Qwen publish it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ..tensors.sources import Source, Tensors
from .dequantized import Dequantized, expect

if TYPE_CHECKING:
    import torch


class BlockFp8(Dequantized):
    """value = code · scale[row // block rows, column // block columns], for each matrix of a stack."""

    def __init__(self, codes: Source, scales: Source, block: Any) -> None:
        *stack, rows, width = codes.shape
        super().__init__(codes.shape, width)
        self._codes, self._scales, count = codes, scales, math.prod(stack)
        self._tall, self._wide = (rows, width) if scales.numel == count else map(int, block or (128, 128))
        self._grid = (-(-rows // self._tall), -(-width // self._wide))
        expect(codes.dtype in ("F8_E4M3", "F8_E5M2") and scales.numel == count * math.prod(self._grid), "wrong sizes")

    def decode(self, first: int, last: int) -> torch.Tensor:
        import torch

        (rows, width), (down, across) = self.shape[-2:], self._grid
        row = torch.arange(first, last, device="cpu")
        index = row // rows * down + row % rows // self._tall
        low, high = int(index[0]), int(index[-1]) + 1
        factors = self._scales.read(low * across, high * across).float().view(-1, across)
        if self._scales.dtype == "U8":  # an exponent alone
            factors = torch.exp2(factors - 127)
        factors = factors.repeat_interleave(self._wide, 1)[:, :width][index - low]
        return self._codes.read(first * width, last * width).view(-1, width).float().mul_(factors)


def restore(tensors: Tensors, name: str, settings: dict[str, Any]) -> None:
    if (weight := name.removesuffix("_scale_inv")) != name:
        tensors[weight] = BlockFp8(tensors[weight], tensors.pop(name), settings.get("weight_block_size"))
        for unused in (weight.removesuffix("weight") + "activation_scale", f"{weight}_activation_scale"):
            tensors.pop(unused, None)
