"""Seeded simulations of whole sweeps and races."""

import io
import math

import numpy as np
import pytest
from scipy import stats
from support.races import simulate_race

from peft_materialize.evaluate.decide.columns import Columns, Measurement
from peft_materialize.evaluate.decide.race import plan_rounds, survivors
from peft_materialize.evaluate.decide.significance import difference
from peft_materialize.evaluate.decide.verdict import find_regressions, judge
from peft_materialize.evaluate.harnesses.collector import Collector
from peft_materialize.evaluate.results.scores import Samples, Score, from_samples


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
    assert beat <= 0.05 * sweeps
    assert split <= 0.05 * sweeps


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
    assert split <= stats.binom.ppf(0.99, sweeps, 0.05)  # what a rate of 5% may give by chance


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
        covered += -gain.low >= broken - fixed
    assert covered >= 190


def test_a_race_of_20_spends_its_share_in_four_rounds():
    plan = plan_rounds(20, 1319, 0.3)
    spent = 1319 + sum(
        one.rows * (one.items - before) for one, before in zip(plan, [0, *(r.items for r in plan)], strict=False)
    )
    assert len(plan) <= 4
    assert 0.29 < spent / (21 * 1319) <= 0.3


@pytest.mark.parametrize("entrants, items", [(1, 100), (2, 5), (3, 1), (200, 50), (7, 100_000)])
def test_every_race_starts_with_all_rows_and_ends_with_all_items(entrants, items):
    plan = plan_rounds(entrants, items, 0.3)
    assert (plan[0].rows, plan[-1].items) == (entrants, items)
    assert [one.items for one in plan] == sorted({one.items for one in plan})


def kept_of(rows, keep, metric="acc"):
    column = Columns({name: {metric: scored(values)} for name, values in rows.items()}, [])[metric]
    return survivors(column, column.ranked(list(rows)), keep, share_seen=0.1)


@pytest.mark.parametrize("metric, sign", [("acc", 1), ("loss", -1)])
def test_a_race_keeps_a_close_rival_before_the_leaders_twin_and_drops_a_clear_loser(metric, sign):
    places = np.arange(100)
    rows = {"leader": places < 50, "twin": places < 49, "rival": places >= 52, "loser": (places % 20) == 0}
    rows = {name: sign * 1.0 * right for name, right in rows.items()}
    assert kept_of(rows, 2, metric) == ["leader", "rival"]
    assert kept_of(rows, 3, metric) == ["leader", "twin", "rival"]


def test_a_race_goes_by_rank_where_rows_do_not_vary_and_keeps_no_diverged_row():
    assert kept_of({"a": np.zeros(20), "b": np.ones(20), "c": np.ones(20)}, 2) == ["b", "c"]
    losses = {name: np.random.default_rng(seed).random(20) + seed for seed, name in enumerate("abcd")}
    losses["a"][0] = np.inf
    assert kept_of(losses, 2, "loss") == ["b", "c"]


@pytest.mark.slow
def test_the_winner_of_a_race_of_equals_beats_the_base_in_at_most_5_per_cent():
    draw = np.random.default_rng(0)
    claims = [simulate_race(1.0 * (draw.random((11, 300)) < draw.random(300))).beats_base for _ in range(100)]
    assert sum(claims) <= 5
