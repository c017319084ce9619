"""--base-quantization. The oracle is a model that transformers and bitsandbytes quantize while loading."""

import json
import sys

import pytest
import torch
import transformers as tf
from support.cases import edit_json, lora, read_json, weights
from support.quantizers import decoded_by_bitsandbytes

from peft_materialize import materialize, verify

KINDS = {
    f"{table}{suffix}": dict(load_in_4bit=True, bnb_4bit_quant_type=table, bnb_4bit_use_double_quant=bool(suffix))
    for table in ("nf4", "fp4")
    for suffix in ("", "-double")
} | {"int8": dict(load_in_8bit=True)}
SIZES = dict(hidden_size=128, intermediate_size=192, head_dim=32)


def as_loaded(one, kind, **options):
    """The model of floats that the trainer computes with, and the config that it has."""
    settings = tf.BitsAndBytesConfig(**KINDS[kind], **options)
    quantized = tf.AutoModelForCausalLM.from_pretrained(one.base, quantization_config=settings, device_map="cpu")
    return decoded_by_bitsandbytes(quantized, one.load()), quantized.config


@pytest.mark.parametrize(
    "family, sizes, kind",
    [*(("llama", SIZES, kind) for kind in KINDS), ("gpt2", dict(n_embd=128), "nf4"), ("qwen3_moe", SIZES, "nf4")],
)
def test_the_weights_are_those_that_loading_gives(case, family, sizes, kind, monkeypatch):
    one = case(family, **sizes)
    oracle = as_loaded(one, kind)[0]
    expected, original = {name: value.clone() for name, value in oracle.state_dict().items()}, one.load().state_dict()
    one.train(lora(target_modules=["q_proj", "v_proj", "c_attn"]), oracle)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "bitsandbytes", None)
        restored = materialize(one.base, one.adapter, base_quantization=kind, scale=0, dtype="float32").path
    found = one.load(restored).state_dict()
    # Its CPU kernel rounds the 8-bit scales of double quantization through a table, where CUDA's takes the nearest.
    limit = 0.02 if "double" in kind else 1e-5
    assert all((found[k] - v).norm() <= limit * (original[k] - v).norm() for k, v in expected.items())
    one.merge(base_quantization=kind, strict=True, verify=True)
    assert one.error() < 0.04 and {tensor.dtype for tensor in weights(one.output).values()} == {torch.bfloat16}


@pytest.mark.parametrize("said_by", ["config.json", "args.json"])
def test_the_checkpoints_files_set_it(case, said_by):
    one = case(**SIZES)
    oracle, config = as_loaded(one, "nf4", **{"llm_int8_skip_modules": ["o_proj"]} if said_by == "config.json" else {})
    one.train(model=oracle)
    arguments = dict(swift_version="4", quant_method="bnb", quant_bits=4, bnb_4bit_quant_type="nf4")
    (one.adapter / said_by).write_text(config.to_json_string() if said_by == "config.json" else json.dumps(arguments))
    result = one.check(strict=True)
    assert "quantization_config" not in read_json(one.output / "config.json")
    assert one.merge(base_quantization="nf4").cached and result.manifest["options"]["base_quantization"] == "nf4"
    assert verify(one.output, logits=True).logits["kl_ratio"] < 1e-3
    one.found("quantization-overridden", "nf4", "unquantized weights", base_quantization="none")
    assert one.error() > 0.04 and verify(one.output, logits=True)


def test_a_hint_is_a_doubt_that_the_flag_settles(trained):
    key = trained.merge().manifest["key"]
    arguments = tf.TrainingArguments(trained.root, optim="paged_adamw_8bit", use_cpu=True)
    torch.save(arguments, trained.adapter / "training_args.bin")
    trained.found("maybe-quantized", "paged_adamw_8bit", "--base-quantization")
    assert trained.merge(base_quantization="none", strict=True).manifest["key"] == key


