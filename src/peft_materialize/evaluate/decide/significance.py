"""Whether two scores differ by more than chance, and by how much they may truly differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from peft_materialize.evaluate.results.scores import Floats

from .columns import Measurement

LEVEL = 0.05
_MID_P_FROM = 30  # changed answers
_MOST_GROWTH = 1e4  # more items than this many times today's count as "no number of items"


@dataclass(frozen=True)
class Difference:
    """The first score minus the second."""

    lead: float
    p: float  # two-sided
    paired: bool
    questions: int | None  # how many it was measured on

    def reach(self, sign: int, level: float = LEVEL, growth: float = 1) -> float:
        """Return how far above (sign 1) or below (sign -1) the lead the true difference may lie, one-sided.

        `growth` asks what it would be on that many times the questions, if they gave the same results.
        """
        raise NotImplementedError

    def p_of_lead(self, sign: int) -> float:
        """Return the one-sided p-value for the first score being higher (sign 1) or lower (sign -1)."""
        return self.p / 2 if sign * self.lead > 0 else 1 - self.p / 2

    def p_of_win(self, sign: int) -> float:
        """Return the same for a claim that the first score is better, which needs all the power that is valid."""
        return self.p_of_lead(sign)

    def at_most(self, sign: int, level: float = LEVEL) -> float:
        """Return the most by which the first score may truly be higher (sign 1) or lower (sign -1)."""
        return sign * self.lead + self.reach(sign, level)

    def more_questions(self, is_settled: Callable[[float], bool]) -> int | None:
        """Return about how many more questions give a growth that `is_settled`, or None if no number is known to."""
        if not self.questions or not is_settled(_MOST_GROWTH):
            return None
        low = 1.0
        high = _MOST_GROWTH
        while high > 1.01 * low:
            middle = math.sqrt(low * high)
            if is_settled(middle):
                high = middle
            else:
                low = middle
        return int(float(f"{math.ceil((high - 1) * self.questions):.2g}"))


@dataclass(frozen=True)
class _ByCounts(Difference):
    """Each question moved by `size` one way or the other, or not at all."""

    gains: int
    losses: int
    size: float

    def p_of_win(self, sign: int) -> float:
        """Return the mid-p value if many answers changed. The exact test then errs much less often than it may."""
        from scipy import special

        changed = self.gains + self.losses
        fewer = min(self.gains, self.losses)
        if changed < _MID_P_FROM or not fewer or sign * self.lead <= 0:
            return self.p_of_lead(sign)
        return float(special.bdtr(fewer, changed, 0.5) + special.bdtr(fewer - 1, changed, 0.5)) / 2

    def reach(self, sign: int, level: float = LEVEL, growth: float = 1) -> float:
        """Join the Clopper-Pearson bounds of the two shares, by the MOVER method."""
        from scipy import special

        assert self.questions
        total = growth * self.questions
        toward = growth * (self.gains if sign > 0 else self.losses)
        against = growth * (self.losses if sign > 0 else self.gains)
        most_toward = special.betaincinv(toward + 1, total - toward, 1 - level) if toward < total else 1.0
        least_against = special.betaincinv(against, total - against + 1, level) if against else 0.0
        covariance = 2 * toward * against / total**3
        variance = (most_toward - toward / total) ** 2 + (against / total - least_against) ** 2 + covariance
        return self.size * math.sqrt(variance)


@dataclass(frozen=True)
class _ByError(Difference):
    """The lead has a standard error, and follows Student's t."""

    stderr: float
    freedom: float

    def reach(self, sign: int, level: float = LEVEL, growth: float = 1) -> float:
        from scipy import special

        return self.stderr / math.sqrt(growth) * float(special.stdtrit(growth * self.freedom, 1 - level))


def _sign_test(gains: int, losses: int, total: int, size: float) -> Difference:
    """With right or wrong answers, this is McNemar's exact test."""
    from scipy import special

    changed = gains + losses
    tail = float(special.bdtr(min(gains, losses), changed, 0.5)) if changed else 0.5
    return _ByCounts(size * (gains - losses) / total, min(1.0, 2 * tail), True, total, gains, losses, size)


def _t_test(lead: float, stderr: float, freedom: float, paired: bool, questions: int | None) -> Difference:
    from scipy import special

    p = 2 * float(special.stdtr(freedom, -abs(lead) / stderr))
    return _ByError(lead, p, paired, questions, stderr, freedom)


def _paired(first: Floats, second: Floats) -> Difference | None:
    is_known = ~np.isnan(first - second)
    count = int(is_known.sum())
    if not count:
        return None
    first = first[is_known]
    second = second[is_known]
    differences = np.where(np.isclose(first, second, rtol=1e-12, atol=0), 0, first - second)
    sizes = np.abs(differences[differences != 0])
    if not sizes.size:  # on further questions, they may yet differ by as much as the values do
        return _sign_test(0, 0, count, float(np.ptp(first)) or float(np.abs(first).max()) or 1.0)
    if np.allclose(sizes, sizes[0], rtol=1e-9, atol=0):
        return _sign_test(int((differences > 0).sum()), int((differences < 0).sum()), count, float(sizes[0]))
    stderr = float(differences.std(ddof=1)) / math.sqrt(count)
    return _t_test(float(differences.mean()), stderr, count - 1, True, count)


def _unpaired(first: Measurement, second: Measurement) -> Difference | None:
    if first.stderr is None or second.stderr is None:
        return None
    lead = first.adjusted - second.adjusted
    questions = min(first.n, second.n) if first.n and second.n else None
    errors = [first.stderr, second.stderr]
    if bool(first.paired) != bool(second.paired):
        # The harness's standard error may treat repeated attempts as independent, and so be too small.
        # The other row's samples show how large it should be.
        from_samples = first.stderr if first.paired else second.stderr
        errors = [max(error, from_samples) for error in errors]
    stderr = math.hypot(*errors)
    counts = [first.right_and_wrong(), second.right_and_wrong()]
    if errors == [first.stderr, second.stderr] and all(counts):
        from scipy import stats

        p = min(1.0, 2 * float(stats.fisher_exact(counts, "greater" if lead > 0 else "less").pvalue))
        if not stderr and questions:  # all answers right, or all wrong, which more questions may not be
            stderr = 2 / questions
        return _ByError(lead, p, False, questions, stderr, 1e9)
    if not stderr:
        return None if lead else _ByError(0.0, 1.0, False, questions, 0.0, 1e9)
    freedom = 1e9  # the z-test
    if first.n and second.n and min(first.n, second.n) > 1:  # Welch's t-test
        freedom = 1 / ((errors[0] / stderr) ** 4 / (first.n - 1) + (errors[1] / stderr) ** 4 / (second.n - 1))
    return _t_test(lead, stderr, freedom, False, questions)


def are_paired(first: Measurement, second: Measurement) -> bool:
    """Whether the two were scored on the same samples."""
    return bool(first.paired and second.paired and first.paired.sample_set_id == second.paired.sample_set_id)


def difference(first: Measurement, second: Measurement) -> Difference | None:
    """Test the first score against the second, in pairs if possible. Return None if the noise is unknown."""
    if first.paired and second.paired and are_paired(first, second):
        return _paired(first.paired.values, second.paired.values)
    return _unpaired(first, second)
