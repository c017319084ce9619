"""Measuring how much of a change survives rounding, on a sample of tiles. Every kernel does it in the same way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy

from .thresholds import FP32_NOISE, SURVIVES_FROM

if TYPE_CHECKING:
    from torch import Tensor

# A CPU tile is 1 MB in fp32, an L2 cache: smaller ones lose more to Python than they gain.
# The size is the same on every machine, since sums over tiles would otherwise differ in their last place.
CPU_TILE = 1 << 18
# A spread-out change is measured on one tile in 32, and on at least 4 of a tensor, or 1 of an expert's matrix.
_ONE_IN, _AT_LEAST = 32, 4
_PROBES, _PROBE_WEIGHTS = 8, 8192
_CPU_PIECE = 1 << 17  # a high rank makes tiles tall, and measuring one whole would take three more of them


def rows_of_a_tile(rows: int, columns: int, rank: int) -> int:
    """Each tile reads all of A, which a tile with fewer rows than the rank would spend most of its time on."""
    return min(rows, max(1, CPU_TILE // columns, rank))


@dataclass
class Measure:
    """Sums over a tensor. `delta` is the exact change, and `written` what the output holds."""

    kept: float = 0.0  # ⟨written − base, delta⟩, with the base as the output's dtype would hold it
    delta: float = 0.0  # ⟨delta, delta⟩
    base: float = 0.0  # ⟨base, base⟩
    rounding: str = ""  # how `auto` kept a faint change
    _elements: int = 0

    @property
    def survives(self) -> bool:
        return self.kept >= SURVIVES_FROM * self.delta or self.delta <= FP32_NOISE**2 * self.base

    def add(self, base: Tensor, exact: Tensor, written: Tensor, weight: float) -> None:
        step = _CPU_PIECE if exact.is_cpu else exact.numel()
        for old, new, stored in zip(*(tile.reshape(-1).split(step) for tile in (base, exact, written)), strict=True):
            rounded_old, old = old.to(stored.dtype).to(new), old.to(new)
            delta, kept = new - old, stored.to(new, copy=True).sub_(rounded_old)
            self.add_sums(float(kept.dot(delta)), float(delta.dot(delta)), float(old.dot(old)), weight, len(old))

    def add_sums(self, kept: float, delta: float, base: float, weight: float, elements: int) -> None:
        """A piece that holds an infinity, such as a mask, counts for nothing."""
        if not math.isfinite(kept + delta + base):
            kept, delta, base = (total if math.isfinite(total) else 0.0 for total in (kept, delta, base))
        self.kept += weight * kept
        self.delta += weight * delta
        self.base += base
        self._elements += elements

    def extend(self, elements: int) -> None:
        """Scale `base` up from the tiles seen. Weights are alike all over a tensor, wherever the change is."""
        self.base *= elements / max(1, self._elements)


def probed_rows(energies: Sequence[Any], grid: tuple[int, int, int]) -> Iterator[tuple[int, int, float]]:
    """A far smaller sample of one matrix, to choose the rounding by: each probe's first row, rows and weight."""
    matrices, rows, columns = grid
    count = 4 * max(1, _PROBE_WEIGHTS // 4 // columns)
    weights = _drawn(energies or [None], count, -(-rows // count), max(1, _PROBES / matrices))
    return ((int(probe) * count, count, float(weights[probe])) for probe in weights.nonzero()[0])


def sample_weights(energies: Sequence[Any], tile_rows: int, tiles: int, experts: int) -> list[float]:
    """For each tile of a matrix: 0 to skip it, or else how many tiles it stands for.

    `energies` has an entry for each edit: roughly its share in each row, or None if that is even. Without any, every
    tile is measured. Tiles are drawn at even steps along the cumulated energy, so that a change in a few rows is not
    missed. A quarter of the draws ignore the energy. Weighting by 1 / chance makes the sums estimates of the whole.
    """
    draws = max(1, _AT_LEAST / experts, tiles / _ONE_IN)
    if tiles <= draws or not energies:
        return [1.0] * tiles
    return list(_drawn(energies, tile_rows, tiles, draws).tolist())


def _drawn(energies: Sequence[Any], tile_rows: int, tiles: int, draws: float) -> Any:
    shares = numpy.zeros(tiles)
    for by_row in energies:
        by_tile = numpy.ones(tiles) if by_row is None else numpy.add.reduceat(by_row, range(0, len(by_row), tile_rows))
        shares += by_tile / by_tile.sum() if 0 < by_tile.sum() < numpy.inf else 1 / tiles
    chances = numpy.minimum(1, draws * (0.75 * shares / len(energies) + 0.25 / tiles))
    drawn = numpy.diff(numpy.floor(numpy.cumsum(chances) + 0.5), prepend=0) > 0
    return numpy.where(drawn, 1 / chances, 0)
