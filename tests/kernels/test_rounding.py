import pytest
import torch
from support.cases import ENGINES, edit_tensors, lora, snapshot, weights

from peft_materialize import MaterializeError, materialize
from peft_materialize.kernels import measure
from peft_materialize.kernels.rounding import StochasticRounder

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
    manifest = one.merge(engine=engine, scale=scale).manifest
    overall, by_tensor = true_shares(one, scale)
    assert manifest["delta_kept"] == pytest.approx(overall, abs=0.02)
    assert manifest["tensors"].keys() == by_tensor.keys()
    for name, (kept, size) in by_tensor.items():
        assert manifest["tensors"][name]["delta_kept"] == pytest.approx(kept, abs=0.02)
        assert manifest["tensors"][name]["relative_change"] == pytest.approx(size, rel=0.15)


def test_a_lost_change_warns_on_a_hit_too_and_can_be_a_gate(trained, caplog):
    with pytest.raises(MaterializeError, match="--min-delta-kept") as caught:
        trained.merge(scale=1e-4, min_delta_kept=0.5)
    assert caught.value.exit_code == 1 and sorted(path.name for path in trained.root.iterdir()) == ["adapter", "base"]
    for expected in (False, True):
        caplog.clear()
        assert trained.merge(scale=1e-4).cached is expected
        assert all(words in caplog.text for words in ("lost most", "--dtype float16", "--rounding stochastic"))
    with pytest.raises(MaterializeError, match="--min-delta-kept"):
        trained.merge(scale=1e-4, min_delta_kept=0.5)
    caplog.clear()
    assert (
        trained.merge(scale=1e-4, dtype="float32", min_delta_kept=0.99).manifest["dtype"] == "float32"
        and not caplog.text
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_rounding_keeps_a_tiny_change_and_repeats(case, dtype):
    one = case(**LARGE).train(lora(target_modules=["up_proj", "down_proj"]))
    edit_tensors(one.adapter_file, lambda t: t["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"][:9].zero_())
    one.live_model.load_adapter(one.adapter, "default")
    options = dict(scale=2e-4, dtype=dtype, max_shard_size="1MB")
    nearest = weights(one.merge(**options).path)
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
