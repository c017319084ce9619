"""Whether two scores differ by more than chance."""

import math
from dataclasses import dataclass

import numpy as np

from peft_materialize.evaluate.results.scores import Floats

from .columns import Measurement

LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    """The first score minus the second."""

    lead: float
    p: float  # two-sided
    paired: bool
    low: float  # each end is a one-sided bound at LEVEL
    high: float


def _share_bounds(count: int, total: int) -> tuple[float, float]:
    """How far below and above count / total the true share may lie (Clopper and Pearson)."""
    from scipy import special

    low = special.betaincinv(count, total - count + 1, LEVEL) if count else 0.0
    high = special.betaincinv(count + 1, total - count, 1 - LEVEL) if count < total else 1.0
    return count / total - float(low), float(high) - count / total


def _sign_test(gains: int, losses: int, total: int, size: float) -> Difference:
    """With right or wrong answers, this is McNemar's exact test. The bounds join those of the two shares (MOVER)."""
    from scipy import special

    p = min(1.0, 2 * float(special.bdtr(min(gains, losses), gains + losses, 0.5))) if gains + losses else 1.0
    (fewer_gains, more_gains), (fewer_losses, more_losses) = _share_bounds(gains, total), _share_bounds(losses, total)
    lead, covariance = (gains - losses) / total, 2 * gains * losses / total**3
    below = math.sqrt(fewer_gains**2 + more_losses**2 + covariance)
    above = math.sqrt(more_gains**2 + fewer_losses**2 + covariance)
    return Difference(size * lead, p, True, size * (lead - below), size * (lead + above))


def _t_test(lead: float, error: float, freedom: float, paired: bool) -> Difference:
    from scipy import special

    reach = error * float(special.stdtrit(freedom, 1 - LEVEL))
    return Difference(lead, 2 * float(special.stdtr(freedom, -abs(lead) / error)), paired, lead - reach, lead + reach)


def _paired(first: Floats, second: Floats) -> Difference | None:
    is_known = ~np.isnan(first - second)
    if not (count := int(is_known.sum())):
        return None
    first, second = first[is_known], second[is_known]
    differences = np.where(np.isclose(first, second, rtol=1e-12, atol=0), 0, first - second)
    sizes = np.abs(differences[differences != 0])
    if not sizes.size:  # on further questions, they may yet differ by as much as the values do
        return _sign_test(0, 0, count, float(np.ptp(first)) or float(np.abs(first).max()) or 1.0)
    if np.allclose(sizes, sizes[0], rtol=1e-9, atol=0):
        return _sign_test(int((differences > 0).sum()), int((differences < 0).sum()), count, float(sizes[0]))
    return _t_test(float(differences.mean()), float(differences.std(ddof=1)) / math.sqrt(count), count - 1, True)


def _right_and_wrong(score: Measurement) -> list[int] | None:
    """The two counts, if the score and its standard error are those of a share of right answers."""
    if not score.n or score.n < 2 or score.stderr is None or not 0 <= score.adjusted <= 1:
        return None
    right, expected = score.adjusted * score.n, math.sqrt(score.adjusted * (1 - score.adjusted) / (score.n - 1))
    if abs(right - round(right)) < 1e-6 and math.isclose(score.stderr, expected, rel_tol=1e-3):
        return [round(right), score.n - round(right)]
    return None


def _unpaired(first: Measurement, second: Measurement) -> Difference | None:
    if first.stderr is None or second.stderr is None:
        return None
    lead, errors = first.adjusted - second.adjusted, [first.stderr, second.stderr]
    if bool(first.paired) != bool(second.paired):
        # A stated error may take tries for questions. The other row's samples show how large it should be.
        errors = [max(error, errors[0 if first.paired else 1]) for error in errors]
    error = math.hypot(*errors)
    if errors == [first.stderr, second.stderr] and all(counts := [_right_and_wrong(first), _right_and_wrong(second)]):
        from scipy import stats

        p = min(1.0, 2 * float(stats.fisher_exact(counts, "greater" if lead > 0 else "less").pvalue))
        reach = error * float(stats.norm.isf(LEVEL))
        return Difference(lead, p, False, lead - reach, lead + reach)
    if not error:
        return None if lead else Difference(0.0, 1.0, False, 0.0, 0.0)
    freedom = 1e9  # the z-test
    if first.n and second.n and min(first.n, second.n) > 1:  # Welch's t-test
        freedom = 1 / ((errors[0] / error) ** 4 / (first.n - 1) + (errors[1] / error) ** 4 / (second.n - 1))
    return _t_test(lead, error, freedom, False)


def difference(first: Measurement, second: Measurement) -> Difference | None:
    """None if the noise is unknown."""
    if first.paired and second.paired and first.paired.family == second.paired.family:
        return _paired(first.paired.values, second.paired.values)
    return _unpaired(first, second)
