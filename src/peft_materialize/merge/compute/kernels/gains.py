"""Keeping a faint change through rounding, with one gain for each input of a layer.

Rounding W + Δ to 16 bits moves only the weights whose step is below 2·|Δ|, which are the smallest ones. So write
round(W + c·Δ), with c chosen for each input so that its weights keep all of their change:

    ⟨round(W + c·Δ) − W, Δ⟩ = ⟨Δ, Δ⟩

One gain for a whole tensor would meet that equation too, and overshoot threefold: the inputs with the largest
activations have the smallest weights, which survive without any.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from .measure import Measure

Array = Any  # (matrices, inputs)

_MOST_TRIALS = 8
_LEAST_GAIN, _GREATEST_GAIN = 0.5, 4096.0
# Limits on how far the whole tensor's share is from 1, and on the RMS of how far each input's is.
_GOOD, _USABLE = (0.02, 0.15), (0.05, 0.35)
_START_AT_NEAREST_FROM = 0.5


class Trial(NamedTuple):
    """What rounding with some gains would write, as sums over each input's weights."""

    kept: Array
    delta: Array
    base: Array

    def measure(self, rounding: str = "") -> Measure:
        return Measure(float(self.kept.sum()), float(self.delta.sum()), float(self.base.sum()), rounding)


class Solution(NamedTuple):
    gains: Array | None  # None: rounding to nearest keeps enough
    measure: Measure  # of all the weights that these gains write


def solve_gains(try_gains: Callable[[Array], Trial], shape: tuple[int, int], estimate: float) -> Solution | None:
    """`estimate` is about the share that rounding to nearest keeps. None if no gains keep the change.

    That is so when all of an input's weights change by the same part of a step: it keeps nothing, or far too much.
    """
    start = 1.0 if estimate > _START_AT_NEAREST_FROM else max(estimate, 1e-6) ** -0.5
    gains = numpy.full(shape, start, numpy.float32)
    low, high = numpy.full(shape, _LEAST_GAIN), numpy.full(shape, _GREATEST_GAIN)
    best_gains, best = gains, None
    for count in range(_MOST_TRIALS):
        trial = _without_infinities(try_gains(gains))
        if count == 0 and start == 1 and trial.measure().survives:
            return Solution(None, trial.measure())
        # Inputs do not affect each other, so each keeps the best of its own gains.
        best = best or trial
        is_better = abs(trial.kept - trial.delta) <= abs(best.kept - best.delta)
        best_gains = numpy.where(is_better, gains, best_gains)
        best = trial._replace(kept=numpy.where(is_better, trial.kept, best.kept))
        if _is_within(best, *_GOOD):
            break
        shares = numpy.divide(trial.kept, trial.delta, out=numpy.ones(shape), where=trial.delta > 0)
        low, high = numpy.where(shares < 1, gains, low), numpy.where(shares > 1, gains, high)
        gains = _next_gains(gains, shares, low, high)
    assert best is not None
    return Solution(best_gains, best.measure("gain")) if _is_within(best, *_USABLE) else None


def _next_gains(gains: Array, shares: Array, low: Array, high: Array) -> Array:
    """The share grows as c² while few weights move, since more of them then do, and as c once all of them do."""
    shares = shares.clip(0.01, 100)
    slope = 2 - (shares / gains).clip(0, 1) ** 2
    guess = gains * shares ** (-1 / slope)
    return numpy.where((low <= guess) & (guess <= high), guess, numpy.sqrt(low * high)).astype(numpy.float32)


def _without_infinities(trial: Trial) -> Trial:
    """An input whose weights hold an infinity, such as a mask, counts for nothing."""
    is_finite = numpy.isfinite(trial.kept + trial.delta + trial.base)
    return Trial(*(numpy.where(is_finite, sums, 0).astype(numpy.float64) for sums in trial))


def _is_within(trial: Trial, of_whole: float, of_inputs: float) -> bool:
    missed, whole = trial.kept - trial.delta, trial.delta.sum()
    squares = numpy.divide(missed**2, trial.delta, out=numpy.zeros_like(missed), where=trial.delta > 0)
    return bool(abs(missed.sum()) <= of_whole * whole and squares.sum() <= of_inputs**2 * whole)
