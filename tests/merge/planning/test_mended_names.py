"""Names that differ harmlessly are mended, and an ambiguous match is refused."""

import pytest
import torch
from support.cases import codes, edit_tensors, lora, weights

from peft_materialize import MaterializeError, materialize

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def full_fine_tune(one):
    model = one.load()
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(one.root / "full")
    return one.root / "full"


def rename(folder, change):
    edit_tensors(folder / "model.safetensors", lambda tensors: {change(name): value for name, value in tensors.items()})


def nested_too_deep(name):
    """As a release of transformers saved Qwen3.5."""
    name = name.replace("model.language_model.", "model.language_model.language_model.language_model.")
    return name.replace("model.visual.", "model.language_model.visual.")


@pytest.mark.parametrize(
    "family, change",
    [("qwen3_5", nested_too_deep), ("llama", lambda name: name.replace("embed_tokens", "embed_token"))],
)
def test_a_full_models_stray_tensors_get_the_missing_names(case, family, change):
    one = case(family)
    full = full_fine_tune(one)
    expected = weights(full)
    rename(full, change)
    result = materialize(one.base, model=full, strict=True)
    assert codes(result) == ["names-mended"]
    torch.testing.assert_close(weights(result.path), expected, rtol=0, atol=0)


def test_two_strays_for_one_missing_tensor_are_refused(case):
    one = case()
    full = full_fine_tune(one)
    rename(full, lambda name: name.replace("model.norm", "transformer.norm"))
    edit_tensors(full / "model.safetensors", lambda tensors: tensors | {"backbone.norm.weight": torch.zeros(32)})
    with pytest.raises(MaterializeError, match="just one way") as caught:
        materialize(one.base, model=full)
    assert "--base" not in caught.value.hint


@pytest.mark.parametrize(
    "change",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        lambda name: name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_wrappers_in_a_bases_names_are_dropped(trained, change):
    plain_names = weights(trained.base).keys()
    rename(trained.base, change)
    result = trained.check(verify=True)
    assert codes(result) == ["names-mended"]
    assert weights(result.path).keys() == plain_names


def test_experts_loras_that_are_nested_the_other_way_are_told_by_their_shapes(case):
    one = case("qwen3_moe").train(lora(target_modules=[], target_parameters=EXPERTS))

    def swapped(key):
        if "experts.base_layer." in key:
            return key.replace("experts.base_layer.", "experts.")
        return key.replace("experts.lora", "experts.base_layer.lora")

    one.rename_keys(swapped)
    assert codes(one.check()) == ["names-mended"]
