"""Seeded simulations of whole sweeps."""

import math

import numpy as np
import pytest

from peft_materialize.decide.significance import Measurement, difference_test
from peft_materialize.decide.verdict import judge
from peft_materialize.results.samples import Sample


def measured(values, paired=True):
    samples = {str(key): Sample(value, 0) for key, value in enumerate(values.tolist())} if paired else None
    return Measurement(float(values.mean()), float(values.std(ddof=1)) / len(values) ** 0.5, len(values), samples)


def verdict(base, *checkpoints):
    rows = {f"checkpoint-{step}": one for step, one in enumerate(checkpoints)}
    return judge("acc", False, {"base": base} | rows, dict.fromkeys(rows, "base"))


@pytest.mark.parametrize("kind", ["right or wrong", "continuous"])
@pytest.mark.parametrize("paired", [True, False])
def test_of_sweeps_over_15_equal_checkpoints_at_most_5_per_cent_find_a_winner(kind, paired):
    draw, sweeps, beat, split, led = np.random.default_rng(0), 200, 0, 0, 0
    for _ in range(sweeps):
        ease = draw.uniform(0.1, 0.9, 200) if paired else np.full(200, 0.5)
        scores = draw.normal(ease, 0.3, (16, 200)) if kind == "continuous" else 1.0 * (draw.random((16, 200)) < ease)
        found = verdict(*(measured(row, paired) for row in scores))
        assert found.paired == paired
        beat, split = beat + found.beats_base, split + (len(found.tied_with) < 14)
        led += found.rows[found.best].value > found.rows["base"].value
    assert beat <= 0.05 * sweeps and split <= 0.05 * sweeps and led > 0.85 * sweeps


@pytest.mark.parametrize("paired", [True, False])
def test_20_fixed_answers_in_1000_are_found_in_pairs_and_only_so(paired):
    base = 1.0 * (np.random.default_rng(0).random(1000) < 0.6)
    fixed = base.copy()
    fixed[np.flatnonzero(base == 0)[:20]] = 1
    found = verdict(*(measured(row, paired) for row in [base] * 8 + [fixed] + [base] * 7))
    assert (found.best, found.beats_base, len(found.tied_with)) == ("checkpoint-7", paired, 0 if paired else 14)


def test_p_values_are_those_of_the_textbook():
    wrong, right = np.zeros(5), np.ones(5)
    assert difference_test(measured(right), measured(wrong)).p == pytest.approx(2 / 2**5)
    assert difference_test(measured(right, False), measured(wrong, False)).p == pytest.approx(2 / math.comb(10, 5))
    assert difference_test(Measurement(1.96, 0.6), Measurement(0, 0.8)).p == pytest.approx(0.05, abs=1e-4)
    assert difference_test(Measurement(1, 0.6), Measurement(0)) is None
    # Student's own sleep data.
    gains = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    assert difference_test(measured(gains), measured(0 * gains)).p == pytest.approx(0.002833, abs=1e-6)
