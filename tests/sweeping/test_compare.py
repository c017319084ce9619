import csv
import json
import shutil
import subprocess

import pytest
from support.cases import PROGRAM, lora, read_json
from support.lm_eval_tasks import write_tasks
from support.runs import Run, answers
from support.smol import load, smol_folder
from support.tiny_models import save_adapter
from support.vllm_env import vllm_environ


@pytest.fixture
def swept(run, command):
    """swept(base, *checkpoints) sweeps a command that leaves these files, and gives its stderr."""

    def sweep(base, *checkpoints, flags=()):
        run.leaving({f"checkpoint-{step}": files for step, files in enumerate(checkpoints, 1)} | {"base": base or {}})
        run.save(*range(1, len(checkpoints) + 1))
        code, _, err = command(*run.arguments(*flags, *["--include-base"] * bool(base)))
        assert code == 0
        return err

    return sweep


@pytest.fixture
def verdicts(run, command):
    return lambda *flags: json.loads(command("compare", run.results, "--json", *flags)[1])["metrics"]


def own(**metrics):
    return {"metrics.json": metrics}


def test_compare_and_the_sweep_say_the_same_sentence(run, swept, verdicts, command):
    err = swept(answers(range(500)), answers(range(505)), answers(range(540)), answers(range(3, 541)))
    sentence = (
        "acc: checkpoint-2 is best (0.54 ± 0.016; higher is better), tied with checkpoint-3. "
        "It beats the base (0.5 ± 0.016).\n"
    )
    assert sentence in err and command("compare", run.results)[1].startswith(sentence)
    found = verdicts()["acc"]
    assert [found[key] for key in ("best", "tied_with", "beats_base", "paired")] == [
        "checkpoint-2",
        ["checkpoint-3"],
        True,
        True,
    ]
    assert found["rows"][2] == {
        "name": "checkpoint-2",
        "value": 0.54,
        "stderr": pytest.approx(0.01577, abs=1e-5),
        "n": 1000,
    }
    row = next(csv.DictReader((run.results / "sweep.csv").read_text().splitlines()))
    assert row["acc_n"] == "1000" and row["acc_stderr"].startswith("0.0158")


def test_one_answer_in_100_is_no_lead(swept, verdicts):
    err = swept(*(own(acc=acc, acc_stderr=0.048, n=100) for acc in (0.6, 0.61, 0.62)))
    assert list(verdicts()) == ["acc"] and "tied with checkpoint-1. It cannot be told from the base" in err
    assert verdicts()["acc"]["beats_base"] is False and verdicts()["acc"]["paired"] is False


def test_unknown_noise_is_said_and_digits_tell_rows_apart(swept, verdicts):
    err = swept(own(loss=1.23458), own(loss=1.23457), own(loss=1.23456))
    assert "checkpoint-2 scores best (1.23456; lower is better), against 1.23458" in err and "noise is unknown" in err
    assert verdicts()["loss"]["beats_base"] is None and verdicts()["loss"]["tied_with"] == ["checkpoint-1"]


def test_training_that_did_harm_is_said(swept, verdicts):
    assert "It is worse than the base" in swept(answers(range(500)), answers(range(450)))
    assert verdicts()["acc"]["beats_base"] is False


@pytest.mark.parametrize(
    "other, words",
    [(answers(range(520), 999), "other sample ids"), (answers(range(520), prompt="new"), "other prompts"),
     (own(acc=0.52, acc_stderr=0.016), "only one of them has samples")],
)  # fmt: skip
def test_samples_that_do_not_match_are_not_paired(swept, verdicts, other, words):
    assert words in swept(answers(range(500)), other)
    assert (verdicts()["acc"]["paired"], verdicts()["acc"]["beats_base"]) == (False, False)


def test_losing_the_hard_samples_is_no_gain(swept, verdicts):
    assert "It was scored on other samples than base." in swept(answers(range(500)), answers(range(500), 600))
    assert verdicts()["acc"]["beats_base"] is False


