"""Rounding a tile to the output's dtype, and measuring how much of the change survives."""

import hashlib
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from .steps import TileStep

# A spread-out change is measured on one tile in 32, and on at least 4 of a tensor, or 1 of an expert's matrix.
_ONE_IN, _AT_LEAST = 32, 4
_CPU_PIECE = 1 << 17  # a high rank makes tiles tall, and measuring one whole would take three more of them


class StochasticRounder:
    """Rounds to one of the two neighbours, the nearer one more often, so that the mean is exact.

    A value that the dtype can hold stays as it is. The noise depends on the tensor's name alone.
    """

    def __init__(self, seed: str) -> None:
        self._bits = numpy.random.PCG64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:16], "little"))

    def noise(self, tile: Tensor) -> Tensor:
        """16 random bits for each value, as int32."""
        words = self._bits.random_raw(-(-tile.numel() // 4)).view(numpy.uint16)[: tile.numel()]
        return torch.from_numpy(words.astype(numpy.int32)).view(tile.shape).to(tile.device)

    def __call__(self, tile: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.itemsize != 2:
            return tile
        noise, tile = self.noise(tile), tile.float()
        if dtype == torch.bfloat16:  # it is the upper half of an fp32, so add noise to the lower half and cut that off
            rounded = noise.add_(tile.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
            return torch.where(tile.isnan(), tile, rounded)
        near = tile.to(dtype)
        error = tile - near.float()
        other = torch.nextafter(near, (error.sign() * torch.inf).to(dtype))
        chance = error / (other.float() - near.float())
        return torch.where(noise.float() + 0.5 < chance * (1 << 16), other, near)


@dataclass
class Measure:
    """Sums over a tensor. `delta` is the exact change, and `written` what the output holds."""

    kept: float = 0.0  # ⟨written − base, delta⟩
    delta: float = 0.0  # ⟨delta, delta⟩
    base: float = 0.0  # ⟨base, base⟩
    _elements: int = 0

    def add(self, base: Tensor, exact: Tensor, written: Tensor, weight: float) -> None:
        step = _CPU_PIECE if exact.is_cpu else exact.numel()
        for old, new, stored in zip(*(tile.reshape(-1).split(step) for tile in (base, exact, written)), strict=True):
            old = old.to(new)
            delta, kept = new - old, stored.to(new, copy=True).sub_(old)
            sums = torch.stack([kept.dot(delta), delta.dot(delta), old.dot(old)])
            kept_sum, delta_sum, base_sum = sums.nan_to_num(0, 0, 0).tolist()
            self.kept += weight * kept_sum
            self.delta += weight * delta_sum
            self.base += base_sum
        self._elements += base.numel()

    def extend(self, elements: int) -> None:
        """Scale `base` up from the tiles seen. Weights are alike all over a tensor, wherever the change is."""
        self.base *= elements / max(1, self._elements)


def sample_weights(steps: list[TileStep], tile_rows: int, tiles: int, experts: int) -> list[float]:
    """For each tile of a matrix: 0 to skip it, or else how many tiles it stands for.

    Tiles are drawn at even steps along the cumulated energy, so that a change in a few rows is not missed. A quarter
    of the draws ignore the energy. Weighting by 1 / chance makes the sums estimates of the whole matrix's.
    """
    draws = max(1, _AT_LEAST / experts, tiles / _ONE_IN)
    if tiles <= draws or not steps or not all(step.spread for step in steps):
        return [1.0] * tiles
    shares = numpy.zeros(tiles)
    for step in steps:
        by_tile = numpy.ones(tiles)
        if step.energy is not None:
            by_row = step.energy.cpu().numpy().astype(numpy.float64)
            by_tile = numpy.add.reduceat(by_row, numpy.arange(0, len(by_row), tile_rows))
        shares += by_tile / by_tile.sum() if 0 < by_tile.sum() < numpy.inf else 1 / tiles
    chances = numpy.minimum(1, draws * (0.75 * shares / len(steps) + 0.25 / tiles))
    drawn = numpy.diff(numpy.floor(numpy.cumsum(chances) + 0.5), prepend=0) > 0
    return list(numpy.where(drawn, 1 / chances, 0).tolist())
