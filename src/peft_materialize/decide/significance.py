"""Whether two scores differ by more than chance. Every test is scipy's, and two-sided."""

import math
from dataclasses import dataclass

from ..results.samples import Samples, mean_of, scale_to


@dataclass(frozen=True)
class Measurement:
    value: float
    stderr: float | None = None
    n: int | None = None
    samples: Samples | None = None

    @property
    def unrounded(self) -> float:
        """A command may round its score, so that two rows look equal whose samples are not."""
        if self.samples and (scale := scale_to(self.value, self.samples)):
            return scale * mean_of(self.samples)
        return self.value


@dataclass(frozen=True)
class Test:
    p: float
    paired: bool


def mismatch(first: Samples, second: Samples) -> str | None:
    """Why the two cannot be compared in pairs."""
    if odd := first.keys() ^ second.keys():
        return f"other sample ids (only one of them has {min(odd)})"
    changed = next((key for key, sample in first.items() if sample.asked != second[key].asked), None)
    return None if changed is None else f"other prompts (as for id {changed})"


def _paired(first: Samples, second: Samples) -> float:
    from scipy import stats

    differences = [sample.value - second[key].value for key, sample in first.items()]
    changes = [difference for difference in differences if difference]
    if not changes:
        return 1.0
    # With right or wrong answers all changes have one size, and the sign test is then McNemar's exact test.
    if all(math.isclose(abs(change), abs(changes[0])) for change in changes):
        return float(stats.binomtest(sum(change > 0 for change in changes), len(changes)).pvalue)
    return float(stats.ttest_1samp(differences, 0.0).pvalue)


def _right_and_wrong(score: Measurement) -> list[int] | None:
    """The two counts, if the score and its standard error are those of a share of right answers."""
    if not score.n or score.n < 2 or score.stderr is None or not 0 <= score.value <= 1:
        return None
    right, expected = score.value * score.n, math.sqrt(score.value * (1 - score.value) / (score.n - 1))
    if abs(right - round(right)) < 1e-6 and math.isclose(score.stderr, expected, rel_tol=1e-3):
        return [round(right), score.n - round(right)]
    return None


def _unpaired(first: Measurement, second: Measurement) -> float | None:
    if first.stderr is None or second.stderr is None:
        return None
    from scipy import stats

    if all(counts := [_right_and_wrong(first), _right_and_wrong(second)]):
        return float(stats.fisher_exact(counts).pvalue)
    if not (error := math.hypot(first.stderr, second.stderr)):
        return 1.0 if first.value == second.value else None
    if first.n and second.n and min(first.n, second.n) > 1:
        summaries = [x for one in (first, second) for x in (one.value, one.stderr * math.sqrt(one.n), one.n)]  # type: ignore[arg-type, operator]
        return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)
    return float(2 * stats.norm.sf(abs(first.value - second.value) / error))


def _on_shared_samples(first: Samples, second: Samples) -> float:
    """A row that has lost its hard samples leads on the rest. So a lead must hold on the shared samples too."""
    shared = [key for key, sample in first.items() if key in second and sample.asked == second[key].asked]
    if not shared:
        return 0.0
    ours, theirs = ({key: samples[key] for key in shared} for samples in (first, second))
    agrees = (mean_of(ours) - mean_of(theirs)) * (mean_of(first) - mean_of(second)) > 0
    return _paired(ours, theirs) if agrees else 1.0


def difference_test(first: Measurement, second: Measurement) -> Test | None:
    """None if the noise is unknown."""
    if first.samples and second.samples and not mismatch(first.samples, second.samples):
        return Test(_paired(first.samples, second.samples), paired=True)
    if (p := _unpaired(first, second)) is None:
        return None
    if first.samples and second.samples:
        p = max(p, _on_shared_samples(first.samples, second.samples))
    return Test(p, paired=False)
