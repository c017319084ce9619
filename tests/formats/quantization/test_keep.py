"""`--quantize keep`. What vLLM makes of these outputs is in test_in_vllm.py."""

import pytest
import torch
import transformers as tf
from support.cases import ENGINES, TOLERANCE, edit_json, lora, read_json, weights
from support.quantizers import SAMPLE_SIZES, SIZES, compress, load_compressed, sample, to_block_fp8, to_mxfp4
from support.tiny_models import logits
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from peft_materialize import materialize, merged, verify

INT4 = dict(weights=dict(num_bits=4, strategy="group", group_size=32, symmetric=False))
QKV = {f"model.layers.{layer}.self_attn.{x}_proj" for layer in (0, 1) for x in "qkv"}
EXPERTS = ["1.mlp.experts.down_proj"]


def rewritten(one):
    """The layers that are not the base's own bytes, under the base's own names."""
    before, after = (
        {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for name, t in weights(folder).items()}
        for folder in (one.base, one.output)
    )
    return {name.rpartition(".")[0] for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def settings_of(folder):
    return read_json(folder / "config.json").get("quantization_config")


def assert_live(one, model):
    assert (logits(model.float().eval()) - one.live).norm() / (one.plain - one.live).norm() < TOLERANCE


def on_compressed(case, family="llama", scheme="FP8_DYNAMIC", config=None, **sizes):
    one = case(family, **sizes or SIZES)
    compress(one.base, scheme)
    return one.train(config, load_compressed(family, one.base))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "W8A8", "NVFP4", INT4], ids=str)
def test_only_the_changed_layers_and_what_vllm_fuses_with_them_become_floats(case, scheme, engine):
    one = on_compressed(case, scheme=scheme)
    manifest = one.merge(quantize="keep", engine=engine, verify=True).manifest
    assert rewritten(one) == QKV
    assert [name for name in weights(one.output) if "0.self_attn.k_proj" in name] == [
        "model.layers.0.self_attn.k_proj.weight"
    ]
    before = settings_of(one.base)
    assert settings_of(one.output) == before | {"ignore": before["ignore"] + sorted(QKV)}
    assert_live(one, load_compressed("llama", one.output))
    assert manifest["param_count"] == one.live_model.unload().num_parameters()
    assert (manifest["dtype"], manifest["warnings"], manifest["delta_kept"]) == ("bfloat16", [], pytest.approx(1, 0.02))
    assert "dequantized" not in manifest and verify(one.output, logits=True).logits["kl_ratio"] < 0.01


@pytest.mark.parametrize(
    "config, expected",
    [
        (lora(target_modules=["o_proj"], layers_to_transform=[1]), {"model.layers.1.self_attn.o_proj"}),
        (
            lora(target_modules=["up_proj"], layers_to_transform=[0]),
            {"model.layers.0.mlp.up_proj", "model.layers.0.mlp.gate_proj"},
        ),
        (lora(target_modules=["lm_head"]), {"lm_head"}),
        (
            lora(target_modules=["lm_head"], modules_to_save=["1.mlp.down_proj"]),
            {"lm_head", "model.layers.1.mlp.down_proj"},
        ),
    ],
)
def test_what_is_rewritten_follows_the_adapter(case, config, expected):
    one = on_compressed(case, config=config)
    one.merge(quantize="keep")
    assert rewritten(one) == expected
    assert_live(one, load_compressed("llama", one.output))


def test_attention_lora_on_a_moe_leaves_the_experts_alone(case):
    one = on_compressed(case, "qwen3_moe")
    one.merge(quantize="keep", max_shard_size="40KB")
    assert rewritten(one) == QKV
    assert_live(one, load_compressed("qwen3_moe", one.output))
    lazy = merged(one.base, one.adapter, quantize="keep")
    torch.testing.assert_close(dict(lazy), weights(one.output), rtol=0, atol=0)


def test_the_experts_of_a_block_are_stored_alike(case):
    one = on_compressed(case, "qwen3_moe", config=lora(target_modules=[], target_parameters=EXPERTS))
    one.merge(quantize="keep")
    expected = {f"model.layers.1.mlp.experts.{e}.{x}_proj" for e in range(3) for x in ("gate", "up", "down")}
    assert rewritten(one) == expected and expected < set(settings_of(one.output)["ignore"])
    assert_live(one, load_compressed("qwen3_moe", one.output))


def test_a_multimodal_models_layers_are_listed_as_on_disk_and_as_in_memory(case):
    one = case("llava")
    compress(one.base, "FP8_DYNAMIC", ignore=["lm_head", "re:.*vision.*", "re:.*projector.*"])
    one.train(lora(target_modules=r".*language_model.*0.self_attn.o_proj"), load_compressed("llava", one.base))
    one.merge(quantize="keep")
    names = ["language_model.model.layers.0.self_attn.o_proj", "model.language_model.layers.0.self_attn.o_proj"]
    assert settings_of(one.output)["ignore"][3:] == names
    assert_live(one, load_compressed("llava", one.output))


