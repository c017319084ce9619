"""The thresholds that decide how a tensor is rounded, and whether a merge has kept its change.

A cache hit reads them too, so this module imports neither numpy nor torch.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .measure import Measure

# `--rounding auto` rounds a tensor to nearest if that keeps this share of its change.
SURVIVES_FROM = 0.9
# A merge that keeps less than this share has lost its change.
LOST_BELOW = 0.8
# The size of fp32's own rounding errors, relative to the weights. An untrained DoRA changes them by up to this much.
FP32_NOISE = 3e-7
# A change smaller than this, relative to the weights, hardly moves even an fp32 weight. Nothing tries to keep it.
NEGLIGIBLE_CHANGE = 1e-9
# FP8's noise swamps a change if it is this many times larger. Noise does less harm than a trained change of its size,
# since it is not aligned with anything. docs/rounding.md has the measurements behind the number.
SWAMPED_FROM = 50
# A larger share than this comes from weights that jump a whole step, and says nothing about the change.
OVERSHOT_ABOVE = 1.2


class Totals(NamedTuple):
    """What the manifest says about the rounding of a whole model."""

    # The share of the change that was kept. None if there was no change, or if noise makes the share meaningless.
    delta_kept: float | None
    # ‖written − exact‖ / ‖change‖ over the changed tensors. It is only measured for FP8, and is None otherwise.
    rounding_noise: float | None


def summarize(measures: Collection[Measure]) -> Totals:
    """Add up the measures of a model's changed tensors."""
    change = sum(measure.delta for measure in measures)
    if not change > 0:
        return Totals(None, None)
    share = float(f"{sum(measure.kept for measure in measures) / change:.6g}")
    fp8_measures = [measure for measure in measures if measure.noise is not None]
    if not fp8_measures:
        return Totals(share, None)
    noise = float(f"{math.sqrt(sum(measure.noise or 0 for measure in fp8_measures) / change):.6g}")
    # A share that shows a loss is still reported, since that is the graver finding.
    is_meaningless = share > OVERSHOT_ABOVE or (noise >= SWAMPED_FROM and share >= LOST_BELOW)
    return Totals(None if is_meaningless else share, noise)
