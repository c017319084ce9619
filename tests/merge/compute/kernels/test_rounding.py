import json

import pytest
import torch
from peft import IA3Config, LoHaConfig
from support.cases import ENGINES, codes, edit_tensors, lora, read_json, snapshot, weights

from peft_materialize import MaterializeError, materialize, merged
from peft_materialize.merge.compute.kernels import measure
from peft_materialize.merge.compute.kernels.stochastic import StochasticRounder

LARGE = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=1)


def true_shares(one, scale):
    """delta_kept and the relative change of each tensor, in fp64, from PEFT's own delta."""
    base, written, sums = weights(one.base), weights(one.output), {}
    for name, layer in one.live_model.base_model.model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            delta, before = scale * layer.get_delta_weight("default").detach().double(), base[f"{name}.weight"].double()
            sums[f"{name}.weight"] = (
                ((written[f"{name}.weight"] - before) * delta).sum(),
                delta.square().sum(),
                before.square().sum(),
            )
    overall = float(sum(s[0] for s in sums.values()) / sum(s[1] for s in sums.values()))
    return overall, {name: (float(s[0] / s[1]), float((s[1] / s[2]).sqrt())) for name, s in sums.items()}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scale", [1e-4, 3e-3, 1])
@pytest.mark.parametrize("rows", ["even", "one hot row", "half untrained"])
def test_delta_kept_is_within_0_02_of_the_truth(case, engine, scale, rows):
    one = case(hidden_size=1024, intermediate_size=4096, num_hidden_layers=1).train(
        lora(target_modules=["up_proj", "down_proj"])
    )
    for name, b in one.live_model.named_parameters():
        if "lora_B" in name and rows != "even":
            b.data[slice(777, 778) if rows == "one hot row" else slice(len(b) // 2)] *= 300 * (rows == "one hot row")
    one.live_model.save_pretrained(one.adapter)
    manifest = one.merge(engine=engine, scale=scale, rounding="nearest").manifest
    overall, by_tensor = true_shares(one, scale)
    assert manifest["delta_kept"] == pytest.approx(overall, abs=0.02)
    assert manifest["tensors"].keys() == by_tensor.keys()
    for name, (kept, size) in by_tensor.items():
        assert manifest["tensors"][name]["delta_kept"] == pytest.approx(kept, abs=0.02)
        assert manifest["tensors"][name]["relative_change"] == pytest.approx(size, rel=0.15)


def test_a_loss_under_a_rounding_that_was_asked_for_is_a_doubt(trained):
    trained.found("rounding-loss", "lost the change", scale=1e-4, rounding="nearest")


def test_min_delta_kept_refuses_a_new_merge_and_a_hit(trained):
    for _ in ("new", "already there"):
        with pytest.raises(MaterializeError, match="--min-delta-kept") as caught:
            trained.merge(scale=1e-4, rounding="nearest", min_delta_kept=0.5)
        assert caught.value.exit_code == 1
        trained.merge(scale=1e-4, rounding="nearest")
    assert codes(trained.merge(scale=1e-4, dtype="float32", min_delta_kept=0.99)) == []


def change_and_what_is_written(one, **options):
    """By tensor, against the base. The exact change comes from an fp32 merge, which other tests hold to PEFT's."""
    exact = weights(materialize(one.base, one.adapter, dtype="float32", **options).path)
    result, base = one.merge(**options), weights(one.base)
    written = weights(result.path)
    changes = {
        name: (exact[name] - base[name], written[name].float() - base[name]) for name in result.manifest["tensors"]
    }
    return result, changes


def share(change, written, axis=None):
    shares = (change * written).sum(axis) / change.square().sum(axis)
    return float(shares) if axis is None else shares


WIDE = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1)


@pytest.mark.parametrize(
    "family, sizes, config, options",
    [
        ("llama", LARGE | dict(intermediate_size=4096), lora(target_modules=["up_proj", "down_proj"]), {}),
        ("llama", LARGE | dict(intermediate_size=4096), lora(target_modules=["up_proj"], use_dora=True), {}),
        ("llama", WIDE, lora(target_modules=["up_proj"]), dict(engine="transformers")),
        ("llama", WIDE, lora(target_modules=["up_proj"]), dict(combine="ties")),
        ("llama", WIDE, lora(modules_to_save=["up_proj"], target_modules=["down_proj"]), {}),
        ("llama", WIDE, LoHaConfig(target_modules=["up_proj"], init_weights=False), {}),
        ("llama", WIDE, IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"]), dict(scale=0.01)),
        ("mixtral", WIDE, lora(target_modules=[], target_parameters=["experts.down_proj"]), {}),
        ("gpt_oss", WIDE, lora(target_modules=[], target_parameters=["experts.down_proj"]), {}),
    ],
    ids=["lora", "dora", "transformers", "ties", "saved", "loha", "ia3", "experts", "stacked-experts"],
)
def test_auto_keeps_a_faint_change_in_each_tensor(case, family, sizes, config, options):
    one = case(family, **sizes).train(config)
    options = dict(scale=5e-4) | options
    result, changes = change_and_what_is_written(one, **options)
    assert codes(result) == []
    for name, (change, written) in changes.items():
        assert share(change, written) == pytest.approx(1, abs=0.1), name
        assert result.manifest["tensors"][name]["delta_kept"] == pytest.approx(share(change, written), abs=0.02)
    assert one.merge(rounding="nearest", **options).manifest["delta_kept"] < 0.8


@pytest.mark.parametrize(
    "family, sizes, module, inputs",
    [
        ("llama", LARGE, "up_proj", 1),
        ("gpt2", dict(n_embd=512, n_layer=1), "c_fc", 0),
        ("llama", WIDE | dict(hidden_size=2048), "embed_tokens", 0),
    ],
)
def test_an_input_with_small_weights_is_not_overshot(case, family, sizes, module, inputs):
    """Real models have such inputs, where the activations are largest."""
    one = case(family, **sizes)
    edit_tensors(one.base / "model.safetensors", lambda all: shrink_first_inputs(all, module, inputs))
    one.train(lora(target_modules=[module]))
    _, changes = change_and_what_is_written(one, scale=5e-4)
    [(change, written)] = [pair for name, pair in changes.items() if module in name]
    by_input = share(change, written, 1 - inputs)
    assert by_input[:4].tolist() == pytest.approx([1] * 4, abs=0.15)
    assert by_input[4:].median() == pytest.approx(1, abs=0.1)


def shrink_first_inputs(tensors, module, inputs):
    [weight] = [tensor for name, tensor in tensors.items() if name.endswith(f"{module}.weight")]
    weight.narrow(inputs, 0, 4).div_(64)


@pytest.mark.parametrize("columns", [512, 4096], ids=["judged whole", "judged by a probe"])
def test_a_tensor_that_survives_is_rounded_to_nearest_beside_a_faint_one(case, columns):
    one = case(**LARGE | dict(intermediate_size=columns)).train(lora(target_modules=["up_proj", "down_proj"]))
    edit_tensors(
        one.adapter_file, lambda all: all["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"].mul_(1e-3)
    )
    nearest = weights(one.found("rounding-loss", "median", rounding="nearest").path)
    result = one.merge(strict=True)
    assert (
        [name for name, tensor in weights(one.output).items() if not tensor.equal(nearest[name])]
        == [name for name, entry in result.manifest["tensors"].items() if entry.get("rounding") == "gain"]
        == ["model.layers.0.mlp.up_proj.weight"]
    )


def test_gains_are_closer_to_the_trained_weights_than_stochastic_rounding(case):
    one, errors = case(**LARGE).train(lora(target_modules=["up_proj"])), {}
    for rounding in ("auto", "stochastic"):
        [(change, written)] = change_and_what_is_written(one, scale=1e-4, rounding=rounding)[1].values()
        errors[rounding] = (written - change).square().sum()
    assert errors["auto"] < errors["stochastic"] / 4


def test_weights_that_all_change_by_one_part_of_a_step_are_rounded_stochastically(case):
    one = case(**LARGE)
    edit_tensors(one.base / "model.safetensors", lambda all: all["model.layers.0.mlp.up_proj.weight"].fill_(1.5))
    one.train(lora(target_modules=["up_proj"]))
    edit_tensors(one.adapter_file, lambda all: {name: torch.full_like(one, 0.01) for name, one in all.items()})
    result, changes = change_and_what_is_written(one)
    assert [entry["rounding"] for entry in result.manifest["tensors"].values()] == ["stochastic"]
    assert share(*changes["model.layers.0.mlp.up_proj.weight"]) == pytest.approx(1, abs=0.02)


def test_a_blend_keeps_a_small_step_towards_a_close_model(case, command):
    one = case(**LARGE | dict(intermediate_size=4096)).train(lora(target_modules=["up_proj", "q_proj"]), std=0.005)
    a, b = weights(one.base), weights(one.merge().path)
    _, out, _ = command("blend", one.base, one.output, one.root / "blend", "--alpha", "0.05", "--json")
    assert json.loads(out)["findings"] == []
    for name, tensor in weights(one.root / "blend").items():
        if not a[name].equal(b[name]):
            assert share(0.05 * (b[name].float() - a[name]), tensor.float() - a[name]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "config, engine",
    [({}, "stream"), ({}, "transformers"), (dict(use_dora=True), "stream")],
    ids=["lora", "transformers", "dora"],
)
def test_a_change_as_small_as_fp32s_error_is_kept(case, config, engine):
    """As in the first steps of an RL run, some tensors move by more than 3e-7 of their norm, and others by less."""
    one = case(**LARGE).train(lora(target_modules=["up_proj", "gate_proj", "down_proj"], **config), std=0)
    torch.manual_seed(0)
    for name, layer in one.live_model.base_model.model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            b = layer.lora_B["default"].weight.data.normal_()
            size = layer.get_delta_weight("default").norm() / layer.get_base_layer().weight.norm()
            b *= float((3.6e-7 if "up_proj" in name else 2.4e-7) / size)
    one.live_model.save_pretrained(one.adapter)
    result = one.merge(engine=engine, strict=True)
    sizes = sorted(tensor["relative_change"] for tensor in result.manifest["tensors"].values())
    assert sizes[1] < 3e-7 < sizes[2]
    assert result.manifest["delta_kept"] == pytest.approx(1, abs=0.1)
    assert [kept for kept, _ in true_shares(one, 1)[1].values()] == pytest.approx([1] * 3, abs=0.2)


def test_the_untrained_layers_of_a_dora_stay_the_bases_own(case):
    one = case(**LARGE).train(lora(target_modules=["up_proj", "down_proj"], use_dora=True), std=0)

    def train_only_up_proj(tensors):
        tensors["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"].fill_(1)
        # Another device adds up the norms in another order.
        tensors["base_model.model.model.layers.0.mlp.down_proj.lora_magnitude_vector"].mul_(1 + 2**-22)

    edit_tensors(one.adapter_file, train_only_up_proj)
    untrained = "model.layers.0.mlp.down_proj.weight"
    result = one.merge(strict=True)
    assert result.manifest["tensors"][untrained]["relative_change"] > 1e-7
    assert "rounding" not in result.manifest["tensors"][untrained]
    assert weights(one.output)[untrained].equal(weights(one.base)[untrained])


def test_a_change_that_no_rounding_keeps_is_refused(case):
    one = case().train(lora(target_modules=["q_proj"], modules_to_save=["norm"]), std=0)
    edit_tensors(one.adapter_file, lambda all: {name: value + 1e-6 * ("norm" in name) for name, value in all.items()})
    one.found("change-lost", "--dtype float32")
    assert codes(one.merge(dtype="float32")) == []


def test_a_wider_base_that_is_rounded_anyway_raises_no_alarm(case):
    one = case(dtype=torch.float32, **LARGE).train(lora(target_modules=["up_proj", "down_proj"]))
    assert one.merge(scale=1e-4, dtype="bfloat16", strict=True).manifest["delta_kept"] == pytest.approx(1, abs=0.15)


def test_tied_tensors_that_are_both_stored_stay_equal(case):
    one = case("llama_tied", hidden_size=512)
    edit_tensors(one.base / "model.safetensors", lambda all: all | {"lm_head.weight": all["model.embed_tokens.weight"]})
    one.train(lora(target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True))
    written = weights(one.merge(scale=5e-4).path)
    assert read_json(one.output / "config.json")["tie_word_embeddings"]
    assert written["lm_head.weight"].equal(written["model.embed_tokens.weight"])


@pytest.mark.parametrize("dora", [False, True])
def test_auto_gives_the_same_bytes_for_any_workers_and_in_memory(case, dora):
    one = case(**LARGE).train(lora(target_modules=["up_proj", "down_proj"], use_dora=dora))
    options = dict(scale=5e-4, max_shard_size="1MB")
    expected = one.merge(workers=1, **options).manifest["files"]
    assert materialize(one.base, one.adapter, workers=7, **options).manifest["files"] == expected
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(dict(merged(one.base, one.adapter, **options)), weights(one.output), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_rounding_keeps_a_tiny_change_and_repeats(case, dtype):
    one = case(**LARGE).train(lora(target_modules=["up_proj", "down_proj"]))
    edit_tensors(one.adapter_file, lambda t: t["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"][:9].zero_())
    one.live_model.load_adapter(one.adapter, "default")
    options = dict(scale=2e-4, dtype=dtype, max_shard_size="1MB")
    nearest = weights(one.merge(rounding="nearest", **options).path)
    assert true_shares(one, 2e-4)[0] < 0.7
    stochastic = weights(one.merge(rounding="stochastic", workers=1, **options).path)
    assert 0.95 < true_shares(one, 2e-4)[0] < 1.05
    assert all(
        stochastic[name].equal(nearest[name]) for name in nearest if "up_proj" not in name and "down_proj" not in name
    )
    if dtype == "bfloat16":
        assert stochastic["model.layers.0.mlp.up_proj.weight"][:9].equal(
            weights(one.base)["model.layers.0.mlp.up_proj.weight"][:9]
        )
    other = materialize(one.base, one.adapter, one.root / "other", rounding="stochastic", workers=5, **options)
    assert {name: entry["sha256"] for name, entry in other.manifest["files"].items()}.items() < snapshot(
        one.output
    ).items()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0001, -0.99995, 3.3e-7, -1234.567, 0.5, 0.0])
def test_stochastic_rounding_is_unbiased_between_the_two_neighbours(dtype, value):
    tile = torch.full((1000, 1000), value)
    rounded = StochasticRounder("seed")(tile.clone(), dtype).to(dtype)
    low, high = rounded.aminmax()
    assert low.float() <= tile[0, 0] <= high.float() and (low == high or torch.nextafter(low, high) == high)
    assert abs(rounded.double().mean() - tile[0, 0].double()) <= 0.003 * float(high - low)


def test_the_bytes_do_not_depend_on_the_workers_or_the_tile_size(case, monkeypatch):
    one = case(**LARGE).train(lora(target_modules="all-linear"))
    expected = one.merge(workers=1, max_shard_size="1MB").manifest["files"]
    monkeypatch.setattr(measure, "CPU_TILE", 1 << 15)
    assert materialize(one.base, one.adapter, workers=7, max_shard_size="1MB").manifest["files"] == expected


def test_a_merge_leaves_torchs_settings_as_it_found_them(trained):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        trained.merge()
        assert torch.get_num_threads() == 3 and torch.get_float32_matmul_precision() == "highest"
    finally:
        torch.set_num_threads(threads)
