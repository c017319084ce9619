import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cases import edit_tensors, lora, snapshot, weights

from peft_materialize import verify


@pytest.fixture
def blend(tmp_path, command):
    def run(a, b, *flags):
        paths = [tmp_path / f"{name}.safetensors" for name in ("a", "b", "out")]
        save_file(a, paths[0]), save_file(b, paths[1])
        code, _, err = command("blend", *paths, "--overwrite", *flags)
        return (load_file(paths[2]) if code == 0 else code), err

    return run


def slerp(a, b, alpha):
    a, b = a.double(), b.double()
    unit_a, unit_b = a / a.norm(), b / b.norm()
    angle = 2 * math.atan2((unit_a - unit_b).norm(), (unit_a + unit_b).norm())
    return (math.sin((1 - alpha) * angle) * a + math.sin(alpha * angle) * b) / math.sin(angle)


@pytest.mark.parametrize("alpha", [0, 0.3, 1, -0.5])
@pytest.mark.parametrize("distance", [1, 1e-2, 1e-5])
def test_the_formulas(blend, alpha, distance):
    torch.manual_seed(0)
    a = torch.randn(700, 1000)
    b = 1.5 * (a + distance * torch.randn_like(a))
    for method, expected in (("lerp", a.double().lerp(b.double(), alpha)), ("slerp", slerp(a, b, alpha))):
        result = blend({"w": a}, {"w": b}, "--alpha", alpha, "--method", method)[0]["w"]
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-6)
        assert (result.equal(a), result.equal(b)) == (alpha == 0, alpha == 1)


def test_slerp_falls_back_to_lerp_and_never_gives_nan(blend):
    x, mask = torch.randn(50), torch.tensor([0, -torch.inf])
    a = {
        "parallel": x,
        "opposite": x,
        "zero": x * 0,
        "zeros": x * 0,
        "mask": mask,
        "scalar": torch.tensor(2.0),
        "empty": torch.ones(0),
    }
    b = {
        "parallel": 2 * x,
        "opposite": -x,
        "zero": x,
        "zeros": x * 0,
        "mask": mask,
        "scalar": torch.tensor(4.0),
        "empty": torch.ones(0),
    }
    a, b = ({name: value.clone() for name, value in side.items()} for side in (a, b))
    result = blend(a, b, "--method", "slerp", "--alpha", "0.25")[0]
    torch.testing.assert_close(result, {name: 0.75 * a[name] + 0.25 * b[name] for name in a})


def test_tensors_that_cannot_be_blended(blend):
    a = {"both": torch.ones(2).bfloat16(), "mine": torch.ones(1), "shape": torch.ones(2), "ids": torch.tensor([1])}
    b = {
        "both": torch.full((2,), 3.0),
        "yours": torch.ones(3).half(),
        "shape": torch.zeros(3),
        "ids": torch.tensor([9]),
    }
    result, err = blend(a, b)
    torch.testing.assert_close(result, a | {"both": torch.full((2,), 2.0).bfloat16(), "yours": b["yours"]})
    assert "shape is [2] in A and [3] in B" in err and "ids is not a float" in err
    code, err = blend({"x": torch.ones(1)}, {"y": torch.ones(1)})
    assert code == 2 and "no tensor in common" in err


def test_a_users_file_is_never_replaced(blend, tmp_path):
    save_file({"mine": torch.ones(1)}, tmp_path / "out.safetensors")
    assert blend({"w": torch.ones(1)}, {"w": torch.ones(1)})[0] == 2
    assert load_file(tmp_path / "out.safetensors").keys() == {"mine"}


def test_folders_however_they_are_sharded(trained, command):
    tuned = trained.merge(max_shard_size="9kB", dtype="float32").path
    arguments = ["blend", trained.base, tuned, trained.root / "blend", "--method", "slerp", "--json"]
    assert [json.loads(command(*arguments)[1])["cached"] for _ in range(2)] == [False, True]
    assert verify(trained.root / "blend").manifest["schema"] == "blended_model_v1"
    name = "model.layers.0.self_attn.q_proj.weight"
    expected = slerp(weights(trained.base)[name], weights(tuned)[name], 0.5).bfloat16()
    torch.testing.assert_close(weights(trained.root / "blend")[name], expected)
    assert snapshot(trained.root / "blend")["config.json"] == snapshot(trained.base)["config.json"]
    assert "--alpha was 0.5 and is 0.1 now" in command(*arguments, "--alpha", "0.1")[2]
    assert command("blend", trained.base, tuned, tuned, "--overwrite")[0] == 2
    assert command("report", trained.root / "blend", "--output", trained.root / "blend.html")[0] == 0


