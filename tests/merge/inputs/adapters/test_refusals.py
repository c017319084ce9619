import shutil

import pytest
import torch
from peft import VeraConfig
from support.cases import ENGINES, edit_json, edit_tensors, lora, weights
from support.tiny_models import save_base

from peft_materialize import MaterializeError, materialize

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def without(text):
    return lambda tensors: {key: value for key, value in tensors.items() if text not in key}


DAMAGE = {
    "empty": (without(""), ["empty"]),
    "zero-3": (lambda t: {key: torch.empty(0) for key in t}, ["ZeRO-3", "zero_to_fp32"]),
    "flat": (lambda t: {key: value.flatten() for key, value in t.items()}, ["flat", "gather"]),
    "nan": (lambda t: t[B][3].fill_(torch.nan), [B, "NaN"]),
    "infinity": (lambda t: t[A][1, 2].fill_(-torch.inf), [A, "infinity"]),
    "unknown layer": (
        lambda t: t | {key.replace("layers.0", "layers.7"): t[key] for key in (A, B)},
        ["2 of 10", "layers.7.self_attn.q_proj.lora_A.weight", "nearest in the base: model.layers.1.self_attn.q_proj"],
    ),
    "another tower": (
        lambda t: t | {key.replace("model.layers", "mtp.layers"): t[key] for key in (A, B)},
        ["mtp.layers"],
    ),
    "unknown part": (lambda t: t | {f"{Q}.lora_C.weight": t[A]}, ["lora_C", "--ignore-keys"]),
    "no B": (without(B), [B, "missing"]),
    "no A": (without(A), [A, "missing"]),
    "stray magnitude": (lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(32)}, ["use_dora is not set"]),
    "one stage": (without("layers.1."), ["model.layers.1.self_attn.q_proj", "--allow-partial"]),
    "twice": (lambda t: t | {A.replace(".weight", ".other.weight"): 2 * t[A]}, ["two values"]),
    "ranks": (lambda t: t | {A: t[A][:2]}, ["shapes differ", "[2, 32]", "[32, 4]"]),
    "integers": (lambda t: t | {A: t[A].int()}, [A, "not a float"]),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_tensors(trained, name, engine):
    change, words = DAMAGE[name]
    edit_tensors(trained.adapter_file, change)
    trained.refused(*words, engine=engine, output=trained.root / "new" / "parents" / "output")


@pytest.mark.parametrize(
    "fields, words",
    [
        (dict(lora_alpha=0), ["lora_alpha is 0"]),
        (dict(lora_alpha=None), ["lora_alpha is missing"]),
        (dict(alpha_pattern={"v_proj": 0}), ["alpha is 0", "v_proj"]),
        (dict(r=8), ["rank 4", "says 8"]),
        (dict(use_dora=True), ["lora_magnitude_vector is missing"]),
        (dict(use_rslora="false"), ["use_rslora", "true or false"]),
        (dict(target_modules="("), ["target_modules", "regular expression"]),
        (dict(modules_to_save=["lm_head"]), ["lm_head.weight", "--allow-partial"]),
        (dict(trainable_token_indices=[1]), ["embed_tokens", "--allow-partial"]),
    ],
)
def test_a_config_that_does_not_fit_the_tensors(trained, fields, words):
    edit_json(trained.adapter_config, **fields)
    trained.refused(*words)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_allow_partial_and_ignore_keys_are_recorded(trained, targets):
    edit_json(trained.adapter_config, target_modules=targets)
    skipped = trained.merge(ignore_keys=r"layers\.1\.").manifest
    assert len(skipped["left_out"]) == 4 and skipped["options"]["ignore_keys"] == [r"layers\.1\."]
    expected = weights(trained.output)
    edit_tensors(trained.adapter_file, without("layers.1."))
    trained.refused("--allow-partial", overwrite=True)
    for engine in ENGINES:
        result = materialize(trained.base, trained.adapter, trained.root / engine, engine=engine, allow_partial=True)
        assert len(result.manifest["missing_layers"]) == 2 and result.manifest["options"]["allow_partial"]
        torch.testing.assert_close(weights(result.path), expected, rtol=0, atol=0)
    with pytest.raises(MaterializeError, match="--allow-partial"):  # a hit does not stand in for the flag
        materialize(trained.base, trained.adapter, result.path)


def test_the_wrong_base(trained):
    edit_json(trained.adapter_config, base_model_name_or_path="org/the-real-base")
    wider = save_base("llama", trained.root / "wider", hidden_size=48)
    trained.refused("shapes differ", "[32, 32]", "[32, 48]", "org/the-real-base", base=wider)


def test_lora_bias_on_a_layer_without_one(case):
    case().train(lora(lora_bias=True)).refused("lora_bias", "has no bias")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype, factor", [("float16", 1e4), ("bfloat16", 1e20)])
def test_overflow(trained, engine, dtype, factor):
    edit_tensors(trained.adapter_file, lambda t: t | {key: t[key].abs() * factor * 10 for key in (A, B)})
    trained.refused("overflow", "layers.0.self_attn.q_proj.weight", dtype, dtype=dtype, engine=engine)


@pytest.mark.parametrize("dora", [False, True])
def test_an_untrained_adapter_is_refused_until_accepted(case, dora):
    one = case().train(lora(use_dora=dora), std=0)
    changes = [tensor["relative_change"] for tensor in one.found("changes-nothing").manifest["tensors"].values()]
    assert changes == pytest.approx([0] * 4, abs=3e-7 if dora else 0)  # DoRA divides by a norm and multiplies again
    torch.testing.assert_close(weights(one.output), weights(one.base), rtol=0, atol=0)


def test_swapped_inputs(trained):
    trained.refused("swapped", base=trained.adapter, adapter=trained.base)
    trained.refused("is an adapter", base=trained.adapter)
    trained.refused("is a whole model", adapter=trained.base)


def test_a_run_folder_lists_its_checkpoints(trained):
    for step in (100, 20):
        shutil.copytree(trained.adapter, trained.root / "run" / f"checkpoint-{step}")
    trained.refused("run folder", "checkpoint-20, checkpoint-100", adapter=trained.root / "run")


@pytest.mark.parametrize("flag", ["base", "adapter"])
@pytest.mark.parametrize("path", ["/no/such", "./typo", "~/no such folder", "adapter/typo"])
def test_a_mistyped_path_is_not_taken_for_a_hub_id(trained, flag, path, monkeypatch):
    monkeypatch.chdir(trained.root)
    trained.refused("no such file or folder", "check the path", **{flag: path})


def test_home_and_spaces_in_paths(trained, monkeypatch):
    monkeypatch.setenv("HOME", str(trained.root))
    trained.adapter.rename(trained.root / "my adapter")
    assert materialize("~/base/", "~/my adapter", "~/my output").path == trained.root / "my output"
    assert trained.error(trained.root / "my output") < 0.04


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_trained_biases_that_were_not_saved(case, bias):
    one = case(attention_bias=True).train(lora(bias=bias))
    edit_tensors(one.adapter_file, lambda tensors: {key: value for key, value in tensors.items() if "bias" not in key})
    one.refused("q_proj.bias", "--allow-partial")


def test_part_of_an_adapter_whose_projections_were_not_saved(case):
    one = case().train(VeraConfig(r=8, target_modules=["q_proj", "down_proj"], save_projection=False))
    one.refused("save_projection", ignore_keys="down_proj")
