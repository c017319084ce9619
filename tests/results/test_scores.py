import json
import math

import pytest
from support.runs import answers, write_scores

from peft_materialize.results.directions import lower_by_name
from peft_materialize.results.readers.metrics import read_scores


def test_lm_evals_latest_file_gives_the_metrics_their_noise_and_their_direction(tmp_path):
    (tmp_path / "model").mkdir()
    for day, score in (("02", 0.7), ("01", 0.1)):
        task = {"alias": "t", "sample_len": 9, "acc,none": score, "acc_stderr,none": score / 10, "cost,strict": 2}
        content = {"results": {"t": task | {"f1,none": "N/A"}}, "higher_is_better": {"t": {"acc": True, "cost": False}}}
        (tmp_path / "model" / f"results_2026-01-{day}T00-00-00.json").write_text(json.dumps(content))
    (tmp_path / "metrics.json").write_text('{"loss": 1.5, "bad": NaN, "done": true}')
    assert read_scores(tmp_path).for_record() == {
        "metrics": {"loss": 1.5, "t/acc": 0.7, "t/cost,strict": 2},
        "stderr": {"t/acc": pytest.approx(0.07)},
        "n": {"t/acc": 9, "t/cost,strict": 9},
        "lower_is_better": ["loss", "t/cost,strict"],
        "higher_is_better": ["t/acc"],
        "warnings": ["bad is nan, and was left out"],
    }


@pytest.mark.parametrize("folder, shots", [("five", 0), ("model", 5)])
def test_two_settings_of_one_lm_eval_task_are_warned_of(tmp_path, folder, shots):
    for day, place, count in ((1, "model", 0), (2, folder, shots)):
        (tmp_path / place).mkdir(exist_ok=True)
        content = {"results": {"t": {"acc,none": day / 10}}, "n-shot": {"t": count}}
        write_scores(tmp_path / place, {f"results_2026-01-0{day}T00-00-00.json": content})
    scores = read_scores(tmp_path)
    assert scores.metrics == {"t/acc": 0.2} and "01T00-00-00.json has t as the later" in scores.warnings[0]


@pytest.mark.parametrize(
    "value, words", [("0.75", "the text '0.75'"), ("75%", "the text"), (None, "null"), ("n/a", "'n/a'")]
)
def test_a_score_that_is_no_number_is_named(tmp_path, value, words):
    write_scores(tmp_path, {"metrics.json": {"acc": value, "model": "7b", "loss": 2}})
    scores = read_scores(tmp_path)
    assert scores.metrics == {"loss": 2} and len(scores.warnings) == 1 and f"acc is {words}" in scores.warnings[0]


@pytest.mark.parametrize("stated, scale", [({}, 1), ({"acc": 0.333}, 1), ({"acc": 33.3}, 100)])
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_samples_give_the_mean_and_its_error(tmp_path, stated, scale, encoding, newline):
    rows = [{"id": number, "acc": number < 10, "answer": 42, "prompt": "é\u2028"} for number in range(30)]
    text = newline.join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "samples.jsonl").write_bytes((text + newline * 2).encode(encoding))
    write_scores(tmp_path, {"metrics.json": stated})
    scores = read_scores(tmp_path)
    assert scores.metrics == (stated or {"acc": 1 / 3}) and scores.n == {"acc": 30} and not scores.warnings
    assert scores.stderr["acc"] == pytest.approx(scale * math.sqrt(2 / 9 / 29))


@pytest.mark.parametrize(
    "files, words, counts",
    [(answers({0}, 4) | {"metrics.json": {"acc": 0.9}}, "Those samples were not used", {}),
     ({"samples.jsonl": [{"id": 1, "acc": 1}, {"id": 2, "acc": None}]}, "only 1 of 2 lines", {"acc": 1}),
     ({"samples.jsonl": [{"id": 1, "acc": 1}, {"id": 1, "acc": 0}]}, "repeated", {"acc": 1}),
     ({"samples.jsonl": [{"id": 1, "acc": "0.5", "f1": 1}]}, "acc is text on every line", {"f1": 1}),
     ({"samples.jsonl": [{"acc": 1}]}, "line 1, has no id", {}), ({"samples.jsonl": [[1]]}, "not a JSON object", {})],
)  # fmt: skip
def test_doubtful_samples_are_warned_of(tmp_path, files, words, counts):
    write_scores(tmp_path, files)
    scores = read_scores(tmp_path)
    assert words in scores.warnings[0] and scores.n == counts


@pytest.mark.parametrize(
    "name, lower",
    [("kl", True), ("latency_ms", True), ("eval/loss", True), ("pass@1", False), ("error_detection/acc", False),
     ("length", None), ("weekly", None), ("reward_model_loss", True), ("toxicity_score", True), ("toxicity_f1", None),
     ("gloss_acc", False), ("lossless", None)],
)  # fmt: skip
def test_a_name_gives_a_direction_only_if_it_is_well_known(name, lower):
    assert lower_by_name(name) is lower
