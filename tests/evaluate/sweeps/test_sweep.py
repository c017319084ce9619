import csv
import json
import shutil
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cases import PROGRAM, edit_json, lora, read_json, weights
from support.runs import is_gone, until
from support.tiny_models import save_adapter

from peft_materialize import materialize
from peft_materialize.evaluate.results import outcome
from peft_materialize.merge.cache.entries import list_entries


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
    assert list(run.results.glob(".attempts/checkpoint-5/*/metrics.json"))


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
     (["--watch", "--last"], "no meaning"), (["--jobs", "3"], "lists 2"), (["--num-gpus", "3"], "needs 3"),
     (["--race"], "--target"), (["--depends", "/gone"], "/gone"), (["--evaluation", "a/b"], "not valid"),
     (["--serve", "--jobs", "2", "--vllm-args", "-tp 2"], "each job gets 1"),
     (["--scale", "1", "--scales", "2"], "one of them"), (["--adapter", "/gone"], "no such file"),
     (["--report-to", "mlflow"], "tensorboard, wandb"),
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


def test_strict_sees_the_warnings_of_a_finished_row(run, command):
    (run.save(1).folder / "checkpoint-1" / "mystery.cfg").write_text("unknown")
    assert [command(*run.arguments(*flags))[0] for flags in ([], ["--strict"], [])] == [0, 1, 0]
    assert run.names() == named(1)


def test_watching_a_folder_that_never_appears_is_no_success(run, command):
    code, _, err = command(*run.arguments("--watch", "--idle-timeout", "0.1s"))
    assert code == 2 and f"{run.folder}: no such folder" in err


def test_a_command_that_fails_on_an_unfilled_placeholder_is_told_why(run, command):
    run.command = ["false", "{url}/completions"]
    assert "Only --serve and --url fill in {url}" in command(*run.save(1).arguments())[2]


def test_min_delta_kept_fails_a_checkpoint(run, command):
    assert (
        command(*run.save(1).arguments("--scale", "1e-4", "--rounding", "nearest", "--min-delta-kept", "0.5"))[0] == 1
    )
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
    until(lambda: is_gone(pid))
    hold.unlink()
    assert command(*run.arguments())[0] == 0 and run.names() == named(1, 2, 2, 3) and not list_entries()


def test_score_files_in_subfolders_get_columns_of_their_own(run, command):
    files = {"a": '{"acc": 0.1}', "b": '{"acc": 0.9}', ".": '{"step": 7}'}
    for name, text in files.items():
        (run.case.root / "scores" / name).mkdir(parents=True, exist_ok=True)
        (run.case.root / "scores" / name / "metrics.json").write_text(text)
    run.command = ["cp", "-R", f"{run.case.root}/scores/.", "{results}"]
    out = command(*run.save(1).arguments())[1]
    assert [line.split()[4:] for line in out.splitlines()] == [["a/acc", "b/acc", "metrics/step"], ["0.1", "0.9", "7"]]


def test_a_first_stage_keeps_scale_1_and_is_in_the_base_row(run, command):
    one, stage = run.save(1).case, run.case.root / "sft"
    save_adapter(one.load(), lora(target_modules=["q_proj", "down_proj"]), stage)
    run.command = ["cp", "-R", "{model}", "{results}/model"]
    assert command(*run.arguments("--adapter", stage, "--scale", "0.5", "--include-base"))[0] == 0
    expected = {
        "base": materialize(one.base, stage),
        "checkpoint-1": materialize(one.base, [stage, run.folder / "checkpoint-1"], scale=[1, 0.5]),
    }
    for name, merge in expected.items():
        torch.testing.assert_close(weights(run.results / name / "model"), weights(merge.path), rtol=0, atol=0)
    edit_json(stage / "adapter_config.json", lora_alpha=3)
    assert "done earlier" not in command(*run.arguments("--adapter", stage, "--scale", "0.5", "--include-base"))[2]


def test_several_runs_at_several_scales_share_a_table(run, command):
    other = shutil.copytree(run.save(1, 2).folder, run.case.root / "other")
    code, _, err = command(*run.arguments("--checkpoints", other, "--scales", "1,0.5", "--include-base"))
    rows = [f"{name}--{step}@{scale}" for name in ("other", "run") for step in named(1, 2) for scale in ("0.5", "1")]
    assert code == 0 and list(run.statuses()) == ["base", *rows] and "mixes" not in err and not list_entries()
    assert all(entry["scale"] == [float(entry["name"].partition("@")[2] or 0)] for entry in run.seen())
    assert "run--checkpoint-2@0.5: ok, eval/loss 4.98, score 0.02" in err


def test_runs_of_one_name_are_told_apart_by_their_parents(run, command):
    other = shutil.copytree(run.save(1).folder, run.case.root / "lr2" / "run")
    command(*run.arguments("--checkpoints", other))
    assert run.names() == [f"{run.case.root.name}-run--checkpoint-1", "lr2-run--checkpoint-1"]


