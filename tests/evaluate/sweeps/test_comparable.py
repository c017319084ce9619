"""Rows that earlier sweeps left in the table do not pass for comparable, or for current."""

import json
import shutil

from support.cases import edit_json, edit_tensors, lora, read_json
from support.runs import answers, codes
from support.tiny_models import save_adapter

GAIN = {"base": answers(range(500)), "checkpoint-1": answers(range(560))}


def verdict(command, run):
    return json.loads(command("compare", run.results, "--json")[1])["metrics"]["acc"]


def test_a_base_row_without_the_first_stage_is_not_beaten(run, command):
    save_adapter(run.case.load(), lora(target_modules=["down_proj"]), stage := run.case.root / "sft")
    assert "It beats the base" in command(*run.save(1).leaving(GAIN).arguments("--include-base"))[2]
    err = command(*run.arguments("--adapter", stage))[2]
    assert "[row-outdated]" in err and verdict(command, run)["beats_base"] is None
    err = command(*run.arguments("--adapter", stage, "--include-base"))[2]
    assert "[row-outdated]" not in err and verdict(command, run)["beats_base"] is True


def test_another_scale_is_still_compared_with_the_base_row(run, command):
    command(*run.save(1).leaving(GAIN).arguments("--include-base"))
    assert "It beats the base" in command(*run.arguments("--scale", "0.5"))[2]


def test_a_checkpoint_under_two_names_is_not_tied_with_itself(run, command):
    command(*run.save(1).leaving(GAIN | {"checkpoint-1@1": GAIN["checkpoint-1"]}).arguments())
    assert command(*run.arguments("--scales", "1"))[0] == 0
    assert list(run.statuses()) == ["checkpoint-1", "checkpoint-1@1"]
    assert [verdict(command, run)[key] for key in ("best", "tied_with")] == ["checkpoint-1@1", []]


def test_a_rows_folder_may_be_copied_or_renamed(run, command):
    command(*run.save(1).leaving(GAIN).arguments("--include-base"))
    expected = verdict(command, run)
    copy = shutil.copytree(run.results / "checkpoint-1", run.results / "checkpoint-1 copy")
    edit_json(copy / "outcome.json", metrics={"acc": 0.9})
    (run.results / "base").rename(run.results / "untrained")
    assert verdict(command, run) == expected and expected["paired"] and expected["beats_base"]


def test_a_run_that_was_moved_is_the_same_run(run, command):
    command(*run.save(1).arguments())
    run.folder = run.folder.rename(run.case.root / "moved")
    assert "mixes" not in command(*run.save(2).arguments())[2] and run.names() == ["checkpoint-1", "checkpoint-2"]
    assert read_json(run.results / "checkpoint-1" / "outcome.json")["moved_to"] == str(run.folder / "checkpoint-1")


def test_a_checkpoint_that_was_saved_again_is_not_best_until_it_is_swept_again(run, command):
    command(*run.save(1).leaving(GAIN).arguments("--include-base"))
    assert command("compare", run.save(1).results)[0] == 0  # with the same weights
    file = run.folder / "checkpoint-1" / "adapter_model.safetensors"
    edit_tensors(file, lambda tensors: {name: -value for name, value in tensors.items()})
    code, out, _ = command("compare", run.results, "--json")
    assert (code, codes(json.loads(out)["findings"])) == (1, ["checkpoint-changed"])
    assert verdict(command, run)["best"] is None
    assert command(*run.arguments())[0] == 0
