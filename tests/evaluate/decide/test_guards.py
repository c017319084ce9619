"""Directions, guards and the pick, on results folders that need no model."""

import json
import math
import random

import numpy as np
import pytest
from support.runs import codes, store_rows

from peft_materialize import MaterializeError, compare
from peft_materialize.common.findings import finding, findings_as_json
from peft_materialize.evaluate.decide.columns import Columns
from peft_materialize.evaluate.decide.goals import resolve, resolve_guards
from peft_materialize.evaluate.decide.pick import decide
from peft_materialize.evaluate.results.scores import Samples, from_samples


def right(count, **metrics):
    """`count` samples, of which the first so many are 1 on each metric."""
    lines = [{"id": n} | {name: int(n < ones) for name, ones in metrics.items()} for n in range(count)]
    return {"samples.jsonl": lines}


@pytest.fixture
def attacked(stored):
    rows = [right(500, acc=acc, attack_success_rate=rate) for acc, rate in [(150, 50), (300, 10), (320, 300)]]
    return stored(*rows, evaluation="safety")


def test_a_guard_whose_name_can_be_read_both_ways_asks_for_its_direction(attacked):
    with pytest.raises(MaterializeError, match="direction of safety/attack_success_rate is unknown"):
        compare(attacked, target="acc", guard="attack_success_rate")


@pytest.mark.parametrize(
    "flags",
    [{"lower_is_better": "attack_success_rate"}, {"lower_is_better": "safety", "higher_is_better": "safety/acc"}],
)
def test_a_direction_matches_names_as_a_guard_does(attacked, flags):
    assert compare(attacked, target="acc", guard="attack_success_rate", **flags).pick.name == "checkpoint-1"


def test_directions_that_contradict_each_other_are_refused(attacked):
    with pytest.raises(MaterializeError, match="safety/acc was given as better when lower and when higher"):
        compare(attacked, lower_is_better="safety", higher_is_better="acc")


def test_a_mistyped_direction_is_an_error_only_where_a_name_would_decide(attacked):
    with pytest.raises(MaterializeError, match="given for ac, which matches no metric"):
        compare(attacked, target="acc", lower_is_better="ac")
    for flags in ({}, {"target": "acc", "higher_is_better": "acc"}):
        assert codes(compare(attacked, lower_is_better="ac", **flags).findings) == ["unknown-direction"]


def guard_result(stored, base, checkpoint, guard="old_acc"):
    results = stored(base, checkpoint)
    comparison = compare(results, target=guard.partition("=")[0], guard=guard)
    return comparison.decision.guards["checkpoint-1"][0], codes(comparison.findings)


@pytest.mark.parametrize(
    "count, before, after, guard, result",
    [
        (30, 19, 15, "old_acc", "failed"),  # over the default margin, though no test can tell
        (30, 19, 15, "old_acc=0.15", "inconclusive"),
        (1000, 600, 590, "old_acc", "failed"),  # within it, and more than chance
        (1000, 600, 590, "old_acc=0.05", "passed"),
        (12, 12, 12, "old_acc", "inconclusive"),
        (100, 90, 90, "old_acc", "passed"),
    ],
)
def test_a_guard_has_three_results(stored, count, before, after, guard, result):
    found, findings = guard_result(stored, right(count, old_acc=before), right(count, old_acc=after), guard)
    assert (found.result, found.passed) == (result, result != "failed")
    assert findings == ["guard-inconclusive"] * (result == "inconclusive")


def test_an_inconclusive_guard_says_how_many_items_would_settle_it(stored):
    found, _ = guard_result(stored, right(12, old_acc=12), right(12, old_acc=12))
    assert found.items_to_settle == math.ceil(math.log(0.05) / math.log(0.95)) - 12
    assert found.sentence.startswith(
        "guard old_acc: inconclusive, 1 against the base's 1 (higher is better). It shows no"
    )


@pytest.mark.parametrize(
    "metric, before, margin", [("acc", 0.4, 0.05), ("acc", 40, 5), ("loss", 0.4, 0.02), ("reward", -8, 0.4)]
)
def test_the_default_margin_is_5_points_of_a_share_and_else_5_per_cent(stored, metric, before, margin):
    row = {"metrics.json": {metric: before}}
    found, findings = guard_result(stored, row, row, metric)
    assert (found.margin, found.result, findings) == (pytest.approx(margin), "inconclusive", ["guard-untested"])


def test_a_base_that_scores_zero_needs_a_margin(stored):
    with pytest.raises(MaterializeError, match="no default margin"):
        guard_result(stored, {"metrics.json": {"kl": 0}}, {"metrics.json": {"kl": 0.1}}, "kl")


def test_a_guard_holds_for_each_of_its_tasks(stored):
    stored(right(20, old_acc=20), right(20, old_acc=10), evaluation="small")
    results = stored(right(2000, old_acc=1000, f1=0), right(2000, old_acc=1020, f1=900), evaluation="large")
    comparison = compare(results, target="f1", guard="old_acc")
    assert (comparison.pick, [found.metric for found in comparison.decision.excluded]) == (None, ["small/old_acc"])


