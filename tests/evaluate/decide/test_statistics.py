"""Seeded simulations of whole sweeps."""

import io
import math

import numpy as np
import pytest
from scipy import stats

from peft_materialize.evaluate.decide.columns import Columns, Measurement
from peft_materialize.evaluate.decide.significance import difference
from peft_materialize.evaluate.decide.verdict import find_regressions, judge
from peft_materialize.evaluate.harnesses.collector import Collector
from peft_materialize.evaluate.results.scores import Samples, Score, from_samples


def at_most(rate, runs):
    """The most that this rate gives by chance in so many runs, at 99%."""
    return stats.binom.ppf(0.99, runs, rate)


def scored(values, paired=True):
    keys = np.arange(len(values), dtype=np.uint64)
    score = from_samples(Samples("", list(range(len(values))), keys, keys, keys, values, np.ones(len(values))))
    return score if paired else Score(score.value, score.stderr, score.n)


def columns(base, *checkpoints):
    rows = {f"checkpoint-{step}": one for step, one in enumerate(checkpoints)}
    return Columns({"base": base} | rows, ["base"]), dict.fromkeys(rows, "base")


def verdict(*scores, metric="acc"):
    table, base_of = columns(*({metric: score} for score in scores))
    return judge(table[metric], base_of)


@pytest.mark.parametrize("kind", ["right or wrong", "continuous"])
@pytest.mark.parametrize("paired", [True, False])
def test_of_sweeps_over_15_equal_checkpoints_at_most_5_per_cent_find_a_winner(kind, paired):
    draw, sweeps, beat, split = np.random.default_rng(0), 100, 0, 0
    for _ in range(sweeps):
        ease = draw.uniform(0.1, 0.9, 200) if paired else np.full(200, 0.5)
        scores = draw.normal(ease, 0.3, (16, 200)) if kind == "continuous" else 1.0 * (draw.random((16, 200)) < ease)
        found = verdict(*(scored(row, paired) for row in scores))
        beat, split = beat + found.beats_base, split + (len(found.tied_with) < 14)
    assert max(beat, split) <= at_most(0.05, sweeps)


@pytest.mark.slow
@pytest.mark.parametrize("lost_lines", [0, 1])
def test_tries_with_ids_of_their_own_give_no_false_winner_even_with_a_line_lost(tmp_path, lost_lines):
    """Equal models answer 25 questions 8 times each. The command states an error that takes the tries as 200 draws."""
    draw, sweeps, split = np.random.default_rng(0), 300, 0

    def row():
        right = 1.0 * (draw.random(200) < np.repeat(draw.beta(0.5, 0.5, 25), 8))
        collector = Collector(tmp_path, [], io.StringIO())
        collector.score("acc", float(right.mean()), float(stats.sem(right)))
        table = collector.table("", are_all_metrics=True)
        for line in draw.permutation(200)[lost_lines:].tolist():
            table.add(line, {"acc": right[line]}, (f"question {line // 8}", "", ""))
        return collector.scores().metrics["acc"]

    for _ in range(sweeps):
        found = verdict(*(row() for _ in range(4)))
        assert found.paired
        split += len(found.tied_with) < 2
    assert split <= at_most(0.05, sweeps)


@pytest.mark.parametrize("metric, sign", [("acc", 1), ("loss", -1)])
@pytest.mark.parametrize("hole", [math.nan, math.inf, -math.inf])
def test_a_sample_that_is_not_finite_never_helps_its_row(metric, sign, hole):
    draw = np.random.default_rng(0)
    for _ in range(30):
        values = draw.normal(size=50)
        holed = np.where(sign * values < np.quantile(sign * values, draw.uniform(0.05, 0.8)), hole, values)
        assert (
            verdict(scored(values - sign), scored(holed), scored(values + sign * 1e-6), metric=metric).best
            == "checkpoint-1"
        )


def test_a_bases_missing_samples_help_no_checkpoint_to_beat_it():
    right = 1.0 * (np.arange(200) % 2)
    assert verdict(scored(np.where(np.arange(200) < 80, math.nan, right)), scored(right)).beats_base is False


@pytest.mark.slow
def test_57_subtasks_raise_a_false_alarm_in_at_most_5_per_cent_of_sweeps():
    draw, sweeps, alarms = np.random.default_rng(0), 40, 0
    for _ in range(sweeps):
        right = 1.0 * (draw.random((4, 57, 100)) < draw.uniform(0.1, 0.9, (57, 100)))
        table, base_of = columns(*({f"{task}/acc": scored(row[task]) for task in range(57)} for row in right))
        verdicts = [judge(table[name], base_of, metrics=57) for name in table.scores]
        find_regressions(verdicts)
        alarms += any("worse" in one.vs_base.values() for one in verdicts)
    assert alarms <= 0.05 * sweeps


@pytest.mark.parametrize("paired", [True, False])
def test_20_fixed_answers_in_1000_are_found_in_pairs_and_only_so(paired):
    base = 1.0 * (np.random.default_rng(0).random(1000) < 0.6)
    fixed = base.copy()
    fixed[np.flatnonzero(base == 0)[:20]] = 1
    found = verdict(*(scored(row, paired) for row in [base] * 8 + [fixed] + [base] * 7))
    assert (found.best, found.beats_base, len(found.tied_with)) == ("checkpoint-7", paired, 0 if paired else 14)


