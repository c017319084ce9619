"""Adapters as trainers and editors leave them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cases import edit_json, edit_tensors, lora, weights
from support.tiny_models import VOCAB, logits

from peft_materialize import materialize

PREFIX = "base_model.model."
RENAMES = {
    "compiled": lambda key: "_orig_mod." + key,
    "compiled inside": lambda key: key.replace(PREFIX, PREFIX + "_orig_mod."),
    "ddp": lambda key: "module." + key,
    "fsdp": lambda key: key.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    "doubled": lambda key: PREFIX + key,
    "no prefix": lambda key: key.removeprefix(PREFIX),
    "a model missing": lambda key: key.replace("model.model.", "model."),
    "a model too many": lambda key: key.replace("model.model.", "model.model.model."),
    "adapter name": lambda key: key.replace(".weight", ".default.weight").replace("_vector", "_vector.default.weight"),
}


@pytest.mark.parametrize("name", RENAMES)
def test_wrapped_keys(case, name):
    one = case().train(lora(use_dora=True, alpha_pattern={r"^model\.layers\.1\.self_attn\.q_proj": 30}))
    one.rename_keys(RENAMES[name])
    one.check()


def test_a_pickled_adapter(trained):
    torch.save(load_file(trained.adapter_file), trained.adapter / "adapter_model.bin")
    trained.adapter_file.unlink()
    trained.check()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_not_run(trained):
    torch.save({"weight": Trap(trained.root / "ran")}, trained.adapter / "adapter_model.bin")
    trained.adapter_file.unlink()
    trained.refused("adapter_model.bin", "more than tensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_old_config_as_an_editor_saves_it(trained, encoding):
    config = dict(
        peft_type="LORA",
        r=4,
        lora_alpha=8.0,
        target_modules=["q_proj", "v_proj"],
        enable_lora=None,
        merge_weights=False,
        base_model_name_or_path="/gone/llama",
        revision="unsloth",
        qalora_group_size=16,
        fan_in_fan_out=False,
    )
    trained.adapter_config.write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode(encoding))
    trained.check()
    trained.refused("/gone/llama", "--base", base=None)


def test_the_base_defaults_to_the_one_that_the_adapter_names(trained):
    assert materialize(None, trained.adapter, trained.output).base == str(trained.base)


@pytest.fixture
def bare(trained):
    trained.rename_keys(lambda key: key.removeprefix(PREFIX).replace(".weight", ".default.weight"))
    trained.adapter = trained.adapter_file.rename(trained.root / "my lora.safetensors")
    return trained


def test_a_bare_file_needs_its_alpha_and_the_right_rank(bare):
    bare.refused("--lora-alpha")
    bare.refused("rank 4", "--lora-r", lora_alpha=8, lora_r=16)
    bare.refused("k_proj", "q_proj, v_proj", lora_alpha=8, target_modules="k_proj")
    bare.check(lora_alpha=8, lora_r=4)


def test_target_modules_picks_a_subset_and_says_what_is_left_out(bare):
    manifest = bare.found("left-out", "4 adapter tensors, of v_proj", lora_alpha=8, target_modules="q_proj").manifest
    base, merged = weights(bare.base), weights(bare.output)
    assert {name for name in base if not base[name].equal(merged[name])} == {name for name in base if "q_proj" in name}
    assert len(manifest["left_out"]) == 4


def test_a_bare_file_with_one_end_of_a_tie_is_refused_unless_its_keys_tell(case):
    one = case("llama_tied").train(lora(modules_to_save=["lm_head"]))
    one.adapter_config.unlink()
    one.refused("lm_head.weight", "tied model.embed_tokens.weight", "adapter_config.json", lora_alpha=8)
    one.rename_keys(lambda key: key.replace("lm_head.", "lm_head.modules_to_save.default."))
    one.check(lora_alpha=8)


def test_the_state_dict_of_an_adapter_that_has_a_name(case):
    one = case().train(lora(modules_to_save=["lm_head"]))
    one.adapter = one.root / "state.pt"
    torch.save({k.replace(".default", ".sft"): v for k, v in one.live_model.state_dict().items()}, one.adapter)
    one.check(lora_alpha=8)


def test_an_alpha_flag_must_not_contradict_a_config(trained):
    trained.refused("--lora-alpha is 16", "--scale", lora_alpha=16)


@pytest.mark.parametrize("home", ["lora_adapter", "actor/lora_adapter"])
def test_verl(trained, home):
    edit_json(trained.adapter_config, base_model_name_or_path=None)
    shutil.move(trained.adapter, trained.root / "global_step_5" / home)
    trained.adapter = trained.root / "global_step_5"
    trained.check()


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx(case, kind):
    one = case().train(lora(lora_alpha=80, use_dora=kind == "dora", layers_to_transform=[1]), std=0.01)
    parts = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
    tensors = {
        key.removeprefix(PREFIX).replace(old, new): value.t().contiguous()
        for key, value in load_file(one.adapter_file).items()
        for old, new in parts.items()
        if key.endswith(old)
    }
    save_file(tensors, one.adapter / "adapters.safetensors")
    one.adapter_file.unlink()
    one.adapter_config.write_text(
        json.dumps(dict(fine_tune_type=kind, num_layers=1, lora_parameters=dict(rank=4, scale=20.0)))
    )
    one.check()
    edit_json(one.adapter_config, fine_tune_type="full")
    one.refused("MLX-LM", "full", overwrite=True)


def by_hand(one, deltas, tensors, **config):
    """An adapter that PEFT cannot run: the oracle is the base with `deltas` added to its parameters."""
    model = one.load()
    one.plain = logits(model)
    for name, delta in deltas.items():
        model.get_parameter(name).data += delta
    one.live = logits(model)
    one.adapter.mkdir()
    save_file({PREFIX + key: value.contiguous() for key, value in tensors.items()}, one.adapter_file)
    one.adapter_config.write_text(
        json.dumps(dict(peft_type="LORA", r=4, lora_alpha=8, target_modules="all-linear") | config)
    )


def factors(tensors, module, rows, columns):
    a, b = torch.randn(4, columns) * 0.1, torch.randn(rows, 4) * 0.1
    tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    return 2 * b @ a


def test_tinkers_head_and_split_projections(case):
    one, tensors = case("qwen3_5"), {}
    parts = [
        factors(tensors, f"model.layers.0.linear_attn.in_proj_{x}", rows, 32)
        for x, rows in zip("qkv", (16, 16, 32), strict=True)
    ]
    deltas = {
        "model.language_model.layers.0.linear_attn.in_proj_qkv.weight": torch.cat(parts),
        "lm_head.weight": factors(tensors, "model.unembed_tokens", VOCAB, 32),
    }
    by_hand(one, deltas, tensors)
    one.check()


@pytest.mark.parametrize("fused_on_disk", [False, True])
@pytest.mark.parametrize("stacked", [False, True], ids=["transformers 4", "tinker"])
def test_one_lora_for_each_expert(case, stacked, fused_on_disk):
    one, tensors, deltas = case("qwen3_moe", num_experts_per_tok=3), {}, {}  # no routing for rounding to flip
    if fused_on_disk:
        save_file(
            {k: v.bfloat16() for k, v in one.load().state_dict().items()},
            one.base / "model.safetensors",
            {"format": "pt"},
        )
    for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        delta = {}
        for short, name, shape in (
            ("w1", "gate_proj", (24, 32)),
            ("w3", "up_proj", (24, 32)),
            ("w2", "down_proj", (32, 24)),
        ):
            a, b = torch.randn(1 if stacked else 3, 4, shape[1]) * 0.2, torch.randn(3, shape[0], 4) * 0.2
            delta[short] = 2 * b @ a
            for letter, stack in (("A", a), ("B", b)):
                each = {f"{experts}.{e}.{name}.lora_{letter}.weight": matrix.clone() for e, matrix in enumerate(stack)}
                tensors |= {f"{experts}.{short}.lora_{letter}.weight": stack} if stacked else each
        deltas |= {
            f"{experts}.gate_up_proj": torch.cat([delta["w1"], delta["w3"]], 1),
            f"{experts}.down_proj": delta["w2"],
        }
    by_hand(one, deltas, tensors, target_modules=["gate_proj", "up_proj", "down_proj"])
    one.check()
    if not stacked:
        edit_tensors(
            one.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if "1.mlp.experts.2." not in k}
        )
        one.output = one.root / "partial"
        one.refused("layers.1.mlp.experts.2", "--allow-partial")


def test_non_lora_trainables(case):
    one = case()
    model = one.load()
    model.model.norm.weight.data.mul_(1.3)
    one.train(model=model)
    torch.save({PREFIX + "model.norm.weight": model.model.norm.weight.data}, one.adapter / "non_lora_trainables.bin")
    one.check()


def test_new_embeddings(case):
    one = case()
    model = one.load()
    model.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    one.train(model=model).live_model.save_pretrained(one.adapter, save_embedding_layers=False)
    rows = {"input_embeddings": model.get_input_embeddings(), "output_embeddings": model.get_output_embeddings()}
    save_file(
        {name: layer.weight.data[VOCAB:] for name, layer in rows.items()}, one.adapter / "new_embeddings.safetensors"
    )
    one.check()
    assert weights(one.output)["model.embed_tokens.weight"][VOCAB:].equal(
        rows["input_embeddings"].weight[VOCAB:].bfloat16()
    )


def test_trained_weights_in_an_unknown_format_are_not_skipped(trained):
    torch.save({"model.mm_projector.0.weight": torch.ones(4, 4)}, trained.adapter / "mm_projector.bin")
    trained.found("weights-left-out", "mm_projector.bin", "mm_projector.0.weight")
