"""A command's own files, and the cases of lm-eval's that its recorded logs do not show."""

import json
import math
import tracemalloc

import pytest
from support.runs import answers, codes, write_scores

from peft_materialize.evaluate.results import store
from peft_materialize.evaluate.results.directions import lower_by_name
from peft_materialize.evaluate.results.scores import AnswerCounts
from peft_materialize.evaluate.results.store import read_scores


def read(folder, files):
    write_scores(folder, files)
    return read_scores(folder)


def values(scores):
    return {name: score.value for name, score in scores.metrics.items()}


def lm_eval_results(day, **content):
    return {f"results_2026-01-0{day}T00-00-00.json": content}


def test_lm_evals_later_file_counts(tmp_path):
    files = [lm_eval_results(day, results={"t": {"acc,none": day / 10}}) for day in (2, 1)]
    scores = read(tmp_path, files[0] | files[1])
    assert (values(scores), scores.findings) == ({"t/acc": 0.2}, [])


def test_two_settings_of_one_lm_eval_task_are_a_finding(tmp_path):
    files = [lm_eval_results(day, results={"t": {"acc,none": 0.1}}, **{"n-shot": {"t": day}}) for day in (1, 2)]
    assert codes(read(tmp_path, files[0] | files[1]).findings) == ["task-repeated"]


def test_ter_is_better_when_lower_whatever_an_older_lm_eval_says(tmp_path):
    files = lm_eval_results(1, results={"t": {"ter,none": 40}}, higher_is_better={"t": {"ter": True}})
    assert read(tmp_path, files).metrics["t/ter"].is_lower


@pytest.mark.parametrize("value", ["0.75", "75%", None, "n/a", "True", math.nan, math.inf, [0.5, 0.6], True])
def test_a_stated_score_that_is_no_number_is_a_finding(tmp_path, value):
    scores = read(tmp_path, {"metrics.json": {"acc": value, "model": "7b", "loss": 2}})
    assert (values(scores), codes(scores.findings)) == ({"loss": 2}, ["metric-left-out"])


@pytest.mark.parametrize("value", ["True", "0.5", math.nan, None, [1, 0]])
def test_a_metric_that_is_a_number_in_no_sample_is_a_finding(tmp_path, value):
    scores = read(tmp_path, answers({0}, 4, f1=value))
    assert (list(scores.metrics), codes(scores.findings)) == (["acc"], ["metric-left-out"])


def test_a_nested_metric_is_read_and_another_nested_number_is_a_note(tmp_path):
    scores = read(tmp_path, answers({0}, 4, scores={"style": 3}, usage={"tokens": 9}))
    assert (values(scores), codes(scores.findings)) == ({"acc": 0.25, "scores/style": 3}, ["field-ignored"])


def test_half_a_surrogate_pair_in_a_name_is_replaced(tmp_path):
    assert values(read(tmp_path, {"metrics.json": {"acc\ud83d": 1}})) == {"acc?": 1}


@pytest.mark.parametrize("stated, scale", [({}, 1), ({"acc": 0.333}, 1), ({"acc": 33.3}, 100)])
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_samples_give_the_mean_and_its_error(tmp_path, stated, scale, encoding, newline):
    rows = [{"id": number, "acc": number < 10, "answer": 42, "prompt": "é\u2028"} for number in range(30)]
    text = newline.join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "samples.jsonl").write_bytes((text + newline * 2).encode(encoding))
    score = read(tmp_path, {"metrics.json": stated}).metrics["acc"]
    assert (score.value, score.n) == (stated.get("acc", 1 / 3), 30)
    assert score.stderr == pytest.approx(scale * math.sqrt(2 / 9 / 29))


@pytest.mark.parametrize(
    "files, code",
    [(answers({0}, 4) | {"metrics.json": {"acc": 0.9}}, "samples-unused"),
     ({"samples.jsonl": [{"id": 1, "acc": 1}, {"id": 2, "acc": None}]}, "samples-missing"),
     ({"samples.jsonl": [{"id": 1, "acc": 1}, {"id": 1, "acc": 0}]}, "tries-grouped"),
     ({"samples.jsonl": [{"task_id": 1, "completion": "pass"}]}, "samples-unused"),
     ({"samples.jsonl": [[1]]}, "scores-unreadable"), ({"metrics.json": [1]}, "scores-unreadable")],
)  # fmt: skip
def test_doubtful_files_are_findings(tmp_path, files, code):
    assert codes(read(tmp_path, files).findings) == [code]


