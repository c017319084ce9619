"""`compare`, on results folders that need no model."""

import json
import math
import subprocess
import sys

import pytest
from support.runs import answers, codes

from peft_materialize import MaterializeError, compare


def own(**metrics):
    return {"metrics.json": metrics}


def two_tasks(new, old, count=100):
    return {"samples.jsonl": [{"id": i, "new_acc": int(i < new), "old_acc": int(i < old)} for i in range(count)]}


def losses(factor=1.0):
    return {"samples.jsonl": [{"id": i, "loss": factor * math.log(i + 2)} for i in range(40)]}


def test_the_verdict_is_one_sentence_above_a_table(stored, command):
    results = stored(answers(range(500)), answers(range(505)), answers(range(540)), answers(range(3, 541)))
    assert command("compare", results)[1].startswith(
        "acc: checkpoint-2 is best (0.54 ± 0.016; higher is better), tied with checkpoint-3. "
        "It beats the base (0.5 ± 0.016).\n"
    )
    rows = json.loads(command("compare", results, "--json")[1])["metrics"]["acc"]["rows"]
    assert [row["vs_base"] for row in rows] == [None, "tied", "better", "better"]


def test_one_answer_in_100_is_no_lead(stored):
    verdict = compare(stored(*(own(acc=acc, acc_stderr=0.048, n=100) for acc in (0.6, 0.61, 0.62)))).metrics["acc"]
    assert (verdict.tied_with, verdict.beats_base, verdict.paired) == (["checkpoint-1"], False, False)


def test_unknown_noise_is_said_and_digits_tell_rows_apart(stored):
    verdict = compare(stored(own(loss=1.23458), own(loss=1.23457), own(loss=1.23456))).metrics["loss"]
    assert "scores best (1.23456; lower is better), against 1.23458 for the base, but the noise" in verdict.summary
    assert verdict.beats_base is None


def test_training_that_did_harm_is_said(stored):
    assert (
        "It is worse than the base" in compare(stored(answers(range(500)), answers(range(450)))).metrics["acc"].summary
    )


@pytest.mark.parametrize("other", [answers(range(520), prompt="new"), own(acc=0.52, acc_stderr=0.016)])
def test_samples_that_do_not_match_are_not_paired(stored, other):
    result = compare(stored(answers(range(500)), other))
    assert (codes(result.findings), result.metrics["acc"].beats_base) == (["not-paired"], False)


def test_losing_the_hard_samples_is_no_gain(stored):
    result = compare(stored(answers(range(500)), answers(range(500), 600), answers(range(510))))
    assert (result.metrics["acc"].best, codes(result.findings)) == ("checkpoint-2", ["samples-missing"])


def test_scores_that_the_command_rounded_are_ranked_by_their_samples(stored):
    verdict = compare(stored(None, *(answers(range(right)) | own(acc=0.5) for right in (496, 504)))).metrics["acc"]
    assert (verdict.best, verdict.tied_with) == ("checkpoint-2", [])


def test_equal_scores_and_missing_ones_are_said(stored):
    summary = compare(stored(None, own(acc=0.5), own(acc=0.5), own(f1=1))).metrics["acc"].summary
    assert summary == "Every row has the same score (0.5). There is no score for checkpoint-3."


def test_no_best_is_named_without_a_direction(stored):
    results = stored(None, own(length=5), own(length=9))
    assert compare(results).metrics["length"].best is None
    assert compare(results, higher_is_better="length").metrics["length"].best == "checkpoint-2"


def test_several_results_folders_are_compared_together(stored):
    folders = [stored(answers(range(500)), answers(range(510))), stored(None, answers(range(560)), folder="second")]
    verdict = compare(folders).metrics["acc"]
    assert (verdict.best, verdict.tied_with, verdict.beats_base) == ("second--checkpoint-1", [], True)


@pytest.mark.parametrize(
    "flags, words",
    [(["--metric", "f1"], "the metrics are: acc"),
     (["--lower-is-better", "acc", "--higher-is-better", "acc"], "keep one"),
     (["--target", "ac"], "no row has the metric ac"), (["--guard", "acc"], "--include-base"),
     (["--guard", "acc=much"], "not valid"), (["--target", "length"], "direction"), (["--pick"], "--target")],
)  # fmt: skip
def test_bad_flags_are_refused(stored, command, flags, words):
    flags = [*flags, "--target", "acc"] if "--guard" in flags else flags
    code, _, err = command("compare", stored(None, own(acc=1, length=2)), *flags)
    assert code == 2
    assert words in err


def test_the_verdict_says_where_the_best_is_worse_than_the_base(stored):
    """It broke 7 of 30 answers, and fixed none."""
    results = stored(two_tasks(5, 28, 30), *(two_tasks(10 + n, 27, 30) for n in range(5)), two_tasks(25, 21, 30))
    assert compare(results).metrics["new_acc"].worse_on == ["old_acc"]


