import pytest
import torch
from support.cases import lora, snapshot, weights

from peft_materialize import materialize

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "npu": hasattr(torch, "npu")}


def on(device):
    return pytest.mark.skipif(not PRESENT[device], reason=f"this machine has no {device} device")


def assert_equal_but_for_ties(first, second):
    steps = torch.cat([(first[name].view(torch.int16) - second[name].view(torch.int16)).view(-1) for name in first])
    assert steps.count_nonzero() <= 1e-3 * len(steps)  # TF32 would change about one weight in twenty
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("device", [pytest.param(device, marks=on(device)) for device in PRESENT])
@pytest.mark.parametrize("options", [{}, dict(use_dora=True), dict(trainable_token_indices=[3])])
def test_the_stream_engine_gives_the_cpus_result(case, device, options, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    one = case(hidden_size=512).train(lora(**options))
    assert_equal_but_for_ties(weights(one.merge(device=device).path), weights(materialize(one.base, one.adapter).path))
    assert 0.95 < one.merge(device=device, rounding="stochastic", scale=0.01).manifest["delta_kept"] < 1.05


@on("cuda")
@pytest.mark.parametrize("limits", [None, "0=5MB,cpu=1GB"])
def test_the_transformers_engine_across_gpu_and_cpu(case, limits):
    one = case(hidden_size=512, num_hidden_layers=16).train()
    result = one.merge(device_map="auto", max_memory=limits)
    assert_equal_but_for_ties(weights(result.path), weights(materialize(one.base, one.adapter).path))


@pytest.mark.parametrize("device", [*(device for device in PRESENT if not PRESENT[device]), "cuda:99"])
def test_an_absent_device_is_refused(trained, device):
    trained.refused(f"--device {device}", "--device cpu", device=device)


@pytest.mark.parametrize("options", [dict(device_map="auto", max_memory="cpu=1GB"), dict(device_map="cpu")])
def test_a_device_map_implies_the_transformers_engine(trained, options):
    assert trained.merge(**options).manifest["engine"] == "transformers" and trained.error() < 0.04


@pytest.mark.parametrize(
    "options",
    [dict(device_map="auto", max_memory="cpu=30kB"), dict(max_memory="cpu=30kB,disk=1GB"), dict(device_map="disk")],
)
def test_disk_offload_never_reaches_peft(trained, options, monkeypatch):
    monkeypatch.chdir(trained.root)
    before = snapshot(trained.base)
    trained.refused("disk offload", "--engine stream", base="base", **options)
    assert snapshot(trained.base) == before
