import csv
import json
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.cases import PROGRAM, edit_json, read_json
from support.runs import Run, until

from peft_materialize import materialize
from peft_materialize.cache.entries import list_entries
from peft_materialize.cli.main import main
from peft_materialize.evaluate.metrics import read_metrics


@pytest.fixture
def run(warm):
    return Run(warm)


@pytest.fixture
def background(run):
    with ThreadPoolExecutor(1) as pool:
        yield lambda *flags: pool.submit(main, run.arguments(*flags))
        for hold in run.case.root.glob("hold-*"):
            hold.unlink()


def named(*steps):
    return [f"checkpoint-{step}" for step in steps]


def test_a_sweep_goes_in_step_order_and_ends_with_a_table(run, command):
    run.save(100, 9, 20)
    (run.folder / "checkpoint-9" / "chat_template.jinja").write_text("trained")
    mine = materialize(run.case.base, run.folder / "checkpoint-20")
    code, out, _ = command(*run.arguments("--include-base"))
    assert code == 0 and run.names() == ["base", *named(9, 20, 100)]
    assert run.seen()[0]["scale"] == [0] and "chat_template.jinja" in run.seen()[0]["files"]
    assert out.splitlines()[0].split() == ["step", "name", "status", "delta_kept", "eval/loss", "score"]
    rows = list(csv.DictReader((run.results / "sweep.csv").read_text().splitlines()))
    assert [float(row["score"]) for row in rows] == [0, 0.09, 0.2, 1] and 0.9 < float(rows[1]["delta_kept"]) < 1.1
    assert (run.results / "checkpoint-20" / "command.log").read_text() == "evaluated checkpoint-20\n"
    assert read_json(run.results / "checkpoint-20" / "merge_manifest.json") == mine.manifest
    assert [entry.path for entry in list_entries()] == [mine.path]  # it frees only what it made


def test_the_next_is_merged_during_an_evaluation_and_no_more(run, background):
    run.save(1, 2, 3, 4)
    hold = run.hook("hold-checkpoint-1")
    sweep = background()
    until(lambda: len(list_entries()) == 2)
    time.sleep(0.5)
    assert len(list_entries()) == 2 and run.names() == named(1)
    hold.unlink()
    assert sweep.result() == 0 and max(entry["on_disk"] for entry in run.seen()) <= 2 and not list_entries()


def test_a_second_run_redoes_only_what_failed_or_changed(run, command):
    run.save(1, 2, 3, 4, 5)
    (run.folder / "checkpoint-2" / "adapter_model.safetensors").write_bytes(b"cut")
    failing = run.hook("fail-checkpoint-3")
    assert command(*run.arguments())[0] == 1
    assert list(run.statuses().values()) == ["ok", "failed", "failed", "ok", "ok"] and not list_entries()
    assert "cut short" in read_json(run.results / "checkpoint-2" / "outcome.json")["error"]
    failing.unlink(), run.log.unlink(), run.save(2), shutil.rmtree(run.folder / "checkpoint-1")
    edit_json(run.folder / "checkpoint-4" / "adapter_config.json", lora_alpha=9)
    assert command(*run.arguments())[0] == 0 and run.names() == named(2, 3, 4)
    assert run.statuses() == dict.fromkeys(named(1, 2, 3, 4, 5), "ok")
    run.command = ["true"]
    rows = json.loads(command(*run.arguments("--last", "1", "--json"))[1])["checkpoints"]
    assert rows[-1]["command"] == ["true"] and rows[-1]["metrics"] == {}  # the old command's scores are not its own
    assert list(run.results.glob(".previous/checkpoint-5-*/metrics.json"))


@pytest.mark.parametrize(
    "flags, steps",
    [(["--steps", "10,30-40"], [10, 30, 40]), (["--steps", "0-99:20"], [20, 40]), (["--every", "2"], [20, 40]),
     (["--last", "2"], [40, 50]), (["--last"], [50]), (["--steps", "10-40", "--every", "2", "--last", "1"], [40])],
)  # fmt: skip
def test_selection(run, command, flags, steps):
    run.save(10, 20, 30, 40, 50, prefix="global_step_")
    assert command(*run.arguments(*flags, "--dry-run"))[1].split() == [
        str(run.folder / f"global_step_{n}") for n in steps
    ]


