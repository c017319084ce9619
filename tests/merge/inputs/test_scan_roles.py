"""Each file beside an adapter is used, known to be harmless, or named."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cases import edit_json, edit_tensors, lora, snapshot, weights

from peft_materialize import verify

HARMLESS = [
    "optimizer.pt", "scheduler.pt", "rng_state_3.pth", "scaler.pt", "trainer_state.json", "training_args.bin",
    "README.md", "all_results.json", "trainer_log.jsonl", "training_loss.png", ".DS_Store", "zero_to_fp32.py", "latest",
    "global_step40/mp_rank_00_model_states.pt", "pytorch_model_fsdp_0/__0_0.distcp", "optimizer_0/__0_0.distcp",
    "runs/Dec26/events.out.tfevents.1", "ref/adapter_model.safetensors", "checkpoint-20/adapter_model.safetensors",
    "plots/loss.png", "model-00001-of-00002.safetensors", "model.safetensors.index.json", "additional_config.json",
    "materialize_record.pending",
]  # fmt: skip


def put(folder, name, data=b"{}"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


def test_logs_and_training_state_give_no_warning_and_leave_the_key_alone(trained):
    key = trained.merge().manifest["key"]
    for name in HARMLESS:
        put(trained.adapter, name)
    result = trained.merge(strict=True)
    assert result.cached and result.manifest["key"] == key and result.manifest["warnings"] == []


@pytest.mark.parametrize(
    "name, words",
    [
        ("value_head.safetensors", ["value_head.safetensors", "no reward"]),
        ("router.npz", ["router.npz", "does not use"]),
        ("projector/weights.pt", ["projector/"]),
        ("critic/adapter_config.json", ["critic/"]),
        ("steering.json", ["steering.json"]),
        ("modeling_mine.py", ["modeling_mine.py"]),
        ("args.json", ["args.json"]),
    ],
)
def test_anything_else_is_named_though_the_merge_is_there_already(trained, name, words):
    assert trained.merge(strict=True).manifest["warnings"] == []
    put(trained.adapter, name)
    code = "value-head" if name.startswith("value_head") else "unused-files"
    assert trained.found(code, *words).cached
    shutil.rmtree(trained.output)
    trained.found(code, *words)
    (trained.adapter / name).unlink()
    assert trained.merge(strict=True).cached


def test_the_merge_itself_may_lie_in_the_checkpoint(trained):
    trained.output = trained.adapter / "for vllm"
    assert [trained.merge(strict=True).cached for _ in range(2)] == [False, True]


@pytest.mark.parametrize("wrapped", [False, True], ids=["quantized run", "as PEFT holds it"])
def test_relora_is_merged_into_the_base_that_it_moved(case, wrapped):
    one = case()
    moved = one.load()
    for layer in moved.model.layers:
        layer.self_attn.q_proj.weight.data.add_(0.02).copy_(layer.self_attn.q_proj.weight.bfloat16())
    tensors = {name: value.bfloat16() for name, value in moved.state_dict().items()}
    one.train(model=moved)
    if wrapped:
        tensors = {name: value.bfloat16() for name, value in moved.state_dict().items()}
    (one.adapter / "relora").mkdir()
    save_file(tensors, one.adapter / "relora" / "model.safetensors")
    one.check(strict=True)
    assert verify(one.output, logits=True).logits["kl_ratio"] < 1e-3
    one.refused("relora", "first", adapter=[one.adapter] * 2, overwrite=True)


def test_the_layers_of_a_sentence_transformer_replace_the_bases(trained):
    put(trained.base, "modules.json", b"[]"), put(trained.base, "2_Dense/model.safetensors", b"old")
    put(trained.base, "3_Normalize/config.json")
    own = ["modules.json", "config_sentence_transformers.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    for name in own:
        put(trained.adapter, name, json.dumps(name).encode())
    files = snapshot(trained.merge(strict=True).path)
    assert (
        all(files[name] == snapshot(trained.adapter)[name] for name in own) and "3_Normalize/config.json" not in files
    )
    put(trained.adapter, "2_Dense/model.safetensors", b"trained further")
    assert not trained.merge().cached
    trained.found("dense-not-combined", "2_Dense/model.safetensors", combine="mean")
    put(trained.adapter, "2_Dense/model.safetensors", b"old")
    assert trained.merge(strict=True, scale=0.5)


@pytest.mark.parametrize("scale", [0, 0.25])
def test_scale_reaches_a_sentence_transformers_dense_layer(trained, scale):
    for folder, value in ((trained.base, 1.0), (trained.adapter, 5.0)):
        put(folder, "modules.json", b"[]"), put(folder, "2_Dense/config.json")
        save_file({"linear.weight": torch.full((2, 2), value)}, folder / "2_Dense/model.safetensors")
    trained.merge(strict=True, scale=scale)
    assert weights(trained.output / "2_Dense")["linear.weight"].unique().tolist() == [1 + 4 * scale]


@pytest.mark.parametrize("around", ["actor/model/huggingface", "model/huggingface"])
def test_verls_megatron_checkpoint(trained, around):
    step = trained.root / "global_step_5"
    shutil.move(trained.adapter, step / around / "adapter")
    put(step / around, "chat_template.jinja", b"trained"), put(step, "data.pt")
    shutil.copy(trained.base / "config.json", step / around)
    trained.adapter = step
    assert (trained.check(strict=True).path / "chat_template.jinja").read_text() == "trained"


def test_one_of_mlxs_numbered_files(case):
    one = case().train(lora(lora_alpha=80), std=0.01)
    tensors = {
        key.removeprefix("base_model.model.")
        .replace("_A.weight", "_a")
        .replace("_B.weight", "_b"): value.T.contiguous()
        for key, value in load_file(one.adapter_file).items()
    }
    one.adapter_file.unlink()
    one.adapter_config.write_text(json.dumps(dict(fine_tune_type="lora", lora_parameters=dict(rank=4, scale=20.0))))
    save_file({key: 2 * value for key, value in tensors.items()}, one.adapter / "adapters.safetensors")
    one.adapter /= "0000100_adapters.safetensors"
    save_file(tensors, one.adapter)
    one.check(strict=True, verify=True)
    assert verify(one.output, logits=True).logits["kl_ratio"] < 1e-3


def test_torchtunes_dora_beside_its_merged_model(case):
    one = case().train(lora(use_dora=True))
    one.live_model.merge_and_unload().save_pretrained(one.adapter)
    one.adapter_config.write_text(
        json.dumps(dict(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], peft_type="LORA"))
    )
    one.check(strict=True)


GROUPED = "grouped_by_expert"
UNSLOTH = {
    "marker": (dict(lora_B_layout=GROUPED), "experts"),
    "no marker yet": (dict(auto_mapping={"unsloth_fixed": True}), "experts"),
    "as PEFT": (dict(auto_mapping={"unsloth_fixed": True}, lora_B_layout="rank_major"), "nothing"),
    "one of two": (
        dict(unsloth_fused_expert_lora={"parameters": {"gate_up_proj": {"lora_B_layout": GROUPED}}}),
        "experts.base_layer",
    ),
}


@pytest.mark.parametrize("name", UNSLOTH)
def test_unsloths_layouts_of_experts(case, name):
    fields, regrouped = UNSLOTH[name]
    config = lora(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    one = case("qwen3_moe", num_experts_per_tok=3).train(config, std=0.2)
    edit_tensors(
        one.adapter_file,
        lambda tensors: (
            tensors
            | {k: v.view(-1, 4, 3).mT.reshape(v.shape) for k, v in tensors.items() if regrouped in k and "lora_B" in k}
        ),
    )
    edit_json(one.adapter_config, **fields)
    one.check(strict=True, verify=True)
    edit_json(one.adapter_config, lora_B_layout="mixed")
    one.refused("lora_B_layout", "mixed", overwrite=True)


def test_an_unknown_field_of_the_adapters_config_is_named_if_it_is_on(trained):
    edit_json(trained.adapter_config, use_mora=False, moe_config=None, lorap_lr_ratio=16)
    trained.merge(strict=True)
    edit_json(trained.adapter_config, use_mora=True)
    trained.found("unknown-variant", "use_mora = True")
    edit_json(trained.adapter_config, use_mora=False, experiment="third")
    trained.found("unknown-field", "experiment")