@pytest.fixture
def guarded(stored):
    return stored(two_tasks(30, 90), two_tasks(70, 89), two_tasks(90, 70), two_tasks(69, 90))


@pytest.mark.parametrize(
    "guard, picked, excluded",
    [
        (None, 2, []),
        ("old_acc", 1, [2]),
        ("old_acc=0.01", 1, [2]),
        ("old_acc=0.005", 3, [1, 2]),
        ("old_acc=0.2", 2, []),
    ],
)
def test_the_pick_is_the_best_that_passes_the_guard(guarded, guard, picked, excluded):
    pick = compare(guarded, target="new_acc", guard=guard).pick
    assert (pick.name, [one.name for one in pick.excluded]) == (
        f"checkpoint-{picked}",
        [f"checkpoint-{n}" for n in excluded],
    )


def test_a_guard_says_how_large_a_drop_the_data_allow(guarded):
    [guard] = compare(guarded, target="new_acc", guard="old_acc=0").pick.guards
    assert guard.largest_drop == pytest.approx(1 - 0.05 ** (1 / 100))  # no answer of 100 was broken


def test_pick_prints_the_path_alone(guarded, command):
    path = guarded.parent / "run" / "checkpoint-1"
    assert command("compare", guarded, "--target", "new_acc", "--guard", "old_acc", "--pick")[:2] == (0, f"{path}\n")


@pytest.mark.parametrize("checkpoint", [two_tasks(90, 70), two_tasks(31, 90)])
def test_pick_prints_nothing_if_none_passes_or_beats_the_base(stored, command, checkpoint):
    results = stored(two_tasks(30, 90), checkpoint)
    assert command("compare", results, "--target", "new_acc", "--guard", "old_acc", "--pick")[:2] == (1, "")


def test_several_targets_are_averaged(guarded):
    decision = compare(guarded, target=["new_acc", "old_acc"]).decision
    assert [row.value for row in decision.verdict.rows.values()] == pytest.approx([0.6, 0.795, 0.8, 0.795])


def test_a_name_that_matches_several_metrics_pools_their_samples(stored):
    stored(answers(range(0), 10), answers(range(10), 10), answers(range(0), 10), evaluation="small")
    results = stored(answers(range(0), 90), answers(range(9), 90), answers(range(30), 90), evaluation="large")
    rows = compare(results, target="acc").decision.verdict.rows
    assert [row.value for row in rows.values()] == pytest.approx([0, 0.19, 0.3])


def test_many_metrics_give_one_sentence(stored):
    rows = [own(**{f"task{task}/acc": step / 10 for task in range(20)}) for step in range(3)]
    [sentence] = compare(stored(*rows)).sentences()
    assert sentence.startswith("20 metrics: checkpoint-2 is best or tied on 20")


@pytest.mark.parametrize(
    "second, code",
    [({}, "no-score"), ({"samples.jsonl": [[1]], **own(loss=0)}, "scores-unreadable"), (losses(), "cached-answers")],
)
def test_a_wrong_row_is_never_best_unless_it_is_accepted(stored, second, code):
    results = stored(None, losses(), second)
    with pytest.raises(MaterializeError, match=code) as refusal:
        compare(results)
    assert list(refusal.value.result.metrics["loss"].rows) == ["checkpoint-1"]
    assert [row.status for row in compare(results, accept=code).rows] == ["ok", "ok"]


@pytest.mark.parametrize(
    "files, fields", [(answers(range(500)), {}), (losses(), {"weights_id": "same"}), (own(loss=1.23456789), {})]
)
def test_equal_answers_or_equal_weights_are_no_sign_of_a_cache(stored, files, fields):
    assert not compare(stored(files, files, **fields)).findings


def test_strict_refuses_a_doubt_about_the_scores(stored, command):
    results = stored(None, own(acc=1, f1=None))
    assert [command("compare", results, *flags)[0] for flags in ([], ["--strict"])] == [0, 1]


def test_a_result_shows_as_a_table_in_a_notebook_with_its_names_as_text(stored):
    page = compare(stored(own(**{"<b>acc": 0.5}), own(**{"<b>acc": 0.7})))._repr_html_()
    assert "<tr><td>checkpoint-1</td><td>best</td><td>0.7</td></tr>" in page
    assert "<b>" not in page


def test_comparing_imports_no_torch_and_a_closed_pipe_is_no_error(stored):
    results = stored(own(**{f"{task}/acc": 1 for task in range(2000)}))
    script = "import sys; sys.modules['torch'] = None; from peft_materialize.cli.main import run; run()"
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, "compare", results, "--json"], **pipes) as process:
        assert process.stdout.read(1) == b"{"
        process.stdout.close()
        assert process.stderr.read() == b""
