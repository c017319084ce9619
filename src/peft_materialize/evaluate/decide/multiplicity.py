"""Corrections for having looked at many checkpoints before naming the best."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from peft_materialize.evaluate.results.scores import Floats

from .columns import Measurement
from .significance import are_paired

_DRAWS = 40_000
_DRAWS_AT_ONCE = 4_000
_QUESTIONS_AT_ONCE = 8_192
_SMALLEST_SIMULATED_LEVEL = 0.01  # below it, too few draws lie in the tail, and Bonferroni's correction is used


def _values(row: Measurement, start: int) -> Floats:
    assert row.paired
    return row.paired.values[start : start + _QUESTIONS_AT_ONCE]


def _starts(row: Measurement) -> range:
    assert row.paired
    return range(0, len(row.paired.values), _QUESTIONS_AT_ONCE)


def effective_tests(pairs: Sequence[tuple[Measurement, Measurement]], level: float) -> float:
    """Return the number by which to divide `level`, so that no checkpoint beats its base by chance more often.

    `pairs` holds each checkpoint with its base. Bonferroni's answer is their count. But they share the base's luck, and
    much of their own, so the largest of their test statistics varies as that of fewer independent tests would.
    """
    by_sample_set = defaultdict(list)
    for row, base in pairs:
        if row.paired and are_paired(row, base) and level >= _SMALLEST_SIMULATED_LEVEL:
            by_sample_set[row.paired.sample_set_id].append((row, base))
    others = len(pairs) - sum(map(len, by_sample_set.values()))
    return others + sum(_max_t_tests(group, level) for group in by_sample_set.values())


def _max_t_tests(pairs: Sequence[tuple[Measurement, Measurement]], level: float) -> float:
    """Simulate the largest z-score of gains that are correlated as these are, and truly zero (the max-t method)."""
    from scipy import special

    if len(pairs) == 1:
        return 1
    products = np.zeros((len(pairs), len(pairs)))
    for start in _starts(pairs[0][0]):
        # They are not centred, since under the null hypothesis their mean is zero.
        gains = np.nan_to_num(np.array([_values(row, start) - _values(base, start) for row, base in pairs]))
        products += gains @ gains.T
    spreads = np.sqrt(products.diagonal())
    spreads[spreads == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(products / np.outer(spreads, spreads))
    factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).astype(np.float32)
    generator = np.random.default_rng(0)  # the same results always give the same verdict
    largest = [
        (factor @ generator.standard_normal((len(pairs), _DRAWS_AT_ONCE), np.float32)).max(axis=0)
        for _ in range(_DRAWS // _DRAWS_AT_ONCE)
    ]
    critical_value = float(np.quantile(np.concatenate(largest), 1 - level))
    return float(np.clip(level / special.ndtr(-critical_value), 1, len(pairs)))


def largest_deficits(rows: Sequence[Measurement], leaders: Sequence[Measurement], sign: int, level: float) -> Floats:
    """Return, for each row, the most by which any of the leaders may truly be ahead of it.

    This is Hsu's bound for multiple comparisons with the best. All rows must have been scored on the same samples.
    """
    from scipy import special

    products = np.zeros((len(rows), len(leaders)))
    row_sums = np.zeros(len(rows))
    row_squares = np.zeros(len(rows))
    leader_sums = np.zeros(len(leaders))
    leader_squares = np.zeros(len(leaders))
    count = 0
    for start in _starts(leaders[0]):
        origin = _values(leaders[0], start)  # subtracting it keeps the sums of squares small, and so precise
        ours = np.nan_to_num(np.array([_values(row, start) - origin for row in rows]))
        theirs = np.nan_to_num(np.array([_values(leader, start) - origin for leader in leaders]))
        products += ours @ theirs.T
        row_sums += ours.sum(axis=1)
        row_squares += np.square(ours).sum(axis=1)
        leader_sums += theirs.sum(axis=1)
        leader_squares += np.square(theirs).sum(axis=1)
        count += len(origin)
    leads = (leader_sums - row_sums[:, None]) / count
    mean_squares = (leader_squares + row_squares[:, None] - 2 * products) / count
    freedom = max(1, count - 1)
    stderrs = np.sqrt((mean_squares - leads**2).clip(0) / freedom)
    bounds: Floats = (sign * leads + stderrs * special.stdtrit(freedom, 1 - level)).max(axis=1)
    return bounds
