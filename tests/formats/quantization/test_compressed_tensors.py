"""compressed-tensors writes each base here, and its own decoder is the oracle."""

import pytest
import torch
from support.cases import edit_json, edit_tensors, lora, read_json, weights
from support.quantizers import SIZES, compress, load_compressed

from peft_materialize import materialize, merged
from peft_materialize.formats.quantization.codes import e4m3_values
from peft_materialize.merge.compute.kernels import measure

FP8 = dict(num_bits=8, type="float")
GROUPS = dict(strategy="group", group_size=32)
TOKENS = dict(num_bits=8, strategy="token", dynamic=True)
SCHEMES = {
    "fp8 by tensor": "FP8",
    "fp8 by channel": "FP8_DYNAMIC",
    "fp8 by block": dict(weights=FP8 | dict(strategy="block", block_structure=[16, 32])),
    "fp8 by ragged block": dict(weights=FP8 | dict(strategy="block", block_structure=[24, 48])),
    "fp8 in one block": "FP8_BLOCK",
    "int8": "W8A8",
    "int8 with zero points": dict(weights=dict(strategy="channel", symmetric=False), input_activations=TOKENS),
    "packed int8": dict(weights=dict(num_bits=8, strategy="channel")),
    "int4": dict(weights=GROUPS | dict(num_bits=4)),
    "int4 with zero points": dict(weights=GROUPS | dict(num_bits=4, symmetric=False)),
    "int4 by channel with zero points": dict(weights=dict(num_bits=4, strategy="channel", symmetric=False)),
    "int3 with zero points": dict(weights=GROUPS | dict(num_bits=3, symmetric=False)),
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4A16",
    "mxfp8": "MXFP8A16",
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(measure, "CPU_TILE", 700)


def assert_decoded(one, decoded):
    floats = merged(one.base, one.adapter, scale=0, dtype="float32")
    torch.testing.assert_close({name: floats[name] for name in decoded}, decoded, rtol=0, atol=0, check_dtype=False)
    assert not [name for name in floats if not name.endswith(".weight")]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_every_value_is_the_librarys_own(case, family, scheme):
    one = case(family, **SIZES, moe_intermediate_size=96).train()
    assert_decoded(one, compress(one.base, SCHEMES[scheme]))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_plain_lora_starts_from_the_librarys_own_values(case, scheme):
    one = case(**SIZES).train(lora(target_modules="all-linear"))
    edit_tensors(one.adapter / "adapter_model.safetensors", lambda tensors: {n: 1e-20 * t for n, t in tensors.items()})
    decoded = compress(one.base, SCHEMES[scheme])
    output = merged(one.base, one.adapter, dtype="bfloat16", accept="changes-nothing")
    for name, values in decoded.items():
        torch.testing.assert_close(output[name], values.bfloat16(), rtol=0, atol=1e-30)


def test_layers_with_schemes_of_their_own(case):
    one, leaves = case(**SIZES).train(), ["q_proj", "o_proj", "up_proj", "down_proj"]
    schemes = [SCHEMES[name] for name in ("nvfp4", "int4", "packed int8", "fp8 by block", "int3 with zero points")]
    choose = lambda name: next((number for number, leaf in enumerate(leaves) if leaf in name), 4)  # noqa: E731
    assert_decoded(one, compress(one.base, *schemes, choose=choose))


@pytest.mark.parametrize("scheme", ["fp8 by channel", "int4 with zero points", "nvfp4"])
def test_the_merge_is_the_model_that_transformers_trains(case, scheme):
    one = case(**SIZES)
    compress(one.base, SCHEMES[scheme])
    one.train(lora(target_modules="all-linear", use_dora=True), load_compressed("llama", one.base)).check()
    assert one.merge(verify=True).manifest["logits"]["kl_ratio"] < 0.01


def test_the_scales_of_the_kv_cache_go_unless_the_model_stays_quantized(case):
    one = case(**SIZES).train()
    compress(one.base, SCHEMES["int4"])
    scales = {f"model.layers.{layer}.self_attn.{x}_scale": torch.ones(1) for layer in (0, 1) for x in "kv"}
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors | scales)
    settings = read_json(one.base / "config.json")["quantization_config"] | {"kv_cache_scheme": FP8}
    edit_json(one.base / "config.json", quantization_config=settings)
    for quantize in ("none", "fp8"):
        [note] = one.merge(quantize=quantize).findings
        assert "its KV cache quantized" in note.message and not scales.keys() & weights(one.output).keys()
    assert not one.merge(quantize="keep").findings and scales.keys() < weights(one.output).keys()


def test_a_parameter_that_is_named_like_a_scale_stays(case):
    one, name = case(**SIZES).train(), "model.layers.0.altup.correct_output_scale"
    compress(one.base, "FP8")
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors | {name: torch.ones(64)})
    assert [key for key in merged(one.base, one.adapter) if "scale" in key] == [name]


def test_a_sparse_model_that_is_stored_dense_is_plain_floats(trained):
    edit_json(trained.base / "config.json", compression_config={"sparsity_config": {"format": "dense"}})
    assert trained.check().findings == []


def test_a_model_that_is_only_rounded_at_run_time_is_refused(case):
    one = case(**SIZES).train()
    decoded = compress(one.base, "FP8_DYNAMIC")
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors | decoded)
    one.refused("saved uncompressed")


def test_the_older_fp8_method_has_one_scale_for_each_tensor(case):
    one = case(**SIZES).train()
    decoded = compress(one.base, "FP8")
    edit_json(one.base / "config.json", quantization_config=dict(quant_method="fp8", activation_scheme="static"))
    written = weights(materialize(one.base, one.adapter, one.output, scale=0).path)
    torch.testing.assert_close({name: written[name] for name in decoded}, decoded, rtol=0, atol=0)
    assert not [name for name in written if "scale" in name]


@pytest.mark.parametrize("with_nan", [False, True])
def test_each_fp8_code_has_the_value_that_torch_gives_it(with_nan):
    codes = torch.tensor([c for c in range(256) if with_nan or c & 127 != 127], dtype=torch.uint8)
    codes = codes.view(torch.float8_e4m3fn)
    torch.testing.assert_close(e4m3_values(codes), codes.float(), rtol=0, atol=0, equal_nan=True)
