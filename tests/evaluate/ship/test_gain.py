import numpy as np
import pytest

from peft_materialize.evaluate.decide.columns import Columns, Measurement
from peft_materialize.evaluate.results.scores import Samples, from_samples
from peft_materialize.evaluate.ship.gain import gain_kept


def kept_of(*answers, metric="acc"):
    keys = np.arange(len(answers[0]), dtype=np.uint64)
    rows = {
        name: {metric: from_samples(Samples("", keys.tolist(), keys, keys, keys, 1.0 * values, np.ones(len(keys))))}
        for name, values in zip(("smaller", "full", "base"), answers, strict=True)
    }
    return gain_kept(*Columns(rows, ["base"])[metric].rows.values())


@pytest.mark.parametrize("accuracy, noise", [(0.58, 0.02), (0.45, 0.3)])
def test_the_interval_covers_the_true_share_in_95_per_cent(accuracy, noise):
    draw, covered, widths = np.random.default_rng(0), 0, []
    truth = (1 - noise) * (accuracy - 0.3) / 0.3 + noise * (0.5 - 0.3) / 0.3
    for _ in range(300):
        difficulty = draw.random(400)
        smaller = np.where(draw.random(400) < noise, draw.random(400) < 0.5, difficulty < accuracy)
        kept = kept_of(smaller, difficulty < 0.6, difficulty < 0.3)
        covered += kept.low <= truth <= kept.high
        widths.append(kept.high - kept.low)
    assert covered >= 0.93 * 300
    assert np.median(widths) < 0.4


def test_equal_answers_keep_all_of_the_gain_and_still_leave_room():
    places = np.arange(100)
    kept = kept_of(places < 80, places < 80, places < 30)
    assert kept.low < kept.value == 1 < kept.high


def test_a_loss_keeps_its_share_as_an_accuracy_does():
    base = np.random.default_rng(0).random(50) + 3
    assert kept_of(0.7 * base, 0.6 * base, base, metric="loss").value == pytest.approx(0.75)


def test_unknown_noise_gives_no_interval_and_no_gain_no_share():
    assert str(gain_kept(Measurement(0.5), Measurement(0.7), Measurement(0.3))) == "50%"
    assert gain_kept(Measurement(0.5), Measurement(0.3), Measurement(0.3)) is None