def test_torchtunes_epochs_are_swept(run, command):
    assert command(*run.save(0, 1, 10, prefix="epoch_").arguments())[0] == 0
    assert run.names() == ["epoch_0", "epoch_1", "epoch_10"]


def test_mlxs_numbered_files_are_swept_each_with_its_own_weights(run, command):
    run.folder.mkdir()
    (run.folder / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 4, "scale": 2.0}}))
    keys = {
        key.removeprefix("base_model.model.").lower().removesuffix(".weight"): values.T.contiguous()
        for key, values in load_file(run.case.adapter_file).items()
    }
    for name, factor in {"0000100_adapters": 1, "0000200_adapters": 2, "adapters": 3}.items():
        save_file({key: values * factor for key, values in keys.items()}, run.folder / f"{name}.safetensors")
    run.command = ["cp", "-R", "{model}", "{results}/model"]
    assert command(*run.arguments("--watch", "--idle-timeout", "1s", "--strict", "--accept", "nothing-scored"))[0] == 0
    for name, scale in {"0000100_adapters": 1, "0000200_adapters": 4}.items():
        expected = materialize(run.case.base, run.case.adapter, scale=scale)
        torch.testing.assert_close(weights(run.results / name / "model"), weights(expected.path), rtol=0, atol=0)


def test_what_verl_leaves_of_a_deleted_checkpoint_costs_no_score(run, command):
    command(*run.save(1, 2, prefix="global_step_").arguments("--steps", "1"))
    for folder in list(run.folder.iterdir()):
        shutil.rmtree(folder), folder.mkdir(), (folder / "data.pt").touch()
    assert command(*run.arguments())[0] == 0 and list(run.statuses().values()) == ["ok", "skipped"]


def test_a_command_that_leaves_no_scores_is_warned_of(run, command):
    run.command = ["true"]
    code, _, err = command(*run.save(1).arguments())
    assert code == 0 and "warning: checkpoint-1: the command left no scores" in err


@pytest.mark.parametrize("again", ["true", 'mkdir "$0"; echo "{\\"acc\\": 1}" > "$0/metrics.json"'])
def test_the_command_may_remove_its_results_folder(run, command, again):
    run.command = ["sh", "-c", f'echo before; rm -r "$0"; {again}; echo after', "{results}"]
    assert command(*run.save(1, 2).arguments())[0] == 0 and run.statuses() == dict.fromkeys(named(1, 2), "ok")
    assert (run.results / "checkpoint-1" / "command.log").read_text() == "before\nafter\n"
    assert (run.results / "checkpoint-1" / "merge_manifest.json").exists()


@pytest.mark.parametrize("edit", [lambda data: b"\xef\xbb\xbf" + data.replace(b",", b";"), lambda data: data + b"mine"])
def test_a_table_that_was_saved_again_is_kept_and_the_sweep_goes_on(run, background, command, edit):
    hold = run.save(1, 2).hook("hold-checkpoint-2")
    sweep, table = background(), run.results / "sweep.csv"
    until((run.results / "sweep.json").exists)
    table.write_bytes(first := edit(table.read_bytes()))
    hold.unlink()
    assert sweep.result() == 0 and len(table.read_text().splitlines()) == 3
    table.write_bytes(second := edit(table.read_bytes()))
    code, _, err = command(*run.arguments())
    assert code == 0 and "kept as sweep-edited-" in err
    assert [path.read_bytes() for path in sorted(run.results.glob("sweep-edited-*"))] == [first, second]


def test_two_sweeps_share_the_work_and_each_reports_all_of_it(run, background):
    holds = [run.save(1, 2, 3, 4, 5).hook(f"hold-{name}") for name in named(1, 3)]
    run.hook("fail-checkpoint-1")
    first = background()
    until((run.results / "checkpoint-2" / "merge_manifest.json").exists)
    second = background()
    until(lambda: len(run.seen()) == 2)
    assert run.names() == named(1, 3)
    for hold in holds:
        hold.unlink()
    assert (first.result(), second.result()) == (1, 1) and sorted(run.names()) == named(1, 2, 3, 4, 5)
    assert list(run.statuses().values()) == ["failed", *["ok"] * 4] and not list(run.results.glob("sweep-edited-*"))


def test_a_rerun_reads_each_record_a_fixed_number_of_times(run, command, monkeypatch):
    read, reads = outcome.read_object, []
    monkeypatch.setattr(outcome, "read_object", lambda path: reads.append(path.parent.name) or read(path))
    run.command, counts = ["true"], []
    for steps in (range(1, 3), range(3, 9)):
        command(*run.save(*steps).arguments())
        reads.clear()
        command(*run.arguments())
        counts.append(reads.count("checkpoint-1"))
    assert counts[0] == counts[1] > 0
