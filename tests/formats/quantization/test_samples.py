"""Models that each quantizer's own library wrote, against what its own decoder made of them."""

import pytest
import torch
from support.cases import edit_json, edit_tensors, lora, read_json, weights
from support.quantizers import SAMPLE_SIZES, SAMPLES, digest, sample

from peft_materialize import materialize
from peft_materialize.merge.compute.kernels import measure

NAMES = sorted(path.parent.name for path in SAMPLES.glob("*/decoded.json"))


@pytest.fixture
def quantized(case, monkeypatch):
    """quantized(name) is a case on that sample, with an adapter of the right shapes."""
    monkeypatch.setattr(measure, "CPU_TILE", 700)

    def make(name):
        family = read_json(SAMPLES / name / "config.json")["model_type"]
        return sample(case(family, **SAMPLE_SIZES[family]).train(), name)

    return make


def edit_settings(one, **changes):
    settings = read_json(one.base / "config.json")["quantization_config"]
    edit_json(one.base / "config.json", quantization_config=settings | changes)


def as_floats(one):
    return materialize(one.base, one.adapter, one.root / "floats", scale=0, dtype="float32", overwrite=True)


def assert_decoded(folder, name):
    floats, expected = weights(folder), read_json(SAMPLES / name / "decoded.json")
    assert {key: digest(floats[key]) for key in expected} == expected


@pytest.mark.parametrize("name", NAMES)
def test_every_value_is_the_librarys_own_and_the_merge_is_live_on_them(quantized, name):
    one = quantized(name)
    floats = as_floats(one).path
    assert_decoded(floats, name)
    _, report = type(one.load(floats)).from_pretrained(floats, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    result = one.train(lora(target_modules="all-linear"), one.load(floats)).check()
    assert not {"quantization", "quantization_config"} & read_json(one.output / "config.json").keys()
    assert "hf_quant_config.json" not in result.manifest["files"] and result.manifest["dequantized"]


@pytest.mark.parametrize(
    "name, lost",
    [
        ("llmcompressor-fp8-dynamic", "its activations quantized"),
        ("modelopt-nvfp4", "its activations quantized"),
        ("modelopt-fp8-kv-cache", "its activations and its KV cache quantized"),
    ],
)
def test_what_was_quantized_only_when_serving_is_named(quantized, name, lost):
    [note] = quantized(name).merge().findings
    assert lost in note.message


@pytest.mark.parametrize("name", ["llmcompressor-nvfp4-moe", "auto-round-awq", "gptqmodel-act-order", "mlx-4bit"])
def test_a_base_with_only_its_weights_quantized_gets_no_warning(quantized, name):
    assert quantized(name).merge().findings == []


def test_an_older_modelopt_export_has_its_settings_in_a_side_file(quantized):
    one = quantized("modelopt-nvfp4")
    edit_json(one.base / "config.json", quantization_config=None)
    assert_decoded(as_floats(one).path, "modelopt-nvfp4")
    kept = one.merge(quantize="keep")
    settings = read_json(kept.path / "config.json")["quantization_config"]
    assert "model.layers.0.self_attn.k_proj" in settings["quantization"]["exclude_modules"]
    assert read_json(kept.path / "hf_quant_config.json")["quantization"] == settings["quantization"]


ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    "name, settings, words",
    [
        ("llmcompressor-fp8-dynamic", dict(transform_config=ROTATION), "hadamard rotation that is applied at run time"),
        ("llmcompressor-fp8-dynamic", dict(format="marlin-24"), "marlin-24"),
        ("llmcompressor-fp8-dynamic", dict(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("llmcompressor-fp8-dynamic", dict(config_groups=["Linear"]), "compressed-tensors settings"),
        ("gptqmodel-act-order", dict(checkpoint_format="marlin"), "gptq in the format marlin"),
        ("gptqmodel-act-order", dict(rotation="hadamard"), "hadamard rotation"),
        ("gptqmodel-act-order", dict(bits=8), "wrong sizes"),
        ("gptqmodel-act-order", dict(group_size=16), "wrong sizes"),
        ("gptqmodel-act-order", dict(bits=5), "gptq in 5 bits"),
        ("auto-round-awq", dict(version="gemv"), "awq in the layout gemv"),
        ("auto-round-awq", dict(group_size=0.5), "awq tensors around"),
        ("auto-round-awq", dict(quant_method="hqq"), "quantized with hqq"),
        ("modelopt-nvfp4", dict(quant_algo="NVFP4_SVD"), "NVFP4_SVD"),
        ("mlx-4bit", dict(mode="mxfp4"), "MLX's mode mxfp4"),
    ],
)
def test_what_cannot_be_undone_is_refused_by_name(quantized, name, settings, words):
    one = quantized(name)
    edit_settings(one, **settings)
    one.refused(words, "unquantized base")


def test_a_rotation_that_is_folded_into_the_weights_is_no_obstacle(quantized):
    one = quantized("llmcompressor-fp8-dynamic")
    folded = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_input"}]}
    edit_settings(one, transform_config={"config_groups": {"R1": folded}})
    assert_decoded(as_floats(one).path, "llmcompressor-fp8-dynamic")


@pytest.mark.parametrize(
    "name, part",
    [
        ("llmcompressor-fp8-dynamic", "weight_scale"),
        ("llmcompressor-int4-zero-points", "weight_scale"),
        ("llmcompressor-int4-zero-points", "weight_zero_point"),
        ("llmcompressor-nvfp4-moe", "weight_global_scale"),
        ("compressed-tensors-group-order", "weight_g_idx"),
        ("gptqmodel-act-order", "g_idx"),
        ("auto-round-awq", "qzeros"),
        ("auto-round-awq", "qweight"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("mlx-4bit", "scales"),
        ("mlx-4bit", "biases"),
    ],
)
def test_a_layer_that_lacks_a_part_is_refused(quantized, name, part):
    one = quantized(name)
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors.pop(f"model.layers.0.self_attn.o_proj.{part}"))
    one.refused("o_proj", "unquantized base")


@pytest.mark.parametrize(
    "name, extra, shape, words",
    [
        ("modelopt-nvfp4", "model.layers.0.mlp.up_proj.pre_quant_scale", (64,), "applied at run time"),
        ("auto-round-awq", "model.layers.0.mlp.act.scales", (128,), "applied at run time"),
        ("mlx-4bit", "model.layers.0.linear_attn.conv1d.weight", (64, 4, 1), "arrangement of MLX's own"),
    ],
)
def test_a_tensor_that_changes_what_the_others_mean_is_refused(quantized, name, extra, shape, words):
    one = quantized(name)
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors | {extra: torch.ones(shape)})
    one.refused(extra, words)


def test_a_group_order_that_points_nowhere_is_refused(quantized):
    one = quantized("gptqmodel-act-order")
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors["model.layers.0.mlp.up_proj.g_idx"].add_(1))
    one.refused("up_proj", "g_idx")
