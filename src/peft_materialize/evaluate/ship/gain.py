"""How much of a fine-tune's gain over its base a smaller copy keeps."""

import math
from dataclasses import dataclass

import numpy as np

from peft_materialize.evaluate.decide.columns import Measurement
from peft_materialize.evaluate.decide.significance import LEVEL, are_paired, difference

_CRITICAL_Z = 1.96


@dataclass(frozen=True)
class GainKept:
    """(smaller - base) / (full - base), where 1 is all of the gain, with its 95% interval."""

    value: float
    low: float | None  # None: the noise is unknown, or the gain itself may be nothing
    high: float | None

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.value:.0%}"
        return f"{self.value:.0%} (95% interval: {self.low:.0%} to {self.high:.0%})"


def gain_kept(smaller: Measurement, full: Measurement, base: Measurement) -> GainKept | None:
    """Return the share of the gain that is kept, or None if there was no gain."""
    gain_test = difference(full, base)
    loss_test = difference(smaller, full)
    gain = gain_test.lead if gain_test else full.adjusted - base.adjusted
    change = loss_test.lead if loss_test else smaller.adjusted - full.adjusted
    if not gain:
        return None
    value = 1 + change / gain
    covariance = _covariance(smaller, full, base)
    ends = _fieller(gain + change, gain, covariance) if covariance is not None else None
    if not ends or not loss_test:
        return GainKept(value, None, None)
    # Fieller's interval is too narrow where few answers differ between the two models, and this one is not.
    ends += [value + sign * loss_test.reach(sign, LEVEL / 2) / gain for sign in (-1, 1)]
    return GainKept(value, min(ends), max(ends))


def _covariance(smaller: Measurement, full: Measurement, base: Measurement) -> np.ndarray | None:
    """Return the covariance matrix of the two gains over the base, the smaller model's first."""
    if smaller.paired and full.paired and base.paired and are_paired(smaller, base) and are_paired(full, base):
        gains = np.array([smaller.paired.values, full.paired.values]) - base.paired.values
        gains = gains[:, ~np.isnan(gains).any(axis=0)]
        return np.asarray(np.cov(gains) / gains.shape[1]) if gains.shape[1] > 1 else None
    if smaller.stderr is None or full.stderr is None or base.stderr is None:
        return None
    return np.asarray(np.diag([smaller.stderr**2, full.stderr**2]) + base.stderr**2)


def _fieller(numerator: float, denominator: float, covariance: np.ndarray) -> list[float] | None:
    """Return the ends of the interval for a ratio of two estimates, or None if the denominator may be zero."""
    (of_numerator, shared), (_, of_denominator) = (_CRITICAL_Z**2 * covariance).tolist()
    quadratic = denominator**2 - of_denominator
    if quadratic <= 0:
        return None
    centre = numerator * denominator - shared
    reach = math.sqrt(max(0.0, centre**2 - quadratic * (numerator**2 - of_numerator)))
    return [(centre - reach) / quadratic, (centre + reach) / quadratic]