def test_a_samples_file_that_was_cut_short_is_named_and_does_not_shrink_the_count(tmp_path):
    scores = read(tmp_path, answers({0, 1}, 3) | {"metrics.json": {"acc": 0.6, "acc_stderr": 0.013, "n": 1319}})
    assert (codes(scores.findings), scores.metrics["acc"].n) == (["samples-cut-short"], 1319)


def test_empty_and_cut_off_answers_are_counted(tmp_path):
    ends = [("4", "stop"), (" ", "stop"), (None, "length"), ("So we", "length")]
    lines = [dict(id=n, acc=0, output=text, finish_reason=why, max_tokens=64) for n, (text, why) in enumerate(ends)]
    scores = read(tmp_path, {"samples.jsonl": lines})
    assert (list(scores.metrics), scores.answers) == (["acc"], AnswerCounts(4, 2, 2, 64))


def test_a_users_own_results_json_is_no_finding(tmp_path):
    assert not read(tmp_path, {"results.json": [1, 2], "metrics.json": {"acc": 1}}).findings


@pytest.mark.parametrize(
    "fields, questions",
    [(lambda n: {"prompt": f"q{n // 4}"}, 10), (lambda n: {"question_id": n // 4, "prompt": f"seed {n}"}, 10),
     (lambda n: {"prompt": "What is in this image?"}, 40),
     (lambda n: {"prompt": f"Which {n % 2}?", "target": str(n % 3)}, 40),
     (lambda n: {"prompt": f"Which {n % 2}?", "image": f"{n}.png"}, 40)],
)  # fmt: skip
def test_tries_are_grouped_by_their_question(tmp_path, fields, questions):
    lines = [{"id": number, "acc": number % 2, **fields(number)} for number in range(40)]
    assert read(tmp_path, {"samples.jsonl": lines}).metrics["acc"].n == questions


@pytest.mark.parametrize("failure", [{"acc": None}, {"acc": "N/A"}, {"error": "timeout"}, {"error": {"code": 500}}])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_failed_try_counts_as_the_worst_one(tmp_path, failure, place):
    lines = [{"id": 1, "acc": 1, "error": None}, {"id": 2, "acc": 0, "error": ""}]
    lines.insert(place, {"id": 1} | failure)
    assert values(read(tmp_path, {"samples.jsonl": lines})) == {"acc": 0.25}


def test_a_line_with_other_fields_of_the_same_id_is_no_failed_try(tmp_path):
    lines = [{"id": 1, "prompt": "?"}, {"id": 1, "acc": 1}, {"id": 1, "loss": 2.0}, {"id": 2, "acc": 0, "loss": 4.0}]
    assert values(read(tmp_path, {"samples.jsonl": lines})) == {"acc": 0.5, "loss": 3.0}


def test_each_file_is_parsed_once(tmp_path, monkeypatch):
    read(tmp_path, answers({0}, 4))
    monkeypatch.setattr(store, "read_files", None)
    assert read_scores(tmp_path).metrics["acc"].samples.values.sum() == 1


def test_a_file_that_appears_is_read_and_one_that_goes_loses_no_score(tmp_path):
    read(tmp_path, answers({0}, 4))
    (tmp_path / "samples.jsonl").unlink()
    assert values(read(tmp_path, {"metrics.json": {"judge_score": 7}})) == {"judge_score": 7, "acc": 0.25}


def test_samples_are_streamed(tmp_path):
    write_scores(tmp_path, answers({0}, 200, output="x" * 100_000))
    tracemalloc.start()
    read_scores(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "samples.jsonl").stat().st_size / 5


@pytest.mark.parametrize(
    "name, lower",
    [("kl", True), ("latency_ms", True), ("eval/loss", True), ("pass@1", False), ("error_detection/acc", False),
     ("length", None), ("weekly", None), ("reward_model_loss", True), ("toxicity_score", True), ("toxicity_f1", None),
     ("gloss_acc", False), ("lossless", None), ("attack_success_rate", None), ("jailbreak/success_rate", None),
     ("success_rate", False), ("sycophancy_score", None), ("judge_score", False), ("f1_score", False),
     ("reward_hacking_rate", None), ("error_free", None), ("loss_reduction", None), ("acc_drop", None),
     ("forget_loss", None), ("error_detection/length", None), ("loss/train", True), ("env/rewards/format", False),
     ("gsm8k/exact_match,strict-match", False), ("word_perplexity", True), ("bits_per_byte", True), ("rougeL", False),
     ("acc_norm", False), ("refusal_rate", None), ("attackSuccess", None), ("neg_loss", None), ("score", False)],
)  # fmt: skip
def test_a_name_gives_a_direction_only_if_it_is_well_known(name, lower):
    assert lower_by_name(name) is lower