@pytest.mark.parametrize("tied_first", [True, False])
def test_a_tied_model_and_an_untied_one(case, command, tied_first):
    one = case("llama_tied").train(lora(modules_to_save=["lm_head"]))
    models = [one.base, one.merge().path][:: 1 if tied_first else -1]
    assert command("blend", *models, one.root / "blend", "--alpha", "0.25")[0] == 0
    a, b = (one.load(folder).state_dict() for folder in models)
    expected = {name: (0.75 * a[name] + 0.25 * b[name]).bfloat16().float() for name in a}
    torch.testing.assert_close(one.load(one.root / "blend").state_dict(), expected, rtol=0, atol=0)


def test_fused_experts_and_separate_ones_are_refused(case, command):
    one = case("qwen3_moe")
    one.load().save_pretrained(one.root / "fused", save_original_format=False)
    code, _, err = command("blend", one.base, one.root / "fused", one.output)
    assert code == 2 and "experts.0.down_proj.weight" in err and not one.output.exists()


def test_a_quantized_tensor_keeps_its_own_scales(blend):
    a, b = (
        {"w.weight": torch.full((2, 2), n).to(torch.float8_e4m3fn), "w.weight_scale_inv": torch.tensor([n])}
        | {"w.bias": torch.tensor([n]), "norm.scale": torch.tensor([n])}
        for n in (1.0, 3.0)
    )
    assert blend(a, b)[0] == 1
    result, err = blend(a, b, "--accept", "blend-of-quantized")
    assert [float(result[name]) for name in ("w.weight_scale_inv", "w.bias", "norm.scale")] == [1, 2, 2]
    assert "w.weight_scale_inv belongs to a quantized tensor" in err


def test_a_change_of_under_a_step_is_kept_and_its_loss_under_nearest_is_named(blend, trained, command):
    a = torch.randn(64, 64).bfloat16()
    b = torch.nextafter(a, torch.tensor(torch.inf).bfloat16())
    result, err = blend({"w": a}, {"w": b}, "--alpha", "0.2")
    assert float(result["w"].eq(b).float().mean()) == pytest.approx(0.2, abs=0.03)
    assert "warning" not in err
    nearest = ["--alpha", "0.2", "--rounding", "nearest"]
    result, err = blend({"w": a}, {"w": b}, *nearest)
    assert result["w"].equal(a)
    assert "[rounding-loss]" in err
    assert blend({"w": a}, {"w": b}, *nearest, "--min-delta-kept", "0.5")[0] == 1
    result, err = blend({"w": a}, {"w": b}, "--alpha", "0.2", "--dtype", "float32")
    torch.testing.assert_close(result["w"], a.float().lerp(b.float(), 0.2))
    assert "warning" not in err

    other = shutil.copytree(trained.base, trained.root / "other")
    edit_tensors(other / "model.safetensors", lambda t: {k: torch.nextafter(v, v + 1) for k, v in t.items()})
    for cached in (False, True):
        _, out, err = command("blend", trained.base, other, trained.output, *nearest, "--json")
        assert (json.loads(out)["cached"], json.loads(out)["delta_kept"]) == (cached, 0)
        assert "[rounding-loss]" in err


def test_models_in_which_every_shape_differs_are_refused(blend):
    code, err = blend({"w": torch.ones(2), "v": torch.ones(2, 2)}, {"w": torch.ones(3), "v": torch.ones(3, 3)})
    assert code == 2 and "every shape differs" in err


@pytest.mark.parametrize("prefixed_first", [True, False])
def test_names_with_and_without_the_models_prefix(case, command, prefixed_first):
    one = case("llama_tied")
    backbone = one.load().model
    backbone.norm.weight.data *= 3
    backbone.bfloat16().save_pretrained(one.root / "backbone")
    models = [one.base, one.root / "backbone"][:: 1 if prefixed_first else -1]
    assert command("blend", *models, one.output, "--strict")[0] == 0
    assert (
        weights(one.output).keys() == weights(models[0]).keys() and one.load(one.output).model.norm.weight.eq(2).all()
    )


def test_tokenizers_that_disagree_are_named_on_a_hit_too(case, command):
    one = case()
    other = shutil.copytree(one.base, one.root / "other")
    assert command("blend", one.base, other, one.output, "--strict")[0] == 0
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"t95"', '"<tool>"'))
    assert command("blend", one.base, other, one.output)[0] == 1
    code, _, err = command("blend", one.base, other, one.output, "--accept", "token-ids-differ")
    assert code == 0 and "95 is 't95' in A and '<tool>' in B" in err and "already blended" in err


def test_two_loras_get_the_command_that_averages_them(trained, command):
    code, _, of_files = command("blend", trained.adapter_file, trained.adapter_file, trained.root / "mean.safetensors")
    assert code == 1
    _, _, of_folders = command("blend", trained.adapter, trained.adapter, trained.output)
    assert all("not averaging" in err and "--combine mean" in err for err in (of_files, of_folders))
