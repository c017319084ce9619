"""Checkpoints that look odd, and whose files determine the model all the same."""

import pytest
import torch
import transformers as tf
from support.cases import edit_json, edit_tensors, lora, read_json

CLASSIFIER, TAGGER = tf.AutoModelForSequenceClassification, tf.AutoModelForTokenClassification
PREFIX = "base_model.model."
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("auto, labels", [(CLASSIFIER, 1), (CLASSIFIER, 3), (TAGGER, 5)])
@pytest.mark.parametrize(
    "fields", [dict(auto_mapping=None), dict(auto_mapping={"base_model_class": "Mine"}), dict(task_type="CAUSAL_LM")]
)
def test_a_saved_head_without_its_task(case, auto, labels, fields):
    one = case()
    one.train(lora(modules_to_save=["score"]), auto.from_pretrained(one.base, num_labels=labels, dtype=torch.float32))
    edit_json(one.adapter_config, **fields)
    one.check(["stream"], auto, strict=True)


def test_a_classifiers_head_of_a_new_size(case):
    one = case("bert", initializer_range=0.2)
    TAGGER.from_pretrained(one.base, num_labels=2).bfloat16().save_pretrained(one.base)
    model = TAGGER.from_pretrained(one.base, num_labels=5, ignore_mismatched_sizes=True, dtype=torch.float32).eval()
    one.train(lora(target_modules=["query"], modules_to_save=["classifier"]), model)
    edit_json(one.adapter_config, auto_mapping=None)
    assert read_json(one.check(auto=TAGGER, strict=True).path / "config.json")["id2label"].keys() == set("01234")


def test_a_head_that_fits_two_tasks_is_named(case):
    one = case("bert")
    tf.BertModel.from_pretrained(one.base).save_pretrained(one.base)
    model = CLASSIFIER.from_pretrained(one.base, num_labels=3, dtype=torch.float32).eval()
    one.train(lora(target_modules=["query"], modules_to_save=["classifier"]), model)
    edit_json(one.adapter_config, auto_mapping=None)
    one.found("head-ambiguous", "BertForSequenceClassification and BertForTokenClassification", "task_type")


def on_an_absent_layer(tensors, b):
    spare = Q.replace("layers.0", "layers.7")
    return {f"{spare}.lora_A.weight": tensors[f"{Q}.lora_A.weight"], f"{spare}.lora_B.weight": torch.full((32, 4), b)}


FREQUENCIES = 1e4 ** -(torch.arange(4) / 4)
EXTRAS = {  # what changes nothing, and the same with a change
    "an untrained LoRA": lambda tensors, change: on_an_absent_layer(tensors, change),
    "RoPE's buffer": lambda tensors, change: {f"{PREFIX}model.rotary_emb.inv_freq": FREQUENCIES * (1 + change)},
    "position ids": lambda tensors, change: {f"{PREFIX}model.position_ids": torch.arange(9) + change},
    "the base's own": lambda tensors, change: {f"{PREFIX}mtp.norm.weight": torch.ones(4) + change},
    "a second spelling": lambda t, change: {f"{Q}.lora_A.default.weight": t[f"{Q}.lora_A.weight"] + change},
}


@pytest.mark.parametrize("name", EXTRAS)
def test_extra_tensors_pass_only_if_they_change_nothing(trained, name):
    edit_tensors(trained.base / "model.safetensors", lambda tensors: tensors | {"mtp.norm.weight": torch.ones(4)})
    edit_tensors(trained.adapter_file, lambda tensors: tensors | EXTRAS[name](tensors, 0.0))
    trained.check(strict=True, verify=True)
    edit_tensors(trained.adapter_file, lambda tensors: tensors | EXTRAS[name](tensors, 0.5))
    trained.refused("--ignore-keys", overwrite=True)


@pytest.mark.parametrize(
    "family, old, new",
    [
        ("llava", f"{PREFIX}model.language_model.", f"language_model.{PREFIX}model."),
        ("llava", f"{PREFIX}model.language_model.", f"model.language_model.{PREFIX}"),
        ("qwen2_5_vl", f"{PREFIX}model.language_model.", f"llm.{PREFIX}model."),
        ("llama", PREFIX, f"pretrained_model.{PREFIX}"),
    ],
)
def test_a_sub_models_prefix_before_pefts(case, family, old, new):
    one = case(family).train(lora(target_modules=r"(?!.*vis).*\.[qv]_proj"))
    edit_json(one.adapter_config, target_modules=["q_proj", "v_proj"], auto_mapping=None)
    one.rename_keys(lambda key: key.replace(old, new))
    one.check(strict=True)
    edit_tensors(one.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if "layers.1" not in k})
    one.refused("layers.1", "--allow-partial", overwrite=True)
