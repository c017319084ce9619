"""A file of tensors beside an adapter is merged only if a trainer or the user says that it holds trained weights."""

import shutil

import pytest
import torch
import transformers as tf
from peft import get_peft_model
from safetensors.torch import save_file
from support.cases import codes, lora, weights

from peft_materialize import materialize, verify

NORM = "model.norm.weight"


def save(tensors, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


@pytest.fixture
def with_norm(case):
    """The final norm was trained too, and PEFT did not save it."""
    one = case()
    model = one.load()
    model.model.norm.weight.data.mul_(1.3)
    one.norm = model.model.norm.weight.data
    return one.train(model=model)


@pytest.mark.parametrize(
    "name, content",
    [
        ("materialize_weights.safetensors", lambda one: {NORM: one.norm}),
        ("non_lora_state_dict.bin", lambda one: {f"base_model.model.{NORM}": one.norm}),
        ("trainable_params.bin", lambda one: {NORM: one.norm}),
        ("pytorch_model.bin", lambda one: one.live_model.state_dict()),
    ],
)
def test_weights_under_a_trainers_name_are_merged(with_norm, name, content):
    save(content(with_norm), with_norm.adapter / name)
    manifest = with_norm.check(strict=True).manifest
    assert manifest["layers_merged"] == 5
    assert manifest["used_files"][0][name] == "extra weights"


def test_swifts_name_counts_only_with_swifts_marker(with_norm):
    save({NORM: with_norm.norm}, with_norm.adapter / "vit.safetensors")
    with_norm.found("weights-unknown", "vit.safetensors")
    (with_norm.adapter / "args.json").write_text('{"swift_version": "4"}')
    with_norm.check(strict=True)


@pytest.mark.parametrize(
    "name, content",
    [
        ("pytorch_model.bin", lambda one: {NORM: one.norm}),
        ("extra.pt", lambda one: {"step": 7, "state_dict": {f"module.{NORM}": one.norm}}),
        ("by_module.pth", lambda one: {"model.norm": {"weight": one.norm}}),
        ("frozen_too.bin", lambda one: {k: v for k, v in one.live_model.state_dict().items() if "lora" not in k}),
        ("live_state.pt", lambda one: one.live_model.state_dict()),
        ("no prefix.safetensors", lambda one: {"norm.weight": one.norm}),
    ],
)
def test_any_other_name_needs_the_flag(with_norm, name, content):
    save(content(with_norm), with_norm.adapter / name)
    with_norm.found("weights-unknown", name, "--extra-weights", "--ignore-file")
    if not name.startswith("no prefix"):
        assert with_norm.check(strict=True, extra_weights=name).manifest["layers_merged"] == 5


@pytest.mark.parametrize("pattern", ["fisher.pt", "*.pt", "./fisher.pt", "{adapter}/fisher.pt", "adapter/fisher.pt"])
def test_statistics_that_are_keyed_like_the_model_are_never_merged(trained, pattern, monkeypatch):
    monkeypatch.chdir(trained.root)
    fisher = {key: torch.rand(value.shape) for key, value in weights(trained.base).items() if "o_proj" in key}
    save(fisher, trained.adapter / "fisher.pt")
    trained.found("weights-unknown", "fisher.pt")
    assert trained.error() < 0.04
    assert trained.merge(strict=True, ignore_file=pattern.format(adapter=trained.adapter)).cached


@pytest.mark.parametrize("given", ["adapter/norm.pt", "elsewhere/norm.pt"])
def test_the_flag_takes_a_path_and_verify_finds_that_file_again(with_norm, given, monkeypatch):
    monkeypatch.chdir(with_norm.root)
    (with_norm.root / "elsewhere").mkdir()
    save({NORM: with_norm.norm}, with_norm.root / given)
    with_norm.merge(strict=True, extra_weights=given)
    assert with_norm.error() < 0.04
    monkeypatch.chdir(with_norm.base)
    assert verify(with_norm.output, logits=True, strict=True).logits["kl_ratio"] < 1e-2


def test_the_flags_refuse_what_they_cannot_mean(trained):
    trained.refused("norm.pt is no file", extra_weights="norm.pt")
    trained.refused("holds the weights", ignore_file="*.safetensors")


def test_they_are_part_of_the_key(with_norm):
    save({NORM: with_norm.norm}, with_norm.adapter / "norm.safetensors")
    with_norm.merge(extra_weights="norm.safetensors")
    save({NORM: 2 * with_norm.norm}, with_norm.adapter / "norm.safetensors")
    with_norm.refused("the adapter's norm.safetensors differs", extra_weights="norm.safetensors")


def test_a_final_save_takes_those_of_the_checkpoint_that_has_its_record(with_norm):
    checkpoint = shutil.copytree(with_norm.adapter, with_norm.root / "checkpoint-9")
    (checkpoint / "materialize_record.json").write_text("{}")
    save({NORM: with_norm.norm}, checkpoint / "materialize_weights.safetensors")
    with_norm.merge(accept="unreadable-settings")  # only the record's presence matters here
    assert with_norm.error() < 0.04


@pytest.mark.parametrize(
    "tensors, word", [({"router.weight": torch.ones(3, 3)}, "router.weight"), ({NORM: torch.ones(7)}, "shapes differ")]
)
def test_weights_that_do_not_fit_are_wrong(trained, tensors, word):
    save(tensors, trained.adapter / "router.safetensors")
    trained.found("weights-left-out", "router.safetensors", word, extra_weights="router.safetensors")


@pytest.mark.parametrize("name", ["norm.safetensors", "norm.bin"])
def test_a_file_of_weights_that_is_cut_short_is_wrong(with_norm, name):
    save({NORM: with_norm.norm}, path := with_norm.adapter / name)
    path.write_bytes(path.read_bytes()[:-30])
    with_norm.found("weights-unknown", name, "cut short")
    with_norm.found("weights-left-out", name, "cut short", extra_weights=name)


def optimizer_state(one):
    optimizer = torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(3))])
    weight.sum().backward(), optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "name, content, found",
    [
        ("adam.pt", optimizer_state, []),
        ("seed.pt", lambda one: {"cpu": torch.get_rng_state(), "arguments": lora()}, []),
        ("pytorch_model.bin", lambda one: one.load().state_dict(), []),
        ("merged.safetensors", lambda one: one.live_model.merge_and_unload().state_dict(), ["unused-files"]),
        ("pytorch_model.bin", lambda one: {"v_head.summary.weight": torch.ones(1, 32)}, ["value-head"]),
        ("ema.pt", lambda one: {k: 2 * v for k, v in one.live_model.state_dict().items()}, ["unused-files"]),
        ("probe.pt", lambda one: torch.nn.Linear(32, 2).state_dict(), ["unused-files"]),
        ("steering.pt", lambda one: {"layer.12": torch.ones(32)}, ["unused-files"]),
        ("class_weights.pt", lambda one: torch.ones(4), ["unused-files"]),
        ("eval_logits.pt", lambda one: {"logits": torch.ones(4, 4)}, ["unused-files"]),
    ],
)
def test_other_tensors_leave_the_merge_as_it_is(trained, name, content, found):
    trained.merge()
    save(content(trained), trained.adapter / name)
    result = trained.merge()
    assert result.cached
    assert codes(result) == found
    assert codes(trained.merge(ignore_file=name)) == []


