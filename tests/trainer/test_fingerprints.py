"""Every merge is held to the weights that the trainer had."""

import importlib.util
import json

import pytest
import torch
import transformers as tf
from peft import get_peft_model
from support.cases import EXACT, codes, edit_tensors, lora, need, read_json
from support.tiny_models import VOCAB, logits
from support.trainers import load, settings, tokenizer_of

from peft_materialize import materialize
from peft_materialize.merge.inputs.adapters.record import record_is_coming
from peft_materialize.trainer import RecordCallback, weights
from peft_materialize.trainer.shards import FlatShard

RECORD, UNSAVED = "materialize_record.json", "materialize_weights.safetensors"


def train(one, live, *callbacks, **more):
    tokens = list(range(4, 12))
    arguments = tf.TrainingArguments(**settings(one.root / "run", **dict(max_steps=2) | more))
    data, callbacks = [dict(input_ids=tokens, labels=tokens)] * 4, [RecordCallback(), *callbacks]
    tf.Trainer(
        live, arguments, train_dataset=data, processing_class=tokenizer_of(one.base), callbacks=callbacks
    ).train()
    one.adapter = one.root / "run" / "checkpoint-2"
    return one


def with_lora(model, **options):
    return get_peft_model(model, lora(task_type="CAUSAL_LM", **options))


def nudge(module, share):
    for parameter in module.parameters():
        parameter.data *= 1 + share * torch.randn_like(parameter)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sibling_base_is_refused(case, dtype):
    one = case()
    nudge(model := load(one.base, dtype=dtype), 0.02)
    train(one, with_lora(model)).found("base-differs", "sibling", "model.embed_tokens.weight")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["down_proj"]], ids=["the same layers", "others"])
def test_a_stage_that_was_merged_in_memory_is_refused_until_it_is_given(case, dtype, targets):
    one = case().train(lora(target_modules=targets))
    first, moved = one.adapter, one.live_model.merge_and_unload().to(getattr(torch, dtype))
    train(one, with_lora(moved), learning_rate=1e-3).found("base-differs", "merged in memory", targets[0])
    assert codes(materialize(one.base, [first, one.adapter])) == []


def test_a_stage_that_the_adapter_was_not_trained_on_is_a_doubt(trained):
    first = trained.adapter
    trained.adapter = [first, train(trained, with_lora(load(trained.base), r=2)).adapter]
    trained.found("trained-apart")
    assert codes(trained.merge(combine="mean")) == []


def test_a_frozen_row_that_a_script_set_for_an_added_token_is_found(case):
    one = case()
    (model := load(one.base)).model.embed_tokens.weight.data[2] += 0.01  # the tokenizer's end token
    train(one, with_lora(model)).found("base-differs", "model.embed_tokens.weight")


def test_a_weight_that_peft_does_not_save_is_saved_and_merged(case):
    one = case()
    one.plain = logits(model := load(one.base))
    live = with_lora(model)
    model.model.norm.requires_grad_(), model.model.layers[0].self_attn.q_proj.base_layer.requires_grad_()
    train(one, live)
    one.live = logits(live.eval())
    one.merge(strict=True, dtype="float32")
    assert one.error() < EXACT
    (one.adapter / UNSAVED).unlink()
    one.found("base-differs", "model.norm.weight", "trained, and not saved")


def test_a_trained_weight_that_no_rank_has_in_memory_is_refused(case, monkeypatch):
    """As when ZeRO-3 has offloaded the weights to NVMe."""
    in_memory = weights.local_weights

    def offloaded(*arguments):
        return (weight._replace(shard=FlatShard(torch.empty(0), 0)) for weight in in_memory(*arguments))

    monkeypatch.setattr(weights, "local_weights", offloaded)
    one = case()
    live = with_lora(model := load(one.base))
    model.model.norm.requires_grad_()
    train(one, live).found("base-differs", "model.norm.weight", "trained, and not saved")


@pytest.mark.parametrize("options", [dict(bias="all"), dict(modules_to_save=["ln_f"]), dict(use_dora=True)])
def test_what_peft_saves_is_not_saved_again(case, options):
    one = case("gpt2")
    train(one, with_lora(load(one.base), target_modules=["c_attn"], fan_in_fan_out=True, **options))
    assert not (one.adapter / UNSAVED).exists()
    assert codes(one.merge()) == []