def test_a_new_head_is_left_out_of_the_scheme(case):
    one = case(**SIZES)
    compress(one.base, "FP8_DYNAMIC")
    model = tf.AutoModelForSequenceClassification.from_config(load_compressed("llama", one.base).config)
    one.train(lora(task_type="SEQ_CLS"), model.eval()).merge(quantize="keep")
    assert "score" in settings_of(one.output)["ignore"]


def test_an_adapter_on_every_layer_leaves_floats_and_says_so(case):
    one = on_compressed(case, scheme=INT4, config=lora(target_modules="all-linear"))
    [note] = one.merge(quantize="keep").findings
    assert "every one of them changes" in note.message and settings_of(one.output) is None and one.error() < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("listed", [{}, {"ignored_layers": ["lm_head"]}])
def test_block_fp8(case, family, listed, monkeypatch):
    # transformers 5.16.1 fails on its own plan for tensor parallelism, which has no part in dequantizing.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "update_tp_plan", lambda self, config: config, raising=False)
    one = case(family)
    oracle = one.load()
    to_block_fp8(one, 8)
    edit_json(one.base / "config.json", quantization_config=settings_of(one.base) | listed)

    def load(folder):
        settings = tf.FineGrainedFP8Config(weight_block_size=(8, 8), dequantize=True)
        return tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, dtype=torch.float32)

    oracle.load_state_dict(load(one.base).state_dict())
    one.train(lora(), oracle).merge(quantize="keep")
    assert rewritten(one) == QKV
    for key in ("modules_to_not_convert", *listed):
        assert QKV | {"lm_head"} <= set(settings_of(one.output)[key])
    assert_live(one, load(one.output))


def test_mxfp4_keeps_all_its_experts_or_none(case):
    one = case("gpt_oss", hidden_size=64, intermediate_size=96)
    oracle = one.load()
    to_mxfp4(one)

    def load(folder):
        return tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=tf.Mxfp4Config(dequantize=True))

    oracle.load_state_dict(load(one.base).state_dict())
    one.train(lora(), oracle).merge(quantize="keep")
    assert rewritten(one) == {name for name in QKV if "k_proj" not in name}
    assert settings_of(one.output) == settings_of(one.base)
    floats = materialize(one.base, one.adapter).path
    torch.testing.assert_close(load(one.output).float().state_dict(), one.load(floats).state_dict(), rtol=0, atol=0)
    one.train(lora(target_modules=[], target_parameters=EXPERTS), one.live_model.unload())
    [note] = one.merge(quantize="keep").findings
    assert "vLLM cannot load mxfp4" in note.message and settings_of(one.output) is None and one.error() < TOLERANCE


@pytest.mark.parametrize("kind", [dict(load_in_4bit=True), dict(load_in_8bit=True)], ids=str)
def test_bitsandbytes(case, kind):
    one = case(**SIZES).train()
    settings = tf.BitsAndBytesConfig(**kind)
    tf.AutoModelForCausalLM.from_pretrained(one.base, quantization_config=settings).save_pretrained(one.base)
    one.merge(quantize="keep", verify=True)
    model, report = tf.AutoModelForCausalLM.from_pretrained(one.output, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert {name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear} == QKV | {"lm_head"}


@pytest.mark.parametrize("name", ["auto-round-awq", "gptqmodel-act-order", "modelopt-nvfp4", "modelopt-fp8-kv-cache"])
def test_other_formats(case, name):
    one = sample(case(**SAMPLE_SIZES["llama"]).train(), name)
    one.merge(quantize="keep", verify=True)
    assert rewritten(one) == {name for name in QKV if ".0." in name}
    in_attention = {name.partition("self_attn.")[2] for name in weights(one.output) if "self_attn.k_proj" in name}
    assert in_attention == {"k_proj.weight"} | ({"k_proj.k_scale"} if "kv-cache" in name else set())


def test_a_base_that_cannot_be_kept_is_refused(case):
    one = case(**SAMPLE_SIZES["llama"]).train()
    one.refused("stored as floats", "--quantize fp8", quantize="keep")
    one.refused("--quantize", "none, keep", quantize="int4")
    sample(one, "mlx-4bit").refused("quantized with mlx", "--quantize fp8", quantize="keep")


def test_the_flag_is_in_the_key_only_when_it_is_set(case):
    one = on_compressed(case)
    manifests = [materialize(one.base, one.adapter, quantize=way).manifest for way in (None, "none", "keep", "fp8")]
    assert [manifest["key"] for manifest in manifests].count(manifests[0]["key"]) == 2
    assert "quantize" not in manifests[1]["contents"]["options"] and manifests[2]["key"] != manifests[3]["key"]