def test_scores_that_the_command_rounded_are_ranked_by_their_samples(swept, verdicts):
    swept(None, *(answers(range(right)) | own(acc=0.5) for right in (496, 504)))
    assert (verdicts()["acc"]["best"], verdicts()["acc"]["tied_with"]) == ("checkpoint-2", [])


def test_equal_scores_and_missing_ones_are_said(swept):
    err = swept(None, own(acc=0.5), own(acc=0.5), own(f1=1))
    assert "acc: Every row has the same score (0.5). There is no score for checkpoint-3.\n" in err


def test_a_direction_is_asked_for_and_a_sweep_remembers_it(run, swept, verdicts, command):
    scores = None, own(length=5, kl=2), own(length=9, kl=1)
    assert "Pass --higher-is-better length or" in swept(*scores) and verdicts()["length"]["best"] is None
    assert verdicts("--higher-is-better", "length")["length"]["best"] == "checkpoint-2"
    assert "done earlier" in swept(*scores, flags=["--lower-is-better", "length", "--higher-is-better", "kl"])
    assert [one["best"] for one in verdicts().values()] == ["checkpoint-1"] * 2
    assert "no row has the metric lenght" in command("compare", run.results, "--lower-is-better", "lenght")[2]


def test_several_results_folders_are_compared_together(run, swept, verdicts):
    swept(answers(range(500)), answers(range(510)))
    first, run.results = run.results, run.case.root / "second"
    swept(None, answers(range(560)))
    found = verdicts(first, "--metric", "acc")["acc"]
    assert (found["best"], found["tied_with"], found["beats_base"]) == ("second--checkpoint-1", [], True)


def test_bad_input_is_refused(run, swept, command):
    swept(None, own(acc=1))
    for arguments, words in [
        ([run.results, "--metric", "f1"], "the metrics are: acc"),
        ([run.folder], "holds no sweep's results"),
        ([run.results, "--lower-is-better", "acc", "--higher-is-better", "acc"], "keep one"),
    ]:
        code, _, err = command("compare", *arguments)
        assert code == 2 and words in err
    (run.results / "checkpoint-1" / "outcome.json").write_text("{")
    assert "delete that folder" in command("compare", run.results)[2]


def test_an_older_sweeps_errors_are_read_from_its_files_without_evaluating_again(run, swept, verdicts):
    scores = answers(range(500)), answers(range(520))
    swept(*scores)
    expected = verdicts()
    for path in run.results.glob("*/outcome.json"):
        old = {key: value for key, value in read_json(path).items() if key not in ("stderr", "n", "higher_is_better")}
        path.write_text(json.dumps(old | {"metrics": {}}))
    assert verdicts() == expected and swept(*scores).count("done earlier, acc 0.5") == 2


@pytest.mark.slow
def test_real_lm_evals_samples_are_paired_for_every_kind_of_task(case, command):
    one = case(vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{smol_folder()}/{name}", one.base)
    run = Run(one)
    save_adapter(load(one.base), lora(target_modules=["v_proj", "down_proj"]), run.folder / "checkpoint-1", 0.3)
    run.command = write_tasks(one.root / "tasks")
    env = vllm_environ(HF_DATASETS_CACHE=str(one.root / "datasets"))
    done = subprocess.run([*PROGRAM, *run.arguments("--include-base")], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    found = json.loads(command("compare", run.results, "--json")[1])["metrics"]
    assert len(found) == 9 and all(verdict["paired"] for verdict in found.values())
    assert [found[name]["rows"][0]["n"] for name in ("colours/acc", "say/exact_match,word")] == [48, 24]
    stated = read_json(next(run.results.glob("base/*/results_*.json")))["results"]
    assert found["plain/acc"]["rows"][0]["stderr"] == stated["plain"]["acc_stderr,none"]
    assert command("report", run.results, "--output", page := one.root / "page.html")[0] == 0
    assert "Please: Question" in page.read_text()