@pytest.mark.parametrize(
    "name, flag, code",
    [
        ("llama-bnb-4bit", None, "quantization-unknown"),
        ("llama-bnb-4bit", "nf4", "maybe-quantized"),
        ("llama-unsloth-bnb-4bit", "nf4", "quantization-unknown"),
        ("llama-unsloth-bnb-4bit", "none", "quantization-overridden"),
    ],
)
def test_a_quantized_base_that_is_gone_is_named(case, name, flag, code):
    one = case(**SIZES).train()
    edit_json(one.adapter_config, base_model_name_or_path=f"/gone/{name}")
    one.found(code, name, base_quantization=flag)


@pytest.fixture
def on_stored_4bit(case):
    """A LoRA that was trained on a stored repo, which keeps one block whole. `base` is its 16-bit sibling."""
    one = case(**SIZES)
    oracle, config = as_loaded(one, "nf4", llm_int8_skip_modules=["lm_head", "model.layers.0.mlp"])
    config.save_pretrained(one.root / "stored")
    edit_json(one.train(model=oracle).adapter_config, base_model_name_or_path=str(one.root / "stored"))
    return one


@pytest.mark.parametrize("flag", [None, "nf4"])
def test_a_layer_that_the_named_base_keeps_whole_stays_whole(on_stored_4bit, flag):
    one, name = on_stored_4bit, "model.layers.0.mlp.up_proj.weight"
    assert weights(one.merge(strict=True, base_quantization=flag).path)[name].equal(weights(one.base)[name])
    assert one.error() < 0.04


def test_another_4bit_repo_of_the_same_model_is_not_the_named_one(on_stored_4bit):
    one, settings = on_stored_4bit, tf.BitsAndBytesConfig(**KINDS["nf4"])
    tf.AutoModelForCausalLM.from_pretrained(one.base, quantization_config=settings).save_pretrained(one.base)
    one.found("quantization-differs", f"pass {one.root / 'stored'} as --base")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_settings_that_old_peft_listed_in_its_readme(case, newline):
    one = case(**SIZES)
    oracle, config = as_loaded(one, "nf4")
    listed = [f"- {name}: {value}" for name, value in config.quantization_config.to_dict().items()]
    lines = ["## Training procedure", "", "The following `bitsandbytes` quantization config was used during training:"]
    (one.train(model=oracle).adapter / "README.md").write_bytes(newline.join(lines + listed).encode())
    one.merge(strict=True)
    assert one.error() < 0.04


def test_a_quantized_base_is_not_quantized_again(case):
    one = case(**SIZES)
    oracle, config = as_loaded(one, "nf4")
    tf.AutoModelForCausalLM.from_pretrained(one.base, quantization_config=config.quantization_config).save_pretrained(
        one.base
    )
    one.train(model=oracle)
    config.save_pretrained(one.adapter)
    assert "base_quantization" not in one.check(strict=True).manifest["contents"]["options"]
    one.refused("quantized already", base_quantization="int8", overwrite=True)


def test_olora_is_refused_since_training_quantized_the_base_that_it_moved(case):
    case().train(lora(init_lora_weights="olora")).refused("olora on a bitsandbytes base", base_quantization="nf4")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("experts_too", [False, True])
def test_axolotls_recipe_says_whether_the_experts_were_quantized(case, family, experts_too):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    one = case(family, **SIZES)
    oracle, config = as_loaded(one, "nf4")
    for name, parameter in oracle.named_parameters():
        if experts_too and parameter.ndim == 3:
            assert "experts" in name
            rounded = dequantize_4bit(*quantize_4bit(parameter.data.bfloat16().flatten(0, 1), quant_type="nf4"))
            parameter.data = rounded.view_as(parameter).float()
    expected = {name: value.clone() for name, value in oracle.state_dict().items()}
    one.train(model=oracle)
    config.save_pretrained(one.adapter)
    recipe = f"quantize_moe_experts: {experts_too}\nbnb_config_kwargs:\n  bnb_4bit_use_double_quant: false\n"
    (one.adapter / "README.md").write_text(f"axolotl version: `0.21.0`\n```yaml\n{recipe}```\n")
    restored = materialize(one.base, one.adapter, scale=0, dtype="float32").path
    torch.testing.assert_close(one.load(restored).state_dict(), expected)
    one.check(strict=True)
