"""The race's plan and its choices, on answers that are known beforehand."""

import numpy as np
import pytest
from scipy.stats import norm
from support.races import simulate_race

from peft_materialize.evaluate.decide.columns import Columns
from peft_materialize.evaluate.decide.goals import WhatToPick
from peft_materialize.evaluate.decide.race import items_scored, plan_rounds, survivors
from peft_materialize.evaluate.results.outcome import Outcome, Timings
from peft_materialize.evaluate.results.scores import Samples, Scores, from_samples
from peft_materialize.evaluate.scheduling.race import Course, Scored
from peft_materialize.evaluate.scheduling.race_plans import Costs, Planner, measure_costs


def scored(values):
    keys = np.arange(1, len(values) + 1, dtype=np.uint64)
    return from_samples(Samples("", list(range(len(values))), keys, keys, keys, values, np.ones(len(values))))


def test_a_race_of_20_spends_its_share_in_four_rounds():
    plan = plan_rounds(20, 1319, 0.3)
    assert len(plan) <= 4
    assert 0.29 < (1319 + items_scored(plan)) / (21 * 1319) <= 0.3


@pytest.mark.parametrize("entrants, items", [(1, 100), (2, 5), (3, 1), (200, 50), (7, 100_000)])
def test_every_race_starts_with_all_rows_and_ends_with_all_items(entrants, items):
    plan = plan_rounds(entrants, items, 0.3)
    assert (plan[0].rows, plan[-1].items) == (entrants, items)
    assert [stage.items for stage in plan] == sorted({stage.items for stage in plan})


@pytest.fixture
def course():
    return Course([None], {("base", None): Scored(Scores({"acc": scored(np.arange(800) % 2.0)}))}, WhatToPick(("acc",)))


@pytest.mark.parametrize(
    "start, item, is_auto, rounds",
    [(1, 1, False, 4), (30, 0.01, False, 4), (1, 1, True, 4), (10, 0.1, True, 3), (30, 0.01, True, 1)],
)
def test_dear_starts_make_for_fewer_rounds_or_for_no_race(course, start, item, is_auto, rounds):
    assert len(Planner(course, 12, 0.3, is_auto, jobs=1).choose(Costs(2, {None: start}, {None: item}))) == rounds


@pytest.mark.parametrize("told", [None, 5])
def test_the_costs_follow_from_the_base_and_one_short_round(course, told):
    def outcome(count, **more):
        timings = Timings(model=3, harness_start=told, command=5 + 0.1 * count)
        return {None: Outcome(name="", step=0, checkpoint="", command=[], host="", started="", timings=timings, **more)}

    costs = measure_costs(course, outcome(800), outcome(80, items=80, parts=["round-1"]))
    assert (costs.model, costs.start[None], costs.item[None]) == pytest.approx((3, 5, 0.1))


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


def answers(accuracies, count, draw):
    """Each item has a lasting difficulty, and each checkpoint flips about 7% of the answers."""
    lasting = draw.normal(0, 0.987, count)
    return np.array([lasting + draw.normal(0, 0.16, count) < norm.ppf(share) for share in accuracies], float)


@pytest.mark.slow
def test_under_a_guard_the_pick_is_near_the_best_that_qualifies_for_half_of_the_items():
    draw, progress, runs = np.random.default_rng(0), np.arange(13) / 12, []
    for _ in range(20):
        right = answers(0.35 + 0.15 * progress, 800, draw)
        raced = simulate_race(right, guarded=answers(0.7 - 0.15 * progress, 400, draw), guard="old=0.05")
        runs.append((right[raced.qualifying].mean(axis=1).max() - right[raced.winner].mean() <= 0.01, raced.share))
    near, share = np.mean(runs, axis=0)
    assert near >= 0.9 and share <= 0.5
