"""Several adapters: whose settings and tokens the output has, and stages that are missing or given twice."""

import os

import pytest
import torch
import transformers as tf
from support.cases import EXACT, edit_json, lora, read_json
from support.tiny_models import VOCAB, save_adapter
from support.trainers import load, plain_trainer

from peft_materialize import materialize, verify
from peft_materialize.trainer import RecordCallback

STRETCHED = dict(rope_type="linear", factor=8.0, rope_theta=1e4)
NF4 = dict(quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4")


def second_stage(one, model, config=None):
    """Trains on `model`, and makes `one.adapter` the list of both stages."""
    first, one.adapter = one.adapter, one.root / "second"
    one.train(config or lora(r=2), model)
    one.adapter = [first, one.adapter]
    return one.adapter


def state_config(one, folder, **changes):
    (folder / "config.json").write_bytes((one.base / "config.json").read_bytes())
    edit_json(folder / "config.json", **changes)


def test_the_last_stage_that_states_its_settings_decides(trained):
    first, second = second_stage(trained, trained.live_model.merge_and_unload())
    state_config(trained, first, rope_parameters=STRETCHED)
    assert read_json(trained.merge(strict=True).path / "config.json")["rope_parameters"] == STRETCHED
    state_config(trained, second)
    assert read_json(trained.merge(strict=True).path / "config.json") == read_json(trained.base / "config.json")
    trained.refused("differ in rope_parameters", combine="mean")


def test_a_later_stage_may_resize_the_vocabulary_again(case):
    one, config = case(), lora(modules_to_save=["embed_tokens", "lm_head"])
    model = one.load()
    model.resize_token_embeddings(VOCAB + 1)
    state_config(one, one.train(config, model).adapter, vocab_size=VOCAB + 1)
    tf.AutoTokenizer.from_pretrained(one.base).save_pretrained(one.adapter)
    model = one.live_model.merge_and_unload()
    model.resize_token_embeddings(VOCAB + 2)
    second_stage(one, model, lora(r=2, modules_to_save=["embed_tokens", "lm_head"]))
    one.merge(strict=True, dtype="float32")
    assert one.error() < EXACT


@pytest.mark.parametrize("combine", [None, "mean"])
def test_a_token_that_the_last_tokenizer_lacks_is_named(case, combine):
    one = case(vocab_size=VOCAB + 2).train()
    stages = second_stage(one, one.load())

    def add(folder, *tokens):
        tokenizer = tf.AutoTokenizer.from_pretrained(one.base)
        tokenizer.add_tokens(list(tokens))
        tokenizer.save_pretrained(folder)

    add(stages[0], "<sql>", "t5"), add(stages[1], "<sql>", "<tool>")
    assert one.merge(strict=True, combine=combine)
    add(stages[1], "<tool>", "<sql>")
    one.found("token-ids-differ", f"'<sql>' as token {VOCAB}", combine=combine)


def test_quantization_between_stages_is_named(trained):
    first, second = second_stage(trained, trained.live_model.merge_and_unload())
    state_config(trained, first, quantization_config=NF4), state_config(trained, second, quantization_config=NF4)
    trained.found("quantization-differs", "nothing is quantized between stages")
    state_config(trained, second)
    trained.found("maybe-quantized", "was trained on floats", "--base-quantization none")
    assert all(trained.merge(strict=True, base_quantization=kind) for kind in ("none", "nf4"))


def test_a_stage_that_was_trained_on_our_merge_of_a_qlora_leaves_no_doubt(trained):
    state_config(trained, trained.adapter, quantization_config=NF4)
    _, second = second_stage(trained, trained.load(trained.merge(dtype="float32").path))
    trained.output = trained.root / "both"
    state_config(trained, second)
    trained.merge(strict=True, dtype="float32")
    assert trained.error() < EXACT


def test_our_own_manifest_shows_a_stage_that_is_left_out_or_given_twice(trained):
    merged = materialize(trained.base, trained.adapter, trained.root / "sft").path
    first, second = second_stage(trained, trained.load(merged))
    assert trained.merge(strict=True) and materialize(merged, second, strict=True)
    trained.adapter = second
    hidden = first.rename(first.with_name("gone"))
    trained.found("stage-missing", f"a merge of {first}, and that stage is left out")
    hidden.rename(first)
    trained.base, trained.adapter = merged, [first, second]
    trained.found("applied-twice", f"is a merge that already holds {first}")
    assert trained.merge(strict=True, scale=[-1, 1])


def test_a_stage_that_our_manifest_names_is_added_while_it_is_unchanged(trained):
    merged = materialize(trained.base, trained.adapter, trained.root / "sft", scale=0.5, dtype="float32").path
    first, trained.adapter = second_stage(trained, trained.load(merged))
    result = trained.found("stage-added", str(first), dtype="float32")
    assert result.adapters == [str(first), str(trained.adapter)]
    assert trained.error() < EXACT
    assert verify(trained.output, logits=True, strict=True)
    edit_json(first / "adapter_config.json", lora_alpha=1)
    trained.found("stage-missing")


def test_no_time_stamp_decides_whether_a_stage_is_added(trained):
    first = trained.adapter
    merged = materialize(trained.base, first, trained.root / "sft", dtype="float32").path
    _, trained.adapter = second_stage(trained, trained.load(merged))
    os.utime(trained.adapter / "adapter_model.safetensors", (0, 0))
    assert trained.merge(strict=True, dtype="float32").adapters[0] == str(first)
    materialize(trained.base, first, merged, scale=0.5, overwrite=True)
    trained.found("stage-missing", "more than one merge")
    trained.adapter = [first, trained.adapter]
    trained.merge(strict=True, dtype="float32")
    assert trained.error() < EXACT


def test_records_tell_a_new_adapter_on_the_merged_first_from_a_continued_one(case):
    one, stages = case(), []
    model = load(one.base)
    for run in ("sft", "more"):
        tf.set_seed(0)
        trainer = plain_trainer(one.base, one.root / run, [RecordCallback()], model, learning_rate=1e-3)
        trainer.train()
        model = trainer.model.merge_and_unload()
        stages.append(one.root / run / "checkpoint-3")
    one.adapter = stages
    assert one.merge(strict=True, verify=True, dtype="float32").manifest["logits"]["reference"] == "trainer"
    (stages[1] / "materialize_record.json").unlink()
    one.found("applied-twice", "already holds", dtype="float32")


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
@pytest.mark.parametrize("head", [dict(modules_to_save=["lm_head"]), dict(target_modules=["q_proj", "lm_head"])])
def test_a_reward_model_on_a_stage_that_changed_the_head_is_verified(case, family, head):
    one = case(family).train(lora(**head))
    merged = one.merge(dtype="float32").path
    scorer = tf.AutoModelForSequenceClassification.from_pretrained(merged, num_labels=1, dtype=torch.float32)
    save_adapter(scorer, lora(r=2, task_type="SEQ_CLS"), one.root / "reward")
    result = materialize(one.base, [one.adapter, one.root / "reward"], dtype="float32", verify=True, strict=True)
    assert result.manifest["logits"]["kl_ratio"] < 1e-6