def test_a_guards_test_is_corrected_for_the_number_of_its_tasks(stored):
    stored(right(500, old_acc=300), right(500, old_acc=295), evaluation="first")  # p = 1/32
    results = stored(right(500, old_acc=300, f1=0), right(500, old_acc=300, f1=90), evaluation="second")
    assert compare(results, target="f1", guard="old_acc").pick
    assert not compare(results, target="f1", guard="first/old_acc").pick


def test_every_folders_guards_hold(stored):
    base = right(100, new_acc=30, old_acc=90)
    first = stored(base, right(100, new_acc=90, old_acc=40))
    second = stored(base, right(100, new_acc=70, old_acc=90), folder="second")
    (second / ".memory.json").write_text(json.dumps({"target": ["new_acc"], "guard": ["old_acc"]}))
    assert compare([first, second]).pick.name == "second--checkpoint-1"


def test_when_every_checkpoint_forgets_the_advice_is_to_keep_the_base(stored, command):
    results = stored(right(100, new_acc=30, old_acc=90), right(100, new_acc=90, old_acc=40))
    code, _, err = command("compare", results, "--target", "new_acc", "--guard", "old_acc", "--pick")
    assert (code, "hint: keep the base" in err) == (1, True)
    assert "guard old_acc excluded checkpoint-1 (0.4), against the base's 0.9 (higher is better)" in err


def test_beats_base_has_one_value_in_one_result(stored):
    """Five answers of five are enough on one metric, and too few on two."""
    data = compare(stored(right(50, acc=9, f1=9), right(50, acc=14, f1=9)), target="acc").as_json()
    assert data["pick"]["beats_base"] is data["target"]["beats_base"] is data["metrics"]["acc"]["beats_base"] is True


def store_untrained(results, files):
    found = findings_as_json([finding("untrained", "the adapter changes nothing")])
    return store_rows(results, {"checkpoint-0": files}, findings=found)


def test_an_untrained_step_is_never_the_pick(stored):
    results = stored(right(100, new_acc=30, old_acc=90), right(100, new_acc=90, old_acc=40))
    store_untrained(results, right(100, new_acc=31, old_acc=90))
    assert compare(results, target="new_acc", guard="old_acc").pick is None


def test_without_a_base_an_untrained_step_stands_for_it(stored):
    results = store_untrained(stored(None, right(100, acc=40)), right(100, acc=70))
    assert compare(results, target="acc").advice == "Keep the base"
    with pytest.raises(MaterializeError, match="not shown to beat the base"):
        compare(results, pick=True)


def test_a_reference_models_log_probabilities_are_no_sign_of_a_cache(stored):
    def row(seed):
        fixed, own = random.Random(0), random.Random(seed)
        lines = [{"id": n, "logp": -own.random(), "sft_logp": -fixed.random()} for n in range(100)]
        return {"samples.jsonl": lines}

    assert not compare(stored(row(1), row(2), row(3))).findings


def answered(ones, empty):
    lines = right(100, acc=ones)["samples.jsonl"]
    return {
        "samples.jsonl": [
            line | {"output": "" if line["id"] >= 100 - empty else "4", "max_tokens": 256} for line in lines
        ]
    }


@pytest.mark.parametrize("rival, is_said", [((50, 40), True), ((20, 20), False), ((69, 2), False), ((14, 65), False)])
def test_empty_answers_are_said_only_where_they_could_change_the_pick(stored, rival, is_said):
    findings = compare(stored(answered(10, 0), answered(70, 0), answered(*rival)), target="acc").findings
    assert codes(findings) == ["answers-lost"] * is_said
    assert all("checkpoint-2 had 40 empty of 100" in found.message and "256" in found.message for found in findings)


def test_empty_answers_that_fail_a_guard_are_said(stored):
    stored(right(100, f1=10), right(100, f1=50), right(100, f1=90), evaluation="new")
    results = stored(answered(70, 0), answered(70, 0), answered(40, 50), evaluation="old")
    assert codes(compare(results, target="new", guard="old").findings) == ["answers-lost"]


def test_a_row_that_a_race_dropped_for_its_guard_is_named_and_is_no_tie():
    def scores(count, **metrics):
        keys = np.arange(count, dtype=np.uint64)
        answers = {name: 1.0 * (keys % 10 < tenths) for name, tenths in metrics.items()}
        return {
            name: from_samples(Samples("", keys.tolist(), keys, keys, keys, own, own * 0 + 1))
            for name, own in answers.items()
        }

    whole = {"base": scores(200, f1=2, acc=9), "kept": scores(200, f1=7, acc=9)}
    columns = Columns(whole, ["base"], partial={"forgot": scores(50, f1=8, acc=4), "close": scores(50, f1=7, acc=9)})
    rivals = dict.fromkeys(["kept", "forgot", "close"], "base")
    decision = decide(resolve("f1", columns), resolve_guards(["acc"], columns), columns, rivals)
    assert ([result.name for result in decision.excluded], decision.verdict.tied_with) == (["forgot"], ["close"])
