"""DeepSpeed's ZeRO, on the files in support/zero, which DeepSpeed wrote. The oracle is its own converter."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cases import weights

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.formats.tensors.pickles import read_saved

SAVED = Path(__file__).parents[2] / "support" / "zero"
BASE = SAVED / "base"


def converted(run):
    return load_file(SAVED / run / "converted.safetensors")


def merged_by_hand(run):
    expected, state = {name: values.float() for name, values in weights(BASE).items()}, converted(run)
    for key in (key for key in state if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace("lora_A.default.", "")
        expected[name] += 2 * state[key.replace("lora_A", "lora_B")] @ state[key]
    return expected


@pytest.fixture
def copy(tmp_path):
    return lambda run: shutil.copytree(SAVED / run / "checkpoint-2", tmp_path / "checkpoint-2")


@pytest.mark.parametrize("inside", ["", "global_step2"])
@pytest.mark.parametrize("run", ["full-1", "full-2", "full-3"])
def test_a_full_model_is_what_the_converter_gives(run, inside):
    # The converter repeats the tied head, and leaves out the frozen norm of stage 1.
    expected = {name: converted(run).get(name, values.float()) for name, values in weights(BASE).items()}
    output = materialize(BASE, model=SAVED / run / "checkpoint-2" / inside, accept="no-tokenizer", strict=True).path
    torch.testing.assert_close(weights(output), expected, rtol=0, atol=0)


@pytest.mark.parametrize("run", ["lora-3", "lora-3-trained-only"])
def test_the_empty_adapter_that_stage_3_leaves_is_taken_from_the_shards(run):
    checkpoint = SAVED / run / "checkpoint-2"
    assert not any(values.numel() for values in load_file(checkpoint / "adapter_model.safetensors").values())
    output = materialize(BASE, checkpoint, dtype="float32", strict=True).path
    torch.testing.assert_close(weights(output), merged_by_hand(run), rtol=0, atol=1e-7)


def test_an_adapter_in_the_shards_of_stage_2(copy):
    (checkpoint := copy("lora-2")).joinpath("adapter_model.safetensors").unlink()
    output = materialize(BASE, checkpoint, dtype="float32", strict=True).path
    torch.testing.assert_close(weights(output), merged_by_hand("lora-2"), rtol=0, atol=1e-7)


def test_an_adapter_that_was_gathered_is_used_as_it_is(copy):
    key = materialize(BASE, checkpoint := copy("lora-2")).manifest["key"]
    shutil.rmtree(checkpoint / "global_step2")
    assert materialize(BASE, checkpoint).manifest["key"] == key


def test_a_model_that_was_not_gathered_is_taken_from_the_shards(copy):
    save_file({name: torch.empty(0) for name in weights(BASE)}, (checkpoint := copy("full-3")) / "model.safetensors")
    name = "model.embed_tokens.weight"
    assert weights(materialize(BASE, model=checkpoint).path)[name].equal(converted("full-3")[name])


@pytest.mark.parametrize("part, is_hit", [("exp_avg", True), ("weights", False)])
def test_the_key_has_the_weights_and_not_the_optimizers_state(copy, part, is_hit):
    materialize(BASE, model=(checkpoint := copy("full-3")))
    file = LocalFile(next(checkpoint.rglob("*rank_1_*optim_states.pt")))
    state = read_saved(file, 0, file.size, any_class=True)["optimizer_state_dict"]
    values = state["fp32_flat_groups"][0] if part == "weights" else state["optimizer_state_dict"]["state"][0][part]
    with file.path.open("r+b") as stream:
        stream.seek(values.offset), stream.write(b"\1\2\3")
    assert materialize(BASE, model=checkpoint).cached == is_hit


@pytest.mark.parametrize(
    "run, file, harm, words",
    [
        ("full-2", "*rank_1_*optim_states.pt", os.unlink, "3 ranks, and has the files of 2"),
        ("full-3", "*rank_2_*model_states.pt", os.unlink, "3 ranks, and has the files of 2"),
        ("full-2", "*model_states.pt", os.unlink, "lacks ZeRO's"),
        ("full-3", "*rank_1_*optim_states.pt", lambda path: os.truncate(path, 900), "cut short"),
        (
            "full-2",
            "*model_states.pt",
            lambda path: shutil.copy(path, str(path).replace("_00_", "_01_")),
            "parallel",
        ),
    ],
)
def test_shards_that_make_no_whole_model_are_refused(copy, run, file, harm, words):
    harm(next((checkpoint := copy(run)).rglob(file)))
    with pytest.raises(MaterializeError, match=words):
        materialize(BASE, model=checkpoint)


def test_pickled_code_is_not_run(copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = next((checkpoint := copy("full-2")).rglob("*model_states.pt"))
    torch.save(torch.load(path, weights_only=False) | {"client_state": MakesAFolder()}, path)
    materialize(BASE, model=checkpoint)
    assert not (tmp_path / "ran").exists()
