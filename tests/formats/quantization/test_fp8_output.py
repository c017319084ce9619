"""`--quantize fp8`. transformers and compressed-tensors load each output."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file
from support.cases import ENGINES, codes, edit_tensors, lora, read_json, snapshot, weights
from support.quantizers import SAMPLE_SIZES, SIZES, compress, load_compressed, need_compressed_tensors, sample
from support.tiny_models import MAIN_FAMILIES, logits

from peft_materialize import materialize, merged, verify
from peft_materialize.common.errors import CheckFailed
from peft_materialize.merge.compute.kernels import measure
from peft_materialize.merge.compute.kernels.fp8 import _codes

WIDE = SIZES | dict(hidden_size=256, intermediate_size=256, head_dim=64)
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(measure, "CPU_TILE", 1 << 14)


def values(folder):
    """Each FP8 matrix, as a kernel computes with it."""
    stored = weights(folder)
    return {
        name: stored[name].float() * stored[f"{name}_scale"].float() for name in stored if f"{name}_scale" in stored
    }


def deltas(one):
    factors = load_file(one.adapter_file)
    return {
        key.removeprefix("base_model.model.").replace(".lora_A", ""): 2
        * factors[key.replace("_A", "_B")]
        @ factors[key]
        for key in factors
        if "lora_A" in key
    }


def share_kept(one, before, after):
    changes = deltas(one)
    kept = sum(((after[name] - before[name]) * delta).sum() for name, delta in changes.items())
    return float(kept / sum(delta.square().sum() for delta in changes.values()))


def faintly_trained(case, scheme, std=3e-4):
    one = case(**WIDE).train(lora(target_modules="all-linear"), std=std)
    if scheme:
        compress(one.base, scheme)
    return one


def test_the_config_is_compressed_tensors_own_fp8_dynamic(trained):
    need_compressed_tensors()
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    manifest = trained.merge(quantize="fp8").manifest
    config = QuantizationConfig.model_validate(read_json(trained.output / "config.json")["quantization_config"])
    [ours], theirs = config.config_groups.values(), preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    assert (ours.weights, ours.input_activations) == (theirs.weights, theirs.input_activations)
    assert config.ignore == ["lm_head"] and manifest["options"]["rounding"] == "auto"
    assert manifest["param_count"] == trained.load().num_parameters() and manifest["tensors_merged"] == 4


@pytest.mark.parametrize("engine", ENGINES)
def test_each_value_is_the_merge_rounded_once(trained, engine):
    exact = weights(materialize(trained.base, trained.adapter, dtype="float32").path)
    stored = weights(trained.merge(quantize="fp8", engine=engine, max_shard_size="3KB").path)
    for name in (name for name in exact if "_proj" in name):
        scales = (exact[name].abs().amax(1, keepdim=True) / 448).bfloat16()
        assert stored[f"{name}_scale"].equal(scales)
        assert stored[name].float().equal((exact[name] / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("family", sorted(MAIN_FAMILIES.keys() - {"gpt2"}))
def test_each_family_loads_with_every_matrix_within_one_step_of_the_merge(case, family):
    one = case(family).train(lora(target_modules="all-linear"))
    exact = one.load(materialize(one.base, one.adapter, dtype="float32").path).state_dict()
    result = one.merge(quantize="fp8")
    torch.testing.assert_close(load_compressed(family, one.output).state_dict(), exact, rtol=2**-4 + 2**-7, atol=1e-5)
    stored = weights(one.output)
    quantized = [name for name in stored if stored[name].dtype == torch.float8_e4m3fn]
    floats = ("vis", "embed", "head", "shared.", "gate.weight", "router", "projector")
    assert quantized and not [name for name in quantized if any(word in name for word in floats)]
    has_stacks = any(tensor.ndim == 3 and "experts" in name for name, tensor in stored.items())
    assert codes(result) == ["left-as-floats"] * has_stacks


def test_a_model_with_no_linear_layer_is_refused(case):
    case("gpt2").train(lora(target_modules=["c_attn"])).refused("no linear layer", quantize="fp8")


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "NVFP4A16"])
def test_a_change_far_below_one_step_survives_on_a_quantized_base(case, scheme):
    one = faintly_trained(case, scheme)
    manifest = one.merge(quantize="fp8").manifest
    untrained = materialize(one.base, one.adapter, quantize="fp8", scale=0).path
    assert manifest["options"]["rounding"] == "stochastic"
    assert manifest["delta_kept"] == pytest.approx(share_kept(one, values(untrained), values(one.output)), abs=1e-3)
    assert manifest["delta_kept"] == pytest.approx(1, abs=0.1)


def test_rounding_to_nearest_on_request_loses_it_and_says_so(case, caplog):
    one = faintly_trained(case, "FP8_DYNAMIC")
    manifest = one.merge(quantize="fp8", rounding="nearest").manifest
    assert manifest["delta_kept"] == pytest.approx(share_kept(one, values(one.base), values(one.output)), abs=1e-3)
    assert manifest["delta_kept"] < 0.2 and "[rounding-loss]" in caplog.text
    with pytest.raises(CheckFailed, match="rounding to FP8 keeps"):
        one.merge(quantize="fp8", rounding="nearest", min_delta_kept=0.5)
    with pytest.raises(CheckFailed, match="FP8's own error"):
        verify(one.output, logits=True)


def test_on_a_float_base_both_checks_compare_with_that_base_in_fp8(case):
    one = faintly_trained(case, None, std=0.02)
    manifest = one.merge(quantize="fp8", verify=True).manifest
    untrained = materialize(one.base, one.adapter, quantize="fp8", scale=0).path
    assert manifest["delta_kept"] == pytest.approx(share_kept(one, values(untrained), values(one.output)), abs=1e-3)
    # An output that holds none of the training is then exactly as far from the live model as the base is.
    one.train(lora(target_modules="all-linear"), std=1e-12)
    manifest = one.merge(quantize="fp8", verify=True, tolerance=2, accept="changes-nothing").manifest
    assert manifest["logits"]["kl_ratio"] == pytest.approx(1, 0.01)
    assert logits(load_compressed("llama", one.output)).equal(logits(load_compressed("llama", untrained)))


@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
def test_noise_that_swamps_the_change_is_a_doubt(case, rounding):
    one = faintly_trained(case, None, std=0.02)
    assert codes(one.merge(quantize="fp8", rounding=rounding, scale=0.05, strict=True)) == []
    one.found("rounding-noise", "swamps the change", "drop --quantize", quantize="fp8", rounding=rounding, scale=1e-3)
    manifest = read_json(one.output / "merge_manifest.json")
    assert manifest["delta_kept"] is None
    assert manifest["rounding_noise"] > 50
    with pytest.raises(CheckFailed, match="swamps the change"):
        one.merge(quantize="fp8", rounding=rounding, scale=1e-3, min_delta_kept=0.5)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC"])
def test_an_fp8_base_gains_no_second_error(case, scheme):
    one = case(**SIZES).train()
    compress(one.base, scheme)
    one.merge(quantize="fp8", scale=0)
    torch.testing.assert_close(values(one.output), values(one.base), rtol=0, atol=0)
    one.merge(quantize="fp8", scale=20)
    for name, delta in deltas(one).items():  # rows that outgrow their scale are not clipped
        torch.testing.assert_close(values(one.output)[name], values(one.base)[name] + 20 * delta, rtol=2**-3, atol=1e-4)


@pytest.mark.parametrize("name", ["gptqmodel-act-order", "auto-round-awq", "modelopt-nvfp4", "mlx-4bit"])
def test_from_other_formats(case, name):
    one = sample(case(**SAMPLE_SIZES["llama"]).train(lora(target_modules="all-linear")), name)
    assert one.merge(quantize="fp8", verify=True).manifest["warnings"] == []
    assert load_compressed("llama", one.output).num_parameters() == one.live_model.unload().num_parameters()


def test_stochastic_rounding_picks_a_neighbour_and_is_exact_on_average():
    noise = torch.arange(1 << 16, dtype=torch.int32)
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    for low, high in itertools.pairwise(grid):
        for share, sign in ((0, 1), (1 / 64, -1), (0.75, 1)):
            value = sign * (low + share * (high - low))
            rounded = _codes(value.repeat(len(noise)), noise).double()
            assert rounded.mean() == value and set(rounded.abs().unique().tolist()) <= {float(low), float(high)}


def test_the_bytes_are_the_same_for_any_workers_and_in_memory(case):
    one = faintly_trained(case, "W4A16")
    outputs = []
    for workers in (1, 3):
        materialize(
            one.base, one.adapter, one.root / str(workers), quantize="fp8", workers=workers, max_shard_size="99KB"
        )
        outputs.append({name: sha for name, sha in snapshot(one.root / str(workers)).items() if "manifest" not in name})
    assert outputs[0] == outputs[1]
    lazy = merged(one.base, one.adapter, quantize="fp8")
    torch.testing.assert_close(dict(lazy), weights(one.root / "1"), rtol=0, atol=0)
    assert lazy.shapes[f"{UP}_scale"] == (256, 1)


def test_a_row_of_zeros_is_written_and_infinity_is_refused(trained):
    edit_tensors(trained.base / "model.safetensors", lambda tensors: tensors[UP][3].zero_())
    assert not values(trained.merge(quantize="fp8").path)[UP][3].any()
    edit_tensors(trained.base / "model.safetensors", lambda tensors: tensors[UP][3].fill_(torch.inf))
    trained.refused(UP, "FP8 cannot hold", quantize="fp8", output=trained.root / "other")


def test_a_dry_run_gives_the_size_that_is_written(trained):
    plan = materialize(trained.base, trained.adapter, quantize="fp8", dry_run=True).plan
    files = trained.merge(quantize="fp8").manifest["files"]
    assert plan["shards"] == {"model.safetensors": files["model.safetensors"]["size"]}
    assert plan["tensors"][UP]["dtype"] == "float8_e4m3fn"


def test_a_blend_can_be_written_as_fp8(trained, command):
    tuned, out = trained.merge().path, trained.root / "blend"
    code, text, _ = command("blend", trained.base, tuned, out, "--quantize", "fp8", "--json")
    assert code == 0 and json.loads(text)["delta_kept"] == pytest.approx(1, abs=0.05)
    halfway = {name: (value.float() + weights(tuned)[name]) / 2 for name, value in weights(trained.base).items()}
    torch.testing.assert_close(load_compressed("llama", out).state_dict(), halfway, rtol=2**-4 + 2**-7, atol=1e-5)
    files = [folder / "model.safetensors" for folder in (trained.base, tuned, trained.root)]
    code, _, err = command("blend", *files, "--quantize", "fp8")
    assert code == 2 and "a lone file" in err
