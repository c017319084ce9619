"""bitsandbytes and transformers, on the CPU, are the oracle."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from support.cases import ENGINES, edit_tensors, lora, read_json, weights
from support.quantizers import decoded_by_bitsandbytes, to_block_fp8, to_mxfp4
from support.tiny_models import FAMILIES, save_adapter
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from peft_materialize import materialize, merged, verify
from peft_materialize.merge.compute.kernels import measure

BITSANDBYTES = {
    "nf4": dict(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "nf4 twice": dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "nf4 stored as bf16": dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage="bfloat16"),
    "fp4": dict(load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "int8": dict(load_in_8bit=True),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(measure, "CPU_TILE", 700)


def check_against(one, dequantized, config):
    """The base's values equal the oracle's, and the merge equals LoRA live on them."""
    plain = {name: value.detach().float().clone() for name, value in dequantized.state_dict().items()}
    dequantized_count = dequantized.num_parameters()
    one.train(config, dequantized.float().eval()).check()
    assert "quantization_config" not in read_json(one.output / "config.json")
    assert {tensor.dtype for tensor in weights(one.output).values()} == {torch.bfloat16}
    untouched = materialize(one.base, one.adapter, one.root / "zero", scale=0, dtype="float32").path
    torch.testing.assert_close(one.load(untouched).state_dict(), plain, rtol=1e-6, atol=0)
    lazy = merged(one.base, one.adapter)
    assert lazy.param_count == dequantized_count
    torch.testing.assert_close(dict(lazy), weights(one.output), rtol=0, atol=0)


def to_bitsandbytes(one, kind, **options):
    """Returns the model of floats that bitsandbytes decodes the base to."""
    settings = tf.BitsAndBytesConfig(**BITSANDBYTES[kind], **options)
    quantized = tf.AutoModelForCausalLM.from_pretrained(
        one.base, quantization_config=settings, device_map="cpu", dtype="bfloat16"
    )
    oracle = decoded_by_bitsandbytes(quantized, one.load())
    quantized.save_pretrained(one.base)
    one.quantized = quantized
    return oracle


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_lora_on_a_quantized_head_which_peft_saves_with_it(case, kind):
    # Whole blocks in each row, without which bitsandbytes' AVX-512 kernel decodes wrongly.
    one, config = case(hidden_size=64, intermediate_size=128), lora(target_modules=["q_proj", "lm_head"])
    oracle = to_bitsandbytes(one, kind, llm_int8_skip_modules=["o_proj"])
    save_adapter(one.quantized, config, one.adapter)
    packed = {key: value.clone() for key, value in load_file(one.adapter_file).items() if "lm_head.base_layer" in key}
    assert len(packed) > 1
    one.train(config, oracle)
    edit_tensors(one.adapter_file, lambda tensors: tensors | packed)
    one.check()
    assert verify(one.root / "exact-stream", logits=True).logits["kl_ratio"] < 1e-4
    if kind == "int8":
        edit_tensors(one.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if k.endswith(".weight")})
        one.refused("lm_head.weight", "without their scales", output=one.root / "other")


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_bitsandbytes_on_conv1d_layers(case, kind):
    one = case("gpt2", n_embd=128)
    original = one.load().state_dict()
    oracle = to_bitsandbytes(one, kind)
    torch.testing.assert_close(oracle.state_dict(), original, rtol=0, atol=0.02)  # the square ones are the right way up
    check_against(one, oracle, lora(target_modules=["attn.c_proj"]))


@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_bitsandbytes(case, kind):
    one = case(hidden_size=128, intermediate_size=192, head_dim=32)
    oracle = to_bitsandbytes(one, kind)
    assert weights(one.base)["model.layers.0.mlp.up_proj.weight"].nbytes <= 128 * 192
    check_against(one, oracle, lora(use_dora=kind == "fp4"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_block_fp8(case, family, monkeypatch):
    # transformers 5.16.1 fails on its own plan for tensor parallelism, which has no part in dequantizing.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "update_tp_plan", lambda self, config: config, raising=False)
    one = case(family)
    oracle = one.load()
    to_block_fp8(one, 8)
    settings = tf.FineGrainedFP8Config(weight_block_size=(8, 8), dequantize=True)
    loaded = FAMILIES[family][0].from_pretrained(one.base, quantization_config=settings, dtype=torch.float32)
    oracle.load_state_dict(loaded.state_dict())
    check_against(one, oracle, lora(target_modules="all-linear"))


def test_block_fp8_with_ragged_blocks(case):
    one = case()
    oracle = one.load()
    oracle.load_state_dict(to_block_fp8(one, 20), strict=False)
    check_against(one, oracle, lora())


def test_mxfp4(case):
    one = case("gpt_oss", hidden_size=64, intermediate_size=96)
    oracle = one.load()
    to_mxfp4(one)
    settings = tf.Mxfp4Config(dequantize=True)
    oracle.load_state_dict(tf.AutoModelForCausalLM.from_pretrained(one.base, quantization_config=settings).state_dict())
    check_against(one, oracle, lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]))


@pytest.mark.parametrize("engine", ENGINES)
def test_packed_values_without_their_scales_are_never_merged_into(trained, engine):
    to_block_fp8(trained, 8)
    edit_tensors(
        trained.base / "model.safetensors", lambda t: {k: v for k, v in t.items() if "q_proj.weight_scale" not in k}
    )
    trained.refused("q_proj.weight", "unquantized base", engine=engine)


def test_the_callers_default_dtype_and_device_change_nothing(trained):
    to_block_fp8(trained, 8)
    model = merged(trained.base, trained.adapter, rounding="stochastic", dtype="float16")
    expected = dict(model)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            tensors = dict(model)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
