"""Keeps a faint change through rounding by amplifying it, with one multiplier (a gain) for each input of a layer.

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

Array = Any  # a numpy array of shape (matrices, inputs)

_MOST_TRIALS = 8
_LEAST_GAIN = 0.5
_GREATEST_GAIN = 4096.0
# If rounding to nearest seems to keep more than this share, the first trial is of gains of 1.
_START_AT_NEAREST_FROM = 0.5


class _Tolerance(NamedTuple):
    """How far the share of the change that is kept may be from 1."""

    of_tensor: float
    of_inputs: float  # as a root mean square over the inputs


_GOOD = _Tolerance(of_tensor=0.02, of_inputs=0.15)  # the search stops here
_USABLE = _Tolerance(of_tensor=0.05, of_inputs=0.35)  # this will do once the trials have run out


class Trial(NamedTuple):
    """The outcome of rounding with some gains: the three sums of a `Measure`, separately for each input, in fp64."""

    kept: Array
    delta: Array
    base: Array

    def measure(self, rounding: str = "") -> Measure:
        """Add the sums up over all inputs."""
        return Measure(float(self.kept.sum()), float(self.delta.sum()), float(self.base.sum()), rounding)


class Solution(NamedTuple):
    """The gains to write a tensor with, and the measure of all its weights when they are rounded that way."""

    gains: Array | None  # None if rounding to nearest turned out to keep enough
    measure: Measure


def solve_gains(try_gains: Callable[[Array], Trial], shape: tuple[int, int], estimate: float) -> Solution | None:
    """Search for the gains that keep a tensor's change. `estimate` is about the share that rounding to nearest keeps.

    Returns None if there are no such gains. That happens when all of an input's weights change by the same fraction of
    a step, so that it keeps either nothing or far too much.
    """
    start = 1.0 if estimate > _START_AT_NEAREST_FROM else max(estimate, 1e-6) ** -0.5
    gains = numpy.full(shape, start, numpy.float32)
    # Each input's gain is known to lie between these two.
    low = numpy.full(shape, _LEAST_GAIN)
    high = numpy.full(shape, _GREATEST_GAIN)
    best_gains = gains
    best = None
    for count in range(_MOST_TRIALS):
        trial = _without_infinities(try_gains(gains))
        if count == 0 and start == 1 and trial.measure().survives:
            return Solution(None, trial.measure())
        # Inputs do not affect each other, so each keeps the best of its own gains.
        best = best or trial
        is_better = abs(trial.kept - trial.delta) <= abs(best.kept - best.delta)
        best_gains = numpy.where(is_better, gains, best_gains)
        best = Trial(numpy.where(is_better, trial.kept, best.kept), trial.delta, trial.base)
        if _is_within(best, _GOOD):
            break
        shares = numpy.divide(trial.kept, trial.delta, out=numpy.ones(shape), where=trial.delta > 0)
        low = numpy.where(shares < 1, gains, low)
        high = numpy.where(shares > 1, gains, high)
        gains = _next_gains(gains, shares, low, high)
    assert best is not None
    return Solution(best_gains, best.measure("gain")) if _is_within(best, _USABLE) else None


def _next_gains(gains: Array, shares: Array, low: Array, high: Array) -> Array:
    """Take a Newton step towards a share of 1, or bisect where that step would leave the known bounds.

    While few weights move, the share grows with the square of the gain, since more of them start to move. Once all of
    them move, it grows in proportion.
    """
    shares = _clip(shares, 0.01, 100)
    exponent = 2 - numpy.minimum(shares / gains, 1) ** 2
    guess = gains * shares ** (-1 / exponent)
    return numpy.where((low <= guess) & (guess <= high), guess, numpy.sqrt(low * high)).astype(numpy.float32)


def _clip(values: Array, low: float, high: float) -> Array:
    """Do what `numpy.clip` does, with less overhead. That counts in a model with thousands of small tensors."""
    return numpy.minimum(numpy.maximum(values, low), high)


def _without_infinities(trial: Trial) -> Trial:
    """Zero the sums of each input whose weights hold an infinity, as a mask's do."""
    is_finite = numpy.isfinite(trial.kept + trial.delta + trial.base)
    if is_finite.all():
        return trial
    return Trial(*(numpy.where(is_finite, sums, 0) for sums in trial))


def _is_within(trial: Trial, tolerance: _Tolerance) -> bool:
    missed = trial.kept - trial.delta
    whole = trial.delta.sum()
    if not abs(missed.sum()) <= tolerance.of_tensor * whole:
        return False
    squares = numpy.divide(missed**2, trial.delta, out=numpy.zeros(missed.shape), where=trial.delta > 0)
    return bool(squares.sum() <= tolerance.of_inputs**2 * whole)
