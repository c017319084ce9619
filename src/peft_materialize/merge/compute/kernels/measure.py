"""Measures how much of a change survives rounding, which the manifest reports as `delta_kept`.

Measuring every weight would slow the merge down, so the kernels measure a sample of tiles. Each sampled tile has a
sample weight, which is the number of tiles that it stands for. All kernels draw the same sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from peft_materialize.formats.tensors.dtypes import ceil_div

from .thresholds import NEGLIGIBLE_CHANGE, SURVIVES_FROM

if TYPE_CHECKING:
    from torch import Tensor

# The weights in a tile on the CPU. That is 1 MB in fp32, which fits an L2 cache. Smaller tiles lose more to Python than
# they gain. The size is the same on every machine, since sums over tiles would otherwise differ in their last place.
CPU_TILE = 1 << 18
# We measure one tile in 32. We also measure at least four tiles of a tensor, and one of each expert's matrix.
_TILES_PER_SAMPLE = 32
_LEAST_SAMPLES = 4
# A probe is a far smaller sample: eight runs of rows, with about 8,192 weights in each.
_PROBE_RUNS = 8
_PROBE_RUN_WEIGHTS = 8192
# A high rank makes tiles tall. They are measured in pieces of this size, since measuring makes three copies.
_CPU_PIECE = 1 << 17


def rows_of_a_tile(rows: int, columns: int, rank: int) -> int:
    """Return the height of a matrix's tiles. It is at least the LoRA's rank, since each tile reads all of A."""
    return min(rows, max(1, CPU_TILE // columns, rank))


@dataclass
class Measure:
    """Sums over a tensor's weights. The share of the change that rounding kept is `kept / delta`.

    Below, Δ is the exact change, and `written` is what the output holds.
    """

    kept: float = 0.0  # ⟨written − base, Δ⟩, with the base as the output's dtype would hold it
    delta: float = 0.0  # ⟨Δ, Δ⟩
    base: float = 0.0  # ⟨base, base⟩
    rounding: str = ""  # "gain" or "stochastic", if `--rounding auto` needed one of them
    noise: float | None = None  # ‖written − exact‖², which is only measured for FP8
    _measured_weights: int = 0

    @property
    def survives(self) -> bool:
        """Whether this rounding kept enough of the change, or there was no change to keep."""
        return self.kept >= SURVIVES_FROM * self.delta or self.change_is_below(NEGLIGIBLE_CHANGE)

    def change_is_below(self, relative_size: float) -> bool:
        """Return whether ‖Δ‖ is at most `relative_size` times ‖base‖."""
        return self.delta <= relative_size**2 * self.base

    def add(self, base: Tensor, exact: Tensor, written: Tensor, sample_weight: float) -> None:
        """Measure one tile, given its values before the merge, after it, and after rounding."""
        piece_size = _CPU_PIECE if exact.is_cpu else exact.numel()
        pieces = [tile.reshape(-1).split(piece_size) for tile in (base, exact, written)]
        for old, new, stored in zip(*pieces, strict=True):
            rounded_old = old.to(stored.dtype).to(new)
            old = old.to(new)
            delta = new - old
            moved = stored.to(new, copy=True).sub_(rounded_old)
            self.add_sums(
                float(moved.dot(delta)), float(delta.dot(delta)), float(old.dot(old)), sample_weight, len(old)
            )

    def add_sums(self, kept: float, delta: float, base: float, sample_weight: float, elements: int) -> None:
        """Add the sums over `elements` weights. A sum that is not finite, as over a mask's infinities, counts as 0."""
        if not math.isfinite(kept + delta + base):
            kept, delta, base = (total if math.isfinite(total) else 0.0 for total in (kept, delta, base))
        self.kept += sample_weight * kept
        self.delta += sample_weight * delta
        self.base += base
        self._measured_weights += elements

    def add_noise(self, squared_error: float, sample_weight: float) -> None:
        """Add the squared distance of a tile from the exact merge."""
        self.noise = (self.noise or 0.0) + sample_weight * squared_error

    def extrapolate_base(self, elements: int) -> None:
        """Scale `base` up from the sample to the whole tensor. Unlike the change, the weights are alike all over it."""
        self.base *= elements / max(1, self._measured_weights)


class RowRun(NamedTuple):
    """Consecutive rows of a matrix."""

    first: int
    rows: int
    sample_weight: float  # 0 if they are not measured


def probed_rows(energies: Sequence[Any], grid: tuple[int, int, int]) -> Iterator[RowRun]:
    """Yield the few runs of one matrix by which its rounding is chosen. `energies` is as for `sample_weights`."""
    matrices, rows, columns = grid
    run_rows = 4 * max(1, _PROBE_RUN_WEIGHTS // 4 // columns)
    weights = _draw(energies or [None], run_rows, ceil_div(rows, run_rows), draws=max(1, _PROBE_RUNS / matrices))
    for run in weights.nonzero()[0]:
        yield RowRun(int(run) * run_rows, run_rows, float(weights[run]))


def sample_weights(energies: Sequence[Any], tile_rows: int, tiles: int, experts: int) -> list[float]:
    """Return the sample weight of each tile of a matrix, which is 0 for a tile that is not measured.

    `energies` has an entry for each edit. That is an array with roughly the squared size of its change in each row, or
    None if the change is spread evenly. If `energies` is empty, every tile is measured.
    """
    draws = max(1, _LEAST_SAMPLES / experts, tiles / _TILES_PER_SAMPLE)
    if tiles <= draws or not energies:
        return [1.0] * tiles
    return list(_draw(energies, tile_rows, tiles, draws).tolist())


def _draw(energies: Sequence[Any], tile_rows: int, tiles: int, draws: float) -> Any:
    """Choose about `draws` tiles by systematic sampling, and return the sample weights of all tiles.

    Three quarters of a tile's chance follow its energy, so that a change in a few rows is not missed. The last quarter
    is the same for all. Weighting a tile by 1 / chance makes the sums estimates of the whole.
    """
    shares = numpy.zeros(tiles)
    for by_row in energies:
        by_tile = numpy.ones(tiles) if by_row is None else numpy.add.reduceat(by_row, range(0, len(by_row), tile_rows))
        total = by_tile.sum()
        shares += by_tile / total if 0 < total < numpy.inf else 1 / tiles
    chances = numpy.minimum(1, draws * (0.75 * shares / len(energies) + 0.25 / tiles))
    is_drawn = numpy.diff(numpy.floor(numpy.cumsum(chances) + 0.5), prepend=0) > 0
    return numpy.where(is_drawn, 1 / chances, 0)
