import copy

import pytest
import torch
import transformers as tf
from peft import PeftModel
from safetensors.torch import save_file
from support.cases import ENGINES, EXACT, edit_json, lora, read_json, snapshot, weights
from support.tiny_models import FAMILIES, MAIN_FAMILIES, MROPE, QWEN_VIT, TEXT, load_base, logits, save_adapter

from peft_materialize import materialize
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.merge.inputs.base import open_base
from peft_materialize.merge.inputs.ties import BaseLayouts


def shapes_and_dtypes(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights(folder).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_lora_is_the_live_model(case, family):
    one = case(family).train(lora(target_modules="all-linear"))
    one.check(["transformers"] if family == "nomic_bert" else ENGINES)  # loading splits its fused q, k and v
    assert shapes_and_dtypes(one.output) == shapes_and_dtypes(one.base)
    assert (one.output / "config.json").read_bytes() == (one.base / "config.json").read_bytes()


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_transformers_internals_place_every_stored_tensor(bases, family):
    base = open_base(LocalFolder(bases(family)))
    fresh, remembered = (BaseLayouts(base, False).of(base.config) for _ in range(2))
    assert fresh.placements.keys() == base.tensors.keys()
    assert not fresh.rearranged_on_load
    assert remembered == fresh


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("options", [dict(r=16, lora_alpha=32), dict(r=12, lora_alpha=20), dict(r=128, lora_alpha=128)])
def test_bf16_weights_equal_merge_and_unload(case, engine, options):
    one = case(hidden_size=512, intermediate_size=1100).train(lora(target_modules="all-linear", **options), std=0.01)
    model = PeftModel.from_pretrained(load_base("llama", one.base, torch.bfloat16), one.adapter)
    expected = model.merge_and_unload().state_dict()
    ours = weights(one.merge(engine=engine).path)
    steps = torch.cat([(ours[name].view(torch.int16) - expected[name].view(torch.int16)).view(-1) for name in expected])
    assert steps.abs().max() <= 1 and steps.count_nonzero() <= 1e-5 * len(steps)


def as_released(one):
    """Fused experts, fp32 state tensors, mtp.* and the shard names of the published Qwen3.5 checkpoints."""
    model = load_base(one.family, one.base, torch.bfloat16)
    tensors = {name: value.float() if "A_log" in name else value.clone() for name, value in model.state_dict().items()}
    tensors["mtp.layers.0.self_attn.q_proj.weight"] = torch.randn(64, 32).bfloat16()
    (one.base / "model.safetensors").unlink()
    files = {name: f"model.safetensors-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, one.base / file, {"format": "pt"})
    (one.base / "model.safetensors.index.json").write_text("{}")
    edit_json(one.base / "model.safetensors.index.json", metadata={}, weight_map=files)
    (one.base / "preprocessor_config.json").write_text('{ "patch_size":16 }')
    return tensors


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trained_on", ["text tower", "container"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_stays_a_whole_container(case, family, trained_on, engine):
    one = case(family)
    tensors = as_released(one)
    model = (
        tf.AutoModelForCausalLM.from_pretrained(one.base, dtype=torch.float32) if trained_on == "text tower" else None
    )
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "moe" in family else None
    one.train(lora(target_modules=["q_proj", "in_proj_qkv", "o_proj"], target_parameters=experts), model)
    manifest = one.merge(engine=engine).manifest
    assert one.error() < 0.04
    assert manifest["container"] == f"full_{family}"
    assert shapes_and_dtypes(one.output) == shapes_and_dtypes(one.base)
    merged = weights(one.output)
    assert all(merged[name].equal(tensors[name]) for name in tensors if "mtp." in name or "visual" in name)
    base_files, output_files = snapshot(one.base), snapshot(one.output)
    assert all(output_files[name] == base_files[name] for name in ("config.json", "preprocessor_config.json"))


@pytest.mark.parametrize("family", ["gemma3", "llava", "qwen2_5_vl"])
@pytest.mark.parametrize("prefix", ["model.layers", "language_model.model.layers", "layers"])
def test_container_keys_without_todays_names(case, family, prefix):
    if family == "qwen2_5_vl" and prefix.startswith("language_model"):
        prefix = "language_model.layers"
    one = case(family).train(lora(target_modules=r".*language_model.*\.(q|v)_proj"))
    one.rename_keys(lambda key: key.replace("model.language_model.layers", prefix))
    edit_json(
        one.adapter_config,
        target_modules=r".*(language_model|^model|^layers).*\.(q|v)_proj".replace("|^model", "|^model.layers"),
    )
    one.check()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family, targets", [("llava", ["q_proj", "patch_embedding"]), ("qwen3_vl", ["qkv", "proj"])])
def test_vision_tower_lora(case, family, targets, engine):
    one = case(family).train(lora(target_modules=targets))
    expected = one.live_model.merge_and_unload().state_dict()
    merged = one.load(one.merge(engine=engine, dtype="float32").path).state_dict()
    before = one.load().state_dict()
    assert any("vis" in name and not merged[name].equal(before[name]) for name in merged)
    torch.testing.assert_close(merged, expected, rtol=0, atol=1e-6)


def test_published_names_without_the_model_prefix(case):
    one = case("gpt2")
    tensors = {name.removeprefix("transformer."): value.clone() for name, value in weights(one.base).items()}
    save_file(tensors, one.base / "model.safetensors", {"format": "pt"})
    one.train(lora(target_modules=["c_attn", "lm_head"])).check()
    assert weights(one.output).keys() == {*tensors, "lm_head.weight"}


def test_an_unknown_model_is_merged_by_exact_names_alone(trained):
    edit_json(trained.base / "config.json", model_type="homemade", architectures=["Homemade"])
    trained.merge()
    edit_json(trained.output / "config.json", model_type="llama")
    assert trained.error() < 0.04
    trained.output = trained.root / "second"
    trained.rename_keys(lambda key: key.replace("model.layers", "layers"))
    trained.refused("match nothing", "exactly")


@pytest.mark.parametrize("family", ["llama", "llama_tied", "bert"])
def test_a_tasks_new_head(case, family):
    one = case(family)
    auto = tf.AutoModelForSequenceClassification
    model = auto.from_pretrained(one.base, num_labels=3, dtype=torch.float32).eval()
    options = dict(target_modules=["query", "value"], modules_to_save=["pooler"]) if family == "bert" else {}
    one.train(lora(task_type="SEQ_CLS", **options), model).check(auto=auto)
    assert read_json(one.output / "config.json")["architectures"] == [type(model).__name__]
    halved = one.merge(scale=0.5, dtype="float32").path
    head = "classifier.weight" if family == "bert" else "score.weight"
    assert weights(halved)[head].equal(weights(one.root / "exact-stream")[head])
    assert logits(auto.from_pretrained(halved)).shape == (4, 3)


def test_a_head_that_needs_unsaved_random_weights_is_refused(case):
    one = case("bert")
    model = tf.AutoModelForSequenceClassification.from_pretrained(one.base, dtype=torch.float32).eval()
    one.train(lora(task_type="SEQ_CLS", target_modules=["query"]), model).refused("pooler", "random")


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_an_adapter_of_an_omni_models_thinker(tmp_path, task):
    audio = dict(d_model=16, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=16, output_dim=32)
    parts = dict(text_config=TEXT | MROPE, vision_config=QWEN_VIT, audio_config=audio)
    torch.manual_seed(0)
    config = tf.Qwen2_5OmniConfig(thinker_config=copy.deepcopy(parts), enable_audio_output=False)
    tf.Qwen2_5OmniForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    thinker = tf.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained
    plain = logits(model := thinker(tmp_path / "base"))
    live = logits(save_adapter(model, lora(task_type=task), tmp_path / "adapter"))
    output = materialize(tmp_path / "base", tmp_path / "adapter").path
    assert (logits(thinker(output)) - live).norm() < EXACT * (plain - live).norm()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_new_head_of_convolutions(tmp_path, engine):
    sizes = dict(hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=16)
    torch.manual_seed(0)
    tf.SegformerForImageClassification(tf.SegformerConfig(**sizes)).save_pretrained(tmp_path / "base")
    load, image = tf.AutoModelForSemanticSegmentation.from_pretrained, torch.randn(1, 3, 64, 64)
    config = lora(target_modules=["value", "v_proj"], modules_to_save=["decode_head"])
    live = save_adapter(load(tmp_path / "base", num_labels=5), config, tmp_path / "adapter")
    output = materialize(tmp_path / "base", tmp_path / "adapter", engine=engine).path
    torch.testing.assert_close(load(output)(image).logits, live(image).logits)