def test_p_values_are_those_of_the_textbook():
    def p(first, second, paired=True):
        return verdict(scored(second, paired), scored(first, paired)).gains["checkpoint-0"].p

    wrong, right = np.zeros(5), np.ones(5)
    assert p(right, wrong) == pytest.approx(2 / 2**5)
    assert p(right, wrong, False) == pytest.approx(2 / math.comb(10, 5))
    gains = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])  # Student's own sleep data
    assert p(gains, 0 * gains) == pytest.approx(0.002833, abs=1e-6)
    assert p(gains, gains[:7] / 3, False) == pytest.approx(
        stats.ttest_ind(gains, gains[:7] / 3, equal_var=False).pvalue
    )
    assert difference(Measurement(1.96, 0.6), Measurement(0, 0.8)).p == pytest.approx(0.05, abs=1e-4)
    assert difference(Measurement(1, 0.6), Measurement(0)) is None


@pytest.mark.parametrize("broken, fixed", [(0.05, 0.0), (0.1, 0.05), (0.02, 0.02)])
def test_the_largest_drop_that_the_data_allow_covers_the_true_one(broken, fixed):
    draw, covered = np.random.default_rng(0), 0
    for _ in range(200):
        moves = draw.choice([-1.0, 1.0, 0.0], 60, p=[broken, fixed, 1 - broken - fixed])
        gain = verdict(scored(1.0 * (moves <= 0)), scored(1.0 * (moves >= 0))).gains["checkpoint-0"]
        covered += gain.at_most(-1) >= broken - fixed
    assert covered >= 190


CHECKPOINTS, ITEMS, RUNS = 20, 1319, 300


def sweep_of(draw, accuracies, flipping):
    """Answers of the base and of each checkpoint, of which any two of equal accuracy differ in the share `flipping`."""
    noise = math.sqrt(1 - math.cos(math.pi * flipping))
    difficulty = draw.normal(0, math.sqrt(1 - noise**2), ITEMS)
    luck = draw.normal(0, noise, (len(accuracies), ITEMS))
    return 1.0 * (difficulty + luck < stats.norm.ppf(accuracies)[:, None])


def simulate(accuracies, flipping):
    draw = np.random.default_rng(0)
    return [verdict(*map(scored, sweep_of(draw, accuracies, flipping))) for _ in range(RUNS)]


@pytest.mark.slow
def test_a_true_lead_of_3_points_is_named_in_70_per_cent():
    verdicts = simulate([0.5, 0.53] + [0.5] * (CHECKPOINTS - 1), 0.07)
    assert np.mean([found.best == "checkpoint-0" and not found.tied_with for found in verdicts]) >= 0.7


@pytest.mark.slow
def test_a_true_gain_of_2_points_beats_the_base_in_55_per_cent():
    assert np.mean([found.beats_base for found in simulate([0.5] + [0.52] * CHECKPOINTS, 0.19)]) >= 0.55


@pytest.mark.slow
@pytest.mark.parametrize("leaders", [2, CHECKPOINTS])
def test_equal_leaders_give_a_sole_winner_or_a_win_over_an_equal_base_in_5_per_cent(leaders):
    verdicts = simulate([0.5] * (1 + leaders) + [0.45] * (CHECKPOINTS - leaders), 0.07)
    assert sum(not found.tied_with for found in verdicts) <= at_most(0.05, RUNS)
    assert sum(found.beats_base for found in verdicts) <= at_most(0.05, RUNS)


@pytest.mark.slow
def test_the_truly_best_row_is_best_or_tied_and_every_deficit_is_within_its_bound_in_95_per_cent():
    accuracies = np.linspace(0.5, 0.48, CHECKPOINTS)
    verdicts = simulate([0.4, *accuracies], 0.07)
    assert np.mean([bool(found.standing("checkpoint-0")) for found in verdicts]) >= 0.95
    bounds = np.array([[found.behind_at_most[f"checkpoint-{n}"] for n in range(CHECKPOINTS)] for found in verdicts])
    assert (bounds >= 0.5 - accuracies).all(axis=1).mean() >= 0.95
    assert np.median(bounds[:, 0]) < 0.035  # a bound that says nothing would cover too


def test_the_items_that_would_settle_a_tie_do_settle_it():
    def rows(copies):
        best = np.tile(1.0 * (np.arange(200) < 100), copies)
        rival = np.tile(1.0 * ((np.arange(200) >= 10) & (np.arange(200) < 106)), copies)
        return scored(0 * best), scored(best), scored(rival)

    more = verdict(*rows(1)).items_to_settle("checkpoint-1")
    textbook = (stats.norm.isf(0.025) + stats.norm.isf(0.2)) ** 2 * 0.08 / 0.02**2 - 200
    assert more == pytest.approx(textbook, rel=0.2)
    assert not verdict(*rows(1 + more // 200)).tied_with


@pytest.mark.slow
@pytest.mark.parametrize("leaders", [2, CHECKPOINTS])
def test_a_race_that_drops_an_equal_checkpoint_names_no_sole_winner(leaders):
    """The harshest race: after 150 items, only the leader and the last go on."""
    draw, sole, wins = np.random.default_rng(0), 0, 0
    for _ in range(RUNS):
        base, *answers = sweep_of(draw, [0.5] * (1 + leaders) + [0.45] * (CHECKPOINTS - leaders), 0.07)
        order = np.argsort([row[:150].mean() for row in answers])
        finalists = {f"checkpoint-{n}": {"acc": scored(answers[n])} for n in order[[0, -1]]}
        dropped = {f"checkpoint-{n}": {"acc": scored(answers[n][:150])} for n in order[1:-1]}
        table = Columns({"base": {"acc": scored(base)}} | finalists, ["base"], partial=dropped)
        found = judge(table["acc"], dict.fromkeys(finalists | dropped, "base"))
        sole += not found.tied_with
        wins += found.beats_base
    assert max(sole, wins) <= at_most(0.05, RUNS)
