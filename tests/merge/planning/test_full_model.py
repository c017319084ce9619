"""--model on transformers folders, and --model and --adapter on what two real FSDP processes wrote."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as tf
from support.cases import EXACT, edit_json, edit_tensors, read_json, weights
from support.fsdp_runs import write_fsdp_runs
from support.tiny_models import VOCAB, logits

from peft_materialize import MaterializeError, materialize, merged, verify
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import InMemory
from peft_materialize.merge.inputs.disk_names import as_saved

VERL, TRAINER = "global_step_2", "checkpoint-2"


def sharded(test):
    """In one process, so that the training runs once."""
    return pytest.mark.slow(pytest.mark.xdist_group("fsdp")(test))


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return write_fsdp_runs(tmp_path_factory.mktemp("fsdp"))


@pytest.fixture
def tuned(case):
    """A tied base, and in `tuned/` a full fine-tune of it with no tokenizer."""
    one = case("llama_tied")
    model = one.load()
    model.resize_token_embeddings(VOCAB + 3)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder := one.root / "tuned", max_shard_size="40KB")
    one.tuned = folder
    return one


def assert_is_the_trained_model(folder, run):
    model, report = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(logits(model), torch.load(run / "logits.pt"), atol=1e-5, rtol=EXACT)
    assert tf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("t5") == 5


def refusal(base, **options):
    with pytest.raises(MaterializeError) as caught:
        materialize(base, **options)
    assert caught.value.exit_code == 2
    return str(caught.value)


def test_a_folder_keeps_its_weights_and_gets_the_files_that_it_lacks(tuned, command):
    (tuned.tuned / "config.json").unlink()
    (tuned.tuned / "optimizer.pt").write_text("state")
    flags = ["--base", tuned.base, "--model", tuned.tuned, "--output", tuned.output, "--json"]
    assert command(*flags, "--dry-run")[0] == 0
    assert [json.loads(command(*flags)[1])["cached"] for _ in range(2)] == [False, True]
    torch.testing.assert_close(weights(tuned.output), weights(tuned.tuned), rtol=0, atol=0)
    assert read_json(tuned.output / "config.json")["vocab_size"] == VOCAB + 3
    assert "tokenizer.json" in verify(tuned.output).manifest["files"] and not (tuned.output / "optimizer.pt").exists()
    assert command("verify", tuned.output, "--logits")[0] == 2


@pytest.mark.parametrize("scale", [0, 0.25])
def test_scale_goes_from_the_base_to_the_model_and_leaves_new_rows_whole(tuned, scale):
    before, after = weights(tuned.base), weights(tuned.tuned)
    for name, values in merged(tuned.base, model=tuned.tuned, scale=scale).items():
        rows = len(before[name])
        torch.testing.assert_close(values[:rows], torch.lerp(before[name].float(), after[name][:rows], scale))
        torch.testing.assert_close(values[rows:], after[name][rows:])


def test_scale_leaves_a_new_head_whole(tuned):
    tf.AutoModelForSequenceClassification.from_pretrained(tuned.tuned).save_pretrained(folder := tuned.root / "scorer")
    half = weights(materialize(tuned.base, model=folder, scale=0.5).path)
    assert half["score.weight"].equal(weights(folder)["score.weight"])
    assert not half["model.norm.weight"].equal(weights(folder)["model.norm.weight"])


@pytest.mark.parametrize("name", ["value_head.safetensors", "adapter_model.safetensors"])
def test_other_weights_in_the_folder_are_named_on_a_hit_too(tuned, name):
    for state in ("optimizer.pt", "random_states_0.pkl", "training_args.bin"):
        (tuned.tuned / state).touch()
    tf.AutoTokenizer.from_pretrained(tuned.base).save_pretrained(tuned.tuned)
    materialize(tuned.base, model=tuned.tuned, strict=True)
    (tuned.tuned / name).touch()
    result = materialize(tuned.base, model=tuned.tuned)
    [warning] = result.manifest["warnings"]
    assert result.cached and f"also holds {name}," in warning


def test_tokens_without_rows_are_named(tuned):
    tokenizer = tf.AutoTokenizer.from_pretrained(tuned.base)
    tokenizer.add_tokens(list("abcd"))
    tokenizer.save_pretrained(tuned.tuned)
    [warning] = materialize(tuned.base, model=tuned.tuned).manifest["warnings"]
    assert f"has {VOCAB + 4} tokens, and the model rows for {VOCAB + 3}" in warning


def test_a_tokenizer_that_was_not_saved_is_named(tuned):
    [warning] = materialize(tuned.base, model=tuned.tuned).manifest["warnings"]
    assert "3 embedding rows more than the base, but no tokenizer" in warning
    [warning] = materialize(None, model=tuned.tuned).manifest["warnings"]
    assert "has no tokenizer, so the output has none" in warning


def test_a_head_that_has_left_its_tie_is_untied_in_the_config(tuned):
    tuned.load(tuned.tuned).save_pretrained(folder := tuned.root / "parted")
    edit_tensors(folder / "model.safetensors", lambda t: t | {"lm_head.weight": 2 * t["model.embed_tokens.weight"]})
    assert read_json(materialize(None, model=folder).path / "config.json")["tie_word_embeddings"] is False


def test_what_is_no_whole_model_is_refused(tuned):
    base, model = tuned.base, tuned.tuned
    assert "pass it as --adapter" in refusal(base, model=tuned.train().adapter)
    assert "pass it as --model" in refusal(base, adapter=model)
    assert "--adapter is for adapters" in refusal(base, model=model, adapter=tuned.adapter)
    assert "RecordCallback" in refusal(base, model=model, verify=True)
    assert "only against its base" in refusal(None, model=model, scale=0.5)
    edit_json(model / "config.json", num_hidden_layers=3)
    assert "no weights for 9 parameters" in refusal(base, model=model)
    edit_json(model / "config.json", intermediate_size=7)
    assert "makes it [32, 7]" in refusal(base, model=model)
    (model / "config.json").unlink()
    assert "has no config.json" in refusal(None, model=model)


@pytest.mark.parametrize("family", ["llama_tied", "gpt2", "mixtral", "gpt_oss", "gemma3", "llava", "qwen3_5_moe", "t5"])
def test_a_state_dict_gets_the_names_and_shapes_that_transformers_saves(case, family):
    one = case(family, dtype=torch.float32)
    state = {f"_orig_mod.{name}": InMemory(values) for name, values in one.load().state_dict().items()}
    saved = as_saved(state, declared_layout(read_json(one.base / "config.json"), None, {}, None))
    torch.testing.assert_close({name: source.load() for name, source in saved.items()}, weights(one.base))


@sharded
@pytest.mark.parametrize("kind", [VERL, TRAINER])
@pytest.mark.parametrize(
    "run, family",
    [("full", "llama"), ("tied", "llama_tied"), ("experts", "qwen3_moe"), ("columns", "llama"),
     ("replicated", "llama"), ("fsdp1", "llama")],
)  # fmt: skip
def test_shards_give_the_model_that_the_processes_had(runs, run, family, kind):
    result = materialize(None if kind == VERL else runs / family, model=runs / run / kind, strict=True)
    assert_is_the_trained_model(result.path, runs / run)
    assert weights(result.path).keys() == weights(runs / family).keys()


@sharded
@pytest.mark.parametrize("engine", ["stream", "transformers"])
@pytest.mark.parametrize(
    "run, kind, options, modules",
    [("lora", VERL, {}, 4), ("lora", TRAINER, {"lora_alpha": 12}, 4), ("lora-and-more", VERL, {}, 6)],
)
def test_an_adapters_shards_merge_and_a_frozen_weight_counts_only_if_it_differs(
    runs, run, kind, options, modules, engine
):
    options = options | dict(dtype="float32", engine=engine, verify=True, strict=True)
    result = materialize(runs / "llama", runs / run / kind, **options)
    assert_is_the_trained_model(result.path, runs / run)
    assert result.manifest["layers_merged"] == modules


@sharded
def test_an_optimizer_in_the_same_checkpoint_is_left_out_and_a_hit_needs_no_torch(runs):
    flags = ["--base", runs / "llama", "--model", runs / "full" / "with-optimizer", "--json"]
    assert_is_the_trained_model(materialize(flags[1], model=flags[3]).path, runs / "full")
    script = (
        "import sys; from peft_materialize.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, *flags]))["cached"]


@sharded
def test_the_wrong_flag_is_named(runs):
    assert "pass it as --adapter" in refusal(runs / "llama", model=runs / "lora" / VERL)
    assert "pass it as --model" in refusal(runs / "llama", adapter=runs / "full" / VERL)
    assert "--lora-alpha" in refusal(runs / "llama", adapter=runs / "lora" / TRAINER)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


@sharded
@pytest.mark.parametrize(
    "kind, file, harm, words",
    [(VERL, "*rank_1.pt", os.unlink, "lacks the shard of rank 1 of 2"), (VERL, "*rank_1.pt", cut, "cut short"),
     (VERL, "*rank_1.pt", lambda path: shutil.copy(str(path).replace("1.pt", "0.pt"), path), "do not make up"),
     (TRAINER, "__1_0.distcp", os.unlink, "not beside it"), (TRAINER, "__1_0.distcp", cut, "cut short"),
     (TRAINER, ".metadata", os.unlink, "hidden files"), (TRAINER, ".metadata", cut, "damaged")],
)  # fmt: skip
def test_missing_or_damaged_shards_are_refused(runs, tmp_path, kind, file, harm, words):
    copy = shutil.copytree(runs / "full" / kind, tmp_path / kind)
    harm(next(copy.rglob(file)))
    assert words in refusal(runs / "llama", model=copy)


@sharded
@pytest.mark.parametrize("kind, file", [(VERL, "*rank_0.pt"), (TRAINER, ".metadata")])
def test_pickled_code_is_not_run(runs, tmp_path, kind, file):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = next(shutil.copytree(runs / "full" / kind, tmp_path / kind).rglob(file))
    torch.save({"weight": MakesAFolder()}, path) if kind == VERL else path.write_bytes(pickle.dumps(MakesAFolder()))
    assert "names posix.mkdir" in refusal(runs / "llama", model=tmp_path / kind) and not (tmp_path / "ran").exists()


@sharded
@pytest.mark.parametrize("run, flags", [("full", []), ("full", ["--watch", "--idle-timeout", "1s"]), ("lora", [])])
def test_a_sweep_takes_shards_of_either_kind(runs, tmp_path, command, run, flags):
    shutil.copytree(runs / run / VERL, tmp_path / "run" / VERL)
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("2")
    places = ["--base", runs / "llama", "--checkpoints", tmp_path / "run", "--results", results := tmp_path / "results"]
    copy = ["cp", "-R", "{model}", "{results}/model"]
    assert command("sweep", *places, "--include-base", "--dtype", "float32", *flags, "--", *copy)[0] == 0
    assert_is_the_trained_model(results / VERL / "model", runs / run)
    base = {name: values.float() for name, values in weights(runs / "llama").items()}
    torch.testing.assert_close(weights(results / "base" / "model"), base, rtol=0, atol=0)
