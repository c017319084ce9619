"""Stochastic rounding of a tile to the output's dtype."""

import hashlib

import numpy
import torch
from torch import Tensor

from peft_materialize.formats.tensors.dtypes import ceil_div


class StochasticRounder:
    """Rounds each value to one of its two neighbours, more often to the nearer one, so that the mean is exact.

    A value that the dtype can hold stays as it is. The noise depends only on `seed`, which is the tensor's name, so a
    merge gives the same bytes every time.
    """

    def __init__(self, seed: str) -> None:
        self._bits = numpy.random.PCG64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:16], "little"))

    def noise(self, tile: Tensor) -> Tensor:
        """Draw 16 random bits for each value of the tile, as int32."""
        words = self._bits.random_raw(ceil_div(tile.numel(), 4)).view(numpy.uint16)[: tile.numel()]
        return torch.from_numpy(words.astype(numpy.int32)).view(tile.shape).to(tile.device)

    def __call__(self, tile: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the tile with values that `dtype` holds exactly. For fp32 and fp64, it is returned as it is."""
        if dtype.itemsize != 2:
            return tile
        noise = self.noise(tile)
        tile = tile.float()
        if dtype == torch.bfloat16:
            # A bfloat16 is the upper half of an fp32. So add noise to the lower half, and cut that half off.
            rounded = noise.add_(tile.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
            return torch.where(tile.isnan(), tile, rounded)
        near = tile.to(dtype)
        error = tile - near.float()
        other = torch.nextafter(near, (error.sign() * torch.inf).to(dtype))
        chance = error / (other.float() - near.float())
        return torch.where(noise.float() + 0.5 < chance * (1 << 16), other, near)