@pytest.mark.parametrize(
    "flags, words",
    [(["--steps", "7"], "no step 7"), (["--every", "0"], "at least 1"), (["--base", "/gone"], "no such file"),
     (["--watch", "--last"], "no meaning"), (["--jobs", "3"], "lists 2"), (["--num-gpus", "1"], "--executor ray"),
     (["--verify", "--prompts", "/gone"], "/gone"), (["--dry-run", "--base", "/gone"], "no such file")],
)  # fmt: skip
def test_bad_flags_are_refused_before_any_work(run, command, monkeypatch, flags, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    code, _, err = command(*run.save(1).arguments(*flags))
    assert code == 2 and words in err and not run.results.exists()


def test_a_folder_that_no_sweep_wrote_is_left_alone(run, command):
    (run.results / "checkpoint-1").mkdir(parents=True)
    (run.results / "checkpoint-1" / "notes").write_text("mine")
    assert command(*run.save(1, 2).arguments())[0] == 1
    assert run.names() == named(2) and (run.results / "checkpoint-1" / "notes").exists()


@pytest.mark.parametrize("name", ["sweep.csv", "sweep.json"])
def test_a_users_own_table_is_never_replaced(run, command, name):
    run.results.mkdir()
    (run.results / name).write_text('{"mine": 1}')
    code, _, err = command(*run.save(1).arguments())
    assert code == 2 and name in err and (run.results / name).read_text() == '{"mine": 1}' and not run.names()


def test_results_do_not_go_into_the_base(run, command):
    run.results = run.case.base
    assert command(*run.save(1).arguments())[0] == 2 and not run.names()


def test_a_mistyped_flag_does_not_cost_finished_evaluations(run, command):
    assert [command(*run.save(1).arguments(*flags))[0] for flags in ([], ["--lora-alpha", "99"], [])] == [0, 1, 0]
    assert run.names() == named(1) and run.statuses() == {"checkpoint-1": "ok"}
    assert read_json(run.results / "checkpoint-1" / "metrics.json")["score"] == 0.01


def test_a_resumed_sweep_makes_the_logit_check_that_it_is_asked_for(run, command):
    run.save(1)
    runs = ([], ["--verify"], ["--verify", "--tolerance", "0"], ["--verify"])
    assert [command(*run.arguments(*flags))[0] for flags in runs] == [0, 0, 1, 0]
    assert run.names() == named(1) and not list_entries()


def test_rows_that_cannot_be_compared_are_warned_of(run, command):
    assert "mixes" not in command(*run.save(1, 2).arguments("--include-base"))[2]
    assert "mixes bases or merge options" in command(*run.arguments("--last", "--scale", "0.5"))[2]
    run.command = ["true"]
    assert "mixes commands" in command(*run.arguments("--last"))[2]
    command("report", run.results, "--output", run.case.root / "page.html")
    assert "mixes commands" in (run.case.root / "page.html").read_text()


def test_watching_a_folder_that_never_appears_is_no_success(run, command):
    code, _, err = command(*run.arguments("--watch", "--idle-timeout", "0.1s"))
    assert code == 2 and f"{run.folder}: no such folder" in err


def test_min_delta_kept_fails_a_checkpoint(run, command):
    assert command(*run.save(1).arguments("--scale", "1e-4", "--min-delta-kept", "0.5"))[0] == 1
    assert run.names() == [] and run.statuses() == {"checkpoint-1": "failed"}


def test_jobs_get_one_gpu_each(run, background, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    holds = [run.save(1, 2, 3).hook(f"hold-{name}") for name in named(1, 2)]
    sweep = background("--jobs", "2")
    until(lambda: len(run.seen()) == 2)
    holds[1].unlink()
    until(lambda: len(run.seen()) == 3)
    holds[0].unlink()
    assert sweep.result() == 0
    assert {entry["name"]: entry["gpu"] for entry in run.seen()} == dict(zip(named(1, 2, 3), "466", strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_ends_its_command_and_resumes_without_leaking(run, command, number):
    hold = run.save(1, 2, 3).hook("hold-checkpoint-2")
    with subprocess.Popen([*PROGRAM, *run.arguments()]) as process:
        until(
            lambda: (
                len(run.seen()) == 2
                and len(list_entries()) == 2
                and (run.results / "checkpoint-3" / "merge_manifest.json").exists()
            )
        )
        process.send_signal(number)
    assert process.returncode == (130 if number == signal.SIGINT else -9)
    pid = run.seen()[1]["pid"]
    until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
    hold.unlink()
    assert command(*run.arguments())[0] == 0 and run.names() == named(1, 2, 2, 3) and not list_entries()


@pytest.mark.slow
def test_watch_takes_only_finished_checkpoints_and_skips_deleted_ones(run, background):
    def finish(step):
        (run.folder / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps({"max_steps": 5}))

    hold = run.hook("hold-checkpoint-1")
    sweep = background("--watch")
    run.save(1)
    time.sleep(2.5)
    assert run.names() == []  # its tokenizer and trainer state are still to come
    (run.folder / "checkpoint-1" / "chat_template.jinja").write_text("late")
    for step in (1, 2, 3, 4):
        finish(step if step == 1 else run.save(step) and step)
    until(lambda: len(list_entries()) == 2)
    shutil.rmtree(run.folder / "checkpoint-3")
    hold.unlink()
    run.save(5), finish(5)
    assert sweep.result(60) == 0 and run.names() == named(1, 2, 4, 5)
    assert "chat_template.jinja" in run.seen()[0]["files"]


@pytest.mark.slow
def test_watch_follows_verls_marker_and_stops_when_idle(run, background):
    run.save(1, 2, prefix="global_step_")
    (run.folder / "latest_checkpointed_iteration.txt").write_text("1")
    assert background("--watch", "--idle-timeout", "2s").result(60) == 0 and run.names() == ["global_step_1"]


def test_lm_evals_latest_file_gives_the_metrics_and_their_direction(tmp_path):
    (tmp_path / "model").mkdir()
    for day, score in (("02", 0.7), ("01", 0.1)):
        task = {
            "alias": "t",
            "sample_len": 9,
            "acc,none": score,
            "acc_stderr,none": 0.01,
            "cost,strict": 2,
            "f1,none": "N/A",
        }
        content = {"results": {"t": task}, "higher_is_better": {"t": {"acc": True, "cost": False}}}
        (tmp_path / "model" / f"results_2026-01-{day}T00-00-00.json").write_text(json.dumps(content))
    (tmp_path / "metrics.json").write_text('{"loss": 1.5, "bad": NaN, "done": true}')
    assert read_metrics(tmp_path) == (
        {"loss": 1.5, "t/acc": 0.7, "t/cost,strict": 2},
        ["loss", "t/cost,strict"],
        ["bad is nan, and was left out"],
    )


def test_a_number_in_quotes_is_named(tmp_path):
    (tmp_path / "metrics.json").write_text('{"acc": "0.75", "f1": "75%", "model": "7b", "loss": 2}')
    metrics, _, warnings = read_metrics(tmp_path)
    assert metrics == {"loss": 2} and len(warnings) == 2
    assert "acc is the text '0.75'" in warnings[0] and "f1 is the text '75%'" in warnings[1]


def test_no_metric_is_lost_in_silence(run, command):
    files = {"a": '{"acc": 0.1}', "b": '{"acc": 0.9}', "c": "{", ".": '{"step": 7}'}
    for name, text in files.items():
        (run.case.root / "scores" / name).mkdir(parents=True, exist_ok=True)
        (run.case.root / "scores" / name / "metrics.json").write_text(text)
    run.command = ["cp", "-R", f"{run.case.root}/scores/.", "{results}"]
    _, out, err = command(*run.save(1).arguments())
    assert [line.split()[4:] for line in out.splitlines()] == [["a/acc", "b/acc", "metrics/step"], ["0.1", "0.9", "7"]]
    assert "c/metrics.json is not valid JSON" in err