def test_weights_that_the_run_saved_only_at_its_end_are_a_doubt(with_norm):
    with_norm.adapter = shutil.copytree(with_norm.adapter, with_norm.root / "run" / "checkpoint-5")
    save({NORM: with_norm.norm}, with_norm.root / "run" / "non_lora_trainables.bin")
    with_norm.found("weights-not-saved", "non_lora_trainables.bin")


@pytest.mark.parametrize("pretrained", [tf.Wav2Vec2ForCTC, tf.Wav2Vec2Model])
def test_a_ctc_head_for_a_new_alphabet(tmp_path, pretrained):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, vocab_size=32)
    waves = dict(conv_dim=(8,), conv_kernel=(4,), conv_stride=(2,), num_conv_pos_embedding_groups=2)
    pretrained(tf.Wav2Vec2Config(**sizes, **waves, num_conv_pos_embeddings=4)).save_pretrained(tmp_path / "base")
    model = tf.Wav2Vec2ForCTC.from_pretrained(tmp_path / "base", vocab_size=11, ignore_mismatched_sizes=True)
    live = get_peft_model(model, lora(modules_to_save=["lm_head"], init_lora_weights=False)).eval()
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = tf.Wav2Vec2ForCTC.from_pretrained(materialize(tmp_path / "base", tmp_path / "adapter", strict=True).path)
    sound = torch.randn(1, 64)
    torch.testing.assert_close(merged(sound).logits, live(sound).logits, atol=1e-4, rtol=1e-4)