@pytest.mark.parametrize(
    "stored, loaded", [(torch.float32, "bfloat16"), (torch.bfloat16, "float16"), (torch.float16, "bfloat16")]
)
def test_a_cast_is_no_alarm(case, stored, loaded):
    one = case(dtype=stored)
    assert codes(train(one, with_lora(load(one.base, dtype=loaded))).merge()) == []


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_a_base_that_the_initialisation_moved_is_no_alarm(case, init):
    one = case()
    assert codes(train(one, with_lora(load(one.base), init_lora_weights=init)).merge()) == []


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
def test_a_resized_vocabulary_is_no_alarm(case, family):
    one = case(family)
    (model := load(one.base)).resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    assert codes(train(one, with_lora(model)).merge()) == []


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "gemma3", "llava"])
def test_names_and_layouts_that_differ_on_disk_are_followed(case, family):
    one = case(family)
    assert codes(train(one, with_lora(one.load(), target_modules=["q_proj"])).merge()) == []
    for file in one.base.glob("*.safetensors"):
        edit_tensors(
            file,
            lambda all: {
                name: value * (1 + 0.1 * ("down_proj" in name or ".w2" in name)) for name, value in all.items()
            },
        )
    one.found("base-differs", "down_proj")


class MergesForGeneration(tf.TrainerCallback):
    """As GRPO does to hand its weights to vLLM, and as often as in a long run."""

    def on_step_end(self, args, state, control, model, **_):
        factors = [parameter for name, parameter in model.named_parameters() if "lora_B" in name]
        for _ in range(100):
            for factor in factors:
                factor.data *= 1 + 0.02 * torch.randn_like(factor)
            model.merge_adapter(), model.unmerge_adapter()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_drift_of_merging_and_unmerging_is_no_alarm(case, dtype):
    one = case()
    train(one, with_lora(load(one.base, dtype=dtype)), MergesForGeneration(), learning_rate=1e-3)
    assert any("at_start" in one for one in read_json(one.adapter / RECORD)["fingerprints"].values())
    assert [codes(one.merge(scale=scale)) for scale in (1, 0)] == [[], []]


def test_a_record_without_fingerprints_still_works(case):
    one = case()
    record = read_json(train(one, with_lora(load(one.base))).adapter / RECORD)
    del record["fingerprints"]
    (one.adapter / RECORD).write_text(json.dumps(record))
    assert one.merge(strict=True, verify=True).manifest["logits"]["reference"] == "trainer"


def test_a_watcher_is_told_that_a_record_is_coming(case):
    one, seen = case(), []

    class Watcher(tf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.append(record_is_coming(one.root / "run" / f"checkpoint-{state.global_step}"))

    tokens = list(range(8))
    arguments = tf.TrainingArguments(**settings(one.root / "run", max_steps=2))
    data, callbacks = [dict(input_ids=tokens, labels=tokens)] * 4, [Watcher(), RecordCallback(), Watcher()]
    tf.Trainer(with_lora(load(one.base)), arguments, train_dataset=data, callbacks=callbacks).train()
    assert seen == [True, False, True, False]
    assert sorted(path.name for path in (one.root / "run").iterdir()) == ["checkpoint-1", "checkpoint-2"]


def test_the_precision_is_the_launchers(case, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    one = case(hidden_size=64)
    train(one, with_lora(load(one.base)), learning_rate=1e-3)
    assert read_json(one.adapter / RECORD)["precision"] == "bfloat16"
    assert one.merge(verify=True).manifest["logits"]["reference"] == "trainer"


def test_each_trial_of_a_search_gets_its_record(case):
    optuna = need(importlib.util.find_spec("optuna"), "Optuna") and importlib.import_module("optuna")
    one, tokens = case(), list(range(8))
    trainer = tf.Trainer(
        model_init=lambda: with_lora(load(one.base)),
        args=tf.TrainingArguments(**settings(one.root / "run", max_steps=1)),
        train_dataset=(data := [dict(input_ids=tokens, labels=tokens)] * 2),
        eval_dataset=data,
        callbacks=[RecordCallback()],
    )
    space = lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)}  # noqa: E731
    trainer.hyperparameter_search(space, n_trials=2, backend="optuna", sampler=optuna.samplers.RandomSampler(0))
    for trial in ("run-0", "run-1"):
        result = materialize(one.base, one.root / "run" / trial / "checkpoint-1", verify=True)
        assert result.manifest["logits"]["reference"] == "trainer"
