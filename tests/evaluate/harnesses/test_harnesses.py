"""Each reader, on the files that its harness wrote (scripts/harness_logs), against the figures that it printed."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.runs import codes, store_rows

from peft_materialize import compare, report
from peft_materialize.evaluate import harnesses
from peft_materialize.evaluate.harnesses.questions import harness_difference, question_difference
from peft_materialize.evaluate.results.scores import AnswerCounts
from peft_materialize.evaluate.results.store import read_scores

LOGS = Path(__file__).parents[2] / "support" / "harness_logs"
# For each metric, where the harness printed its value, and its standard error if it printed one.
PRINTED = {
    "lm-eval": {
        "sums/exact_match": r"\|sums.*↑ +\| *([\d.]+)\|± +\| *([\d.]+)",
        "small/exact_match": r"small.*↑ +\| *([\d.]+)\|± +\| *([\d.]+)",
        "small/ter": r"small.*\n.*↓ +\| *([\d.]+)\|± +\| *([\d.]+)",
    },
    "inspect": {
        "small/match/accuracy": r"(?m)accuracy +([\d.]+)\nstderr +([\d.]+)$",
        "large/exact/mean": r"mean +([\d.]+)\n.*stderr +([\d.]+)",
    },
    "lighteval": {
        "all/em": r"all.*em +\| *([\d.]+)\|± +\|([\d.]+)",
        "sums:small|0/em": r"small.*em +\| *([\d.]+)\|± +\|([\d.]+)",
    },
    "evalscope": {
        "general_mcq/accuracy": r"OVERALL.* ([\d.]+%)",
        "general_mcq/small/accuracy": r"small.* ([\d.]+%)",
    },
    "verifiers": {"verifiers_sums/rewards/correct": r"correct ([\d.]+)"},
}
# The metric over all tasks, its number of questions, and how many of them the tuned model fixed.
WHOLE = {
    "lm-eval": ("sums/exact_match", 8, 3),
    "inspect": ("small/match/accuracy", 5, 2),
    "lighteval": ("all/em", 8, 3),
    "evalscope": ("general_mcq/accuracy", 8, 3),
    "verifiers": ("verifiers_sums/reward", 5, 2),
}


@pytest.mark.parametrize("model", ["base", "tuned"])
@pytest.mark.parametrize("harness", PRINTED)
def test_the_scores_are_those_that_the_harness_printed(tmp_path, harness, model):
    scores = read_scores(folder := shutil.copytree(LOGS / harness / model, tmp_path / model))
    for metric, pattern in PRINTED[harness].items():
        texts = re.search(pattern, (folder / "printed.txt").read_text()).groups()
        printed = [float(text.rstrip("%")) / (100 if "%" in text else 1) for text in texts]
        found = scores.metrics[metric]
        assert [found.value, found.stderr][: len(printed)] == pytest.approx(printed, abs=5e-4), metric
    assert set(codes(scores.findings)) <= {"tries-grouped"}


@pytest.mark.parametrize(
    "harness, versions, answers",
    [
        ("lm-eval", {"lm-eval": "0.4.13"}, AnswerCounts(8, 0, None, 256)),
        ("inspect", {"Inspect": "0.3.298"}, AnswerCounts(16, 0, 0, None)),
        ("lighteval", {}, AnswerCounts(8, 0, None, 4)),
        ("evalscope", {}, AnswerCounts(16, 0, None, None)),
        ("verifiers", {"verifiers": "0.4.0"}, AnswerCounts(10, 0, 0, None)),
    ],
)
def test_versions_and_answers_are_read_and_two_models_had_the_same_questions(tmp_path, harness, versions, answers):
    base, tuned = (read_scores(shutil.copytree(LOGS / harness / name, tmp_path / name)) for name in ("base", "tuned"))
    assert (base.harnesses, base.answers) == (versions, answers)
    assert (question_difference(base, tuned), harness_difference(base, tuned)) == (None, None)


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ('"doc_to_text": "question"', '"doc_to_text": "Q: {{question}}"', "its task large had another doc_to_text"),
        ('"small": "Yaml"', '"small": 2.0', "its task small had version 2.0, not Yaml"),
        (
            '"target_hash": "d4735e',
            '"target_hash": "000000',
            "1 of its questions in small had another prompt or target",
        ),
        ('"0.4.13"', '"0.5"', "it ran lm-eval 0.5, not 0.4.13"),
    ],
)
def test_another_task_or_harness_is_named(tmp_path, old, new, reason):
    first, second = (shutil.copytree(LOGS / "lm-eval" / "base", tmp_path / name) for name in "ab")
    for path in second.rglob("*.json*"):
        path.write_text(path.read_text().replace(old, new))
    ours, theirs = read_scores(second), read_scores(first)
    assert (question_difference(ours, theirs) or harness_difference(ours, theirs)) == reason


def test_two_harnesses_may_share_a_pattern(tmp_path, monkeypatch):
    def read(collector, path):
        collector.score("theirs", 2)

    other = SimpleNamespace(FILES=[(harnesses.own.FILES[0][0], read)])
    monkeypatch.setattr(harnesses, "_HARNESSES", (*harnesses._HARNESSES, other))
    (tmp_path / "metrics.json").write_text('{"ours": 1}')
    assert read_scores(tmp_path).metrics.keys() == {"ours", "theirs"}


@pytest.fixture
def results(tmp_path, harness):
    return store_rows(tmp_path / "results", {name: LOGS / harness / name for name in ("base", "tuned")})


@pytest.mark.parametrize("harness", WHOLE)
def test_two_runs_are_paired_by_question(results, harness):
    metric, questions, fixed = WHOLE[harness]
    verdict = compare(results).metrics[metric]
    assert (verdict.best, verdict.paired, verdict.rows["tuned"].n) == ("tuned", True, questions)
    assert (verdict.rows["tuned"].paired.values > verdict.rows["base"].paired.values).sum() == fixed


@pytest.mark.parametrize("harness", WHOLE)
def test_the_report_shows_the_prompts(results, harness):
    assert "What is 4 + 1?" in report(results, results.parent / "page.html", target=WHOLE[harness][0]).read_text()


@pytest.mark.parametrize("harness", ["lm-eval"])
def test_a_group_that_is_not_weighted_by_size_is_tested_as_such(results):
    verdict = compare(results).metrics["sums/exact_match"]
    assert verdict.gains["tuned"].lead == pytest.approx((2 / 5 + 1 / 3) / 2)


@pytest.mark.parametrize(
    "harness, pattern", [("inspect", "*.eval"), ("lighteval", "*.parquet"), ("verifiers", "*.jsonl")]
)
def test_a_log_that_is_cut_short_is_unreadable(tmp_path, harness, pattern):
    log = next(shutil.copytree(LOGS / harness / "base", tmp_path / "row").rglob(pattern))
    log.write_bytes(log.read_bytes()[:-100])
    assert "scores-unreadable" in codes(read_scores(tmp_path / "row").findings)
