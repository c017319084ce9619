"""--combine, against PEFT's own merges and its merge_utils."""

import pytest
import torch
from peft import IA3Config
from peft.utils import merge_utils
from support.cases import edit_tensors, lora, read_json, weights
from support.tiny_models import VOCAB, save_adapter

from peft_materialize import MaterializeError, materialize, merged, verify
from peft_materialize.merge.compute.kernels import measure

MIXED = [
    lora(r=2, target_modules=["q_proj", "down_proj"]),
    lora(r=7, use_rslora=True),
    lora(r=4, use_dora=True, modules_to_save=["norm"]),
]
SCALES = [1.0, 0.5, -2.0]


def train(one, configs, prepare=lambda model: None):
    """The adapters' folders, and the change that PEFT's merge of each one makes."""
    folders, changes = [], []
    for index, config in enumerate(configs):
        prepare(model := one.load())
        before = {name: values.clone() for name, values in model.state_dict().items()}
        live = save_adapter(model, config, folder := one.root / f"adapter-{index}", 0.05 + 0.02 * index)
        after = live.merge_and_unload().state_dict()
        folders.append(folder), changes.append({name: after[name] - before[name] for name in before})
    return folders, changes


def change_of(one, folders, **options):
    base = weights(one.base)
    return {name: values - base[name] for name, values in merged(one.base, folders, dtype="float32", **options).items()}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that each tiny matrix has several."""
    monkeypatch.setattr(measure, "CPU_TILE", 256)


@pytest.mark.parametrize(
    "configs", [MIXED, [*MIXED[:2], MIXED[0]], [*MIXED[:2], IA3Config()]], ids=["dora", "lora", "ia3"]
)
@pytest.mark.parametrize("method, density", [("mean", None), ("ties", None), ("ties", 0.2), ("ties", 1), ("dare", 1)])
def test_the_change_is_pefts(case, configs, method, density):
    folders, changes = train(one := case(), configs)
    for name, ours in change_of(one, folders, combine=method, density=density, scale=SCALES).items():
        parts, scales = [change[name] for change in changes], torch.tensor(SCALES)
        if method == "ties":
            expected = merge_utils.ties(parts, scales, density or 0.5)
        else:
            expected = merge_utils.task_arithmetic(parts, scales / 3)
        torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-4, msg=name)


def test_ties_keeps_exactly_its_share_of_equal_values(trained):
    edit_tensors(trained.adapter_file, lambda tensors: {key: torch.ones_like(one) for key, one in tensors.items()})
    change = change_of(trained, [trained.adapter], combine="ties", density=0.3)[
        "model.layers.0.self_attn.q_proj.weight"
    ]
    assert change.count_nonzero() == int(0.3 * change.numel())


def test_dare_drops_each_adapters_values_on_its_own_and_alike_for_any_tiles(trained, monkeypatch):
    twice, name = [trained.adapter] * 2, "model.layers.0.self_attn.q_proj.weight"
    whole, dropped = change_of(trained, twice[:1])[name], change_of(trained, twice, combine="dare", density=0.25)[name]
    survivors = (dropped / whole / 2).round()  # each counts 1 / (0.25 · 2) times
    torch.testing.assert_close(dropped, 2 * survivors * whole, atol=1e-6, rtol=1e-3)
    shares = [float((survivors == count).float().mean()) for count in range(3)]
    assert shares == pytest.approx([9 / 16, 6 / 16, 1 / 16], abs=0.05)
    monkeypatch.setattr(measure, "CPU_TILE", 1 << 18)
    torch.testing.assert_close(change_of(trained, twice, combine="dare", density=0.25)[name], dropped)


EXPERTS = lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
TOKENS = lora(target_modules=["q_proj"], trainable_token_indices=[1, 5])


@pytest.mark.parametrize("method", ["mean", "ties", "dare"])
@pytest.mark.parametrize(
    "family, configs",
    [("llama", MIXED), ("qwen3_moe", [EXPERTS] * 2), ("gpt_oss", [EXPERTS] * 2), ("llama_tied", [TOKENS] * 2),
     ("llama_tied", [lora(target_modules=["lm_head"]), TOKENS]),
     ("gpt2", [lora(target_modules=["c_attn"], use_dora=True)] * 2)],
    ids=["mixed", "experts", "fused", "tied", "untied", "conv1d"],
)  # fmt: skip
def test_verify_agrees_to_fp32_noise(case, family, configs, method):
    folders, _ = train(one := case(family), configs)
    result = materialize(one.base, folders, combine=method, dtype="float32", verify=True, tolerance=1e-4)
    assert result.manifest["logits"]["conclusive"] and result.manifest["logits"]["reference"] == "peft"


def test_new_rows_get_the_plain_mean_and_vocabularies_must_agree(case):
    grown = lora(modules_to_save=["embed_tokens", "lm_head"])
    folders, _ = train(one := case(), [grown] * 2, lambda model: model.resize_token_embeddings(VOCAB + 2))
    result = materialize(one.base, folders, combine="ties", scale=[1, 3], dtype="float32")
    rows = [merged(one.base, folder, dtype="float32")["lm_head.weight"][VOCAB:] for folder in folders]
    torch.testing.assert_close(weights(result.path)["lm_head.weight"][VOCAB:], sum(rows) / 2)
    assert read_json(result.path / "config.json")["vocab_size"] == VOCAB + 2
    assert verify(result.path, logits=True, tolerance=1e-4).logits["conclusive"]
    with pytest.raises(MaterializeError, match="differ in vocab_size"):
        materialize(one.base, [folders[0], one.train().adapter], combine="mean")


def test_the_default_density_gives_the_same_key_as_saying_it(trained):
    def key(**options):
        return materialize(trained.base, [trained.adapter] * 2, accept="applied-twice", **options).manifest["key"]

    assert key(combine="ties") == key(combine="ties", density=0.5)
    assert len({key(), key(combine="mean"), key(combine="ties"), key(combine="ties", density=0.4)}) == 4


@pytest.mark.parametrize(
    "options",
    [
        dict(density=0.5),
        dict(combine="mean", density=0.5),
        dict(combine="ties", density=0),
        dict(combine="dare", density=2),
    ],
)
def test_a_density_that_means_nothing_is_refused(trained, options):
    trained.refused("--density", **options)
