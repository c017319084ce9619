"""Each setting of a run is carried over, known to change nothing, or named."""

import json
import shutil

import pytest
import torch
import transformers as tf
from support.cases import EXACT, cli, edit_json, edit_tensors, lora, read_json, snapshot
from support.tiny_models import FAMILIES, VOCAB

from peft_materialize import materialize

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
CLASSIFIER = tf.AutoModelForSequenceClassification


def as_transformers_4(path, **changes):
    config = read_json(path)
    old = {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    del config["mlp_bias"], config["head_dim"]
    path.write_text(json.dumps(config | old | {"torch_dtype": config.pop("dtype")} | changes))


@pytest.mark.parametrize("said_by", ["config.json", "an older config.json", "args.json"])
def test_the_runs_rope_is_carried_over(case, said_by):
    one = case(initializer_range=0.1)
    as_transformers_4(one.base / "config.json")
    model = tf.AutoModelForCausalLM.from_pretrained(one.base, dtype=torch.float32)
    config = tf.AutoConfig.for_model(**model.config.to_dict() | {"rope_parameters": LINEAR})
    one.train(model=tf.AutoModelForCausalLM.from_pretrained(one.base, config=config, dtype=torch.float32).eval())
    if said_by == "args.json":
        arguments = {"swift_version": "4.0.0", "rope_scaling": {"type": "linear", "factor": 4.0}}
        (one.adapter / "args.json").write_text(json.dumps(arguments))
    else:
        config.save_pretrained(one.adapter)
    if "older" in said_by:
        as_transformers_4(one.adapter / "config.json", rope_scaling={"type": "linear", "factor": 4.0})
    one.check(strict=True, verify=True)
    assert tf.AutoConfig.from_pretrained(one.output).rope_parameters.items() >= LINEAR.items()


@pytest.mark.parametrize("family, part", [("llama", None), ("qwen3_5", None), ("qwen3_5", "text_config"), ("t5", None)])
def test_what_training_always_changes_is_silent_and_outside_the_key(case, family, part):
    one = case(family).train(lora(target_modules=["q_proj", "q"]))
    if family == "llama":
        as_transformers_4(one.base / "config.json")
    key = one.merge().manifest["key"]
    config = getattr(one.live_model.config, part) if part else one.live_model.config
    config.update(dict(use_cache=False, attention_dropout=0.1, unsloth_version="2026.1", transformers_version="9.9"))
    config.save_pretrained(one.adapter)
    assert one.merge(strict=True).manifest["key"] == key


@pytest.mark.parametrize(
    "family, part, fields",
    [
        ("llama", None, dict(rms_norm_eps=0.01, hidden_act="relu")),
        ("mixtral", None, dict(num_experts_per_tok=1, sliding_window=4)),
        ("gemma3", "text_config", dict(query_pre_attn_scalar=2)),
    ],
)
def test_a_setting_that_the_configs_class_knows_is_carried_over(case, family, part, fields):
    one = case(family)
    config = tf.AutoConfig.from_pretrained(one.base)
    (getattr(config, part) if part else config).update(fields)
    one.train(model=FAMILIES[family][0].from_pretrained(one.base, config=config, dtype=torch.float32).eval())
    one.merge(dtype="float32")
    assert one.error() > EXACT
    config.save_pretrained(one.adapter)
    one.check(strict=True, verify=True)


@pytest.mark.parametrize(
    "fields, code, words",
    [
        (dict(sliding_window=16), "settings-differ", ["sliding_window is 16"]),
        (dict(model_type="mistral", sliding_window=16), "settings-differ", ["model_type is 'mistral'"]),
        (dict(vocab_size=VOCAB + 8), "settings-differ", [f"vocab_size {VOCAB + 8}"]),
        (dict(num_hidden_layers=1), "settings-lost", ["num_hidden_layers 1"]),
        (dict(attention_bias=True), "settings-lost", ["attention_bias True"]),
        (dict(quantization_config={"quant_method": "gptq", "bits": 4}), "quantization-differs", ["gptq"]),
    ],
)
def test_any_other_difference_is_found(trained, fields, code, words):
    edit_json(shutil.copy(trained.base / "config.json", trained.adapter), **fields)
    assert snapshot(trained.found(code, *words).path)["config.json"] == snapshot(trained.base)["config.json"]


def test_a_runs_config_that_cannot_be_read_is_named(trained):
    (trained.adapter / "config.json").write_text("{")
    trained.found("unreadable-settings", "config.json is not valid JSON", "not compared")


def test_a_classifier_gets_its_labels_and_its_tokenizers_pad_id(case):
    one, labels = case(pad_token_id=None), {0: "no", 1: "maybe", 2: "yes"}
    model = CLASSIFIER.from_pretrained(one.base, id2label=labels, pad_token_id=7, dtype=torch.float32)
    one.train(lora(task_type="SEQ_CLS"), model)
    tf.AutoTokenizer.from_pretrained(one.base, pad_token="t7").save_pretrained(one.adapter)
    assert tf.AutoConfig.from_pretrained(one.check(auto=CLASSIFIER, strict=True).path).pad_token_id == 7
    model.config.save_pretrained(one.adapter)
    config = tf.AutoConfig.from_pretrained(one.merge(strict=True).path)
    assert (config.pad_token_id, config.id2label) == (7, labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_truncation_and_padding_of_training_are_dropped(trained, encoding):
    tokenizer = tf.AutoTokenizer.from_pretrained(trained.base, pad_token="t0")
    tokenizer.save_pretrained(trained.root / "clean")
    tokenizer("t5", truncation=True, padding="max_length", max_length=8)
    tokenizer.save_pretrained(trained.adapter)
    saved = trained.adapter / "tokenizer.json"
    assert all(read_json(saved)[name] for name in ("truncation", "padding"))
    saved.write_text(saved.read_text("utf-8"), encoding)
    assert (
        snapshot(trained.merge(strict=True).path)["tokenizer.json"]
        == snapshot(trained.root / "clean")["tokenizer.json"]
    )


def test_the_tokens_that_swift_lists_are_added(case):
    one = case()
    (one.base / "chat_template.jinja").write_text("the base's")
    model = one.load()
    model.resize_token_embeddings(VOCAB + 32, mean_resizing=False)
    one.train(lora(modules_to_save=["embed_tokens", "lm_head"]), model)
    (one.adapter / "args.json").write_text(json.dumps({"swift_version": "4", "new_special_tokens": ["<a>", "<b>"]}))
    tokenizer = tf.AutoTokenizer.from_pretrained(one.check(strict=True).path)
    assert tokenizer("<b><a>").input_ids == [VOCAB + 1, VOCAB] and tokenizer.chat_template == "the base's"


@pytest.mark.slow
def test_the_base_revision_that_the_adapter_pins(hub, warm):
    pinned = hub.repos["org/base"].head
    other = shutil.copytree(warm.base, warm.root / "other")
    edit_tensors(other / "model.safetensors", lambda tensors: {name: value * 2 for name, value in tensors.items()})
    hub.add("org/base", other)
    edit_json(warm.adapter_config, revision=pinned)
    for base in ([], ["--base", "org/base"]):
        assert cli(*base, "--adapter", warm.adapter, "--output", warm.output, "--strict", env=hub.env).returncode == 0
        assert warm.error() < 0.04
    for base, code in (("org/base@main", "revision-differs"), (other, "revision-unknown")):
        assert f"[{code}]" in cli("--base", base, "--adapter", warm.adapter, env=hub.env).stderr
    (warm.base / "README.md").write_text("A later commit, with the pinned one's weights.")
    hub.add("org/base", warm.base)
    assert cli("--base", "org/base@main", "--adapter", warm.adapter, "--strict", env=hub.env).returncode == 0


def test_parameters_that_the_base_lacks_are_named(trained):
    edit_tensors(trained.base / "model.safetensors", lambda t: {k: v for k, v in t.items() if "up_proj" not in k})
    trained.found("weights-missing", "2 parameters", "model.layers.0.mlp.up_proj.weight")


def test_a_head_that_vllm_would_ignore_is_named(case):
    one = case("gemma2").train()
    one.merge(strict=True)
    one.train(lora(modules_to_save=["lm_head"])).found("head-tied", "vLLM", "gemma2", "lm_head")
    assert one.merge(accept="head-ignored").findings[0].accepted  # a released code for the same cause


def test_a_stage_that_already_holds_the_one_before(trained):
    continued, fresh = shutil.copytree(trained.adapter, trained.root / "dpo"), trained.root / "same seed"
    edit_tensors(
        continued / "adapter_model.safetensors", lambda t: {k: v + 0.01 * torch.randn_like(v) for k, v in t.items()}
    )
    edit_tensors(
        shutil.copytree(trained.adapter, fresh) / "adapter_model.safetensors",
        lambda t: {k: 0.05 * torch.randn_like(v) if "lora_B" in k else v for k, v in t.items()},
    )
    first = trained.adapter
    trained.adapter = [first, continued]
    trained.found("applied-twice", "dpo already holds", "twice")
    trained.merge(scale=[0.5, 0.5], strict=True)
    materialize(trained.base, [first, fresh], strict=True)
