"""The compiled LoRA kernel, against the plain formula and against the kernel in torch."""

import functools
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support.cases import cli

from peft_materialize import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.sink import DiscardSink
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.kernels import kernel, plain_lora
from peft_materialize.merge.compute.kernels.jit import widest_block
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import Change, PlannedTensor

pytestmark = pytest.mark.skipif(not widest_block(), reason="this CPU has no fused multiply-add, so torch does it all")


def planned(folder, weight, rank, scale, factors=torch.float32):
    torch.manual_seed(0)
    a, b = (0.05 * torch.randn(shape).to(factors) for shape in ((rank, weight.shape[1]), (weight.shape[0], rank)))
    save_file({"w": weight, "a": a, "b": b}, folder / "tensors.safetensors")
    stored = read_tensors(LocalFile(folder / "tensors.safetensors"))
    return PlannedTensor("w", stored["w"], stored["w"].dtype, (Change((LowRank(stored["a"], stored["b"], scale),)),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape, rank, scale, factors",
    [
        ((2048, 1024), 16, 2.0, torch.float32),
        ((301, 1000), 1, -0.37, torch.bfloat16),
        ((7, 33), 128, 0.01, torch.float16),
    ],
)
def test_it_is_within_a_rounding_step_of_torch_in_rare_weights(
    tmp_path, monkeypatch, dtype, shape, rank, scale, factors
):
    tensor = planned(tmp_path, (0.02 * torch.randn(shape)).to(dtype), rank, scale, factors)
    assert plain_lora.is_one_lora(tensor)
    ours, measured = Kernel().load(tensor), Kernel().write(tensor, DiscardSink())
    monkeypatch.setattr(plain_lora, "widest_block", lambda: 8)
    assert Kernel().load(tensor).equal(ours)  # as on another CPU
    monkeypatch.setattr(plain_lora, "widest_block", lambda: 0)
    steps = (ours.view(torch.int16).int() - Kernel().load(tensor).view(torch.int16)).abs()
    assert steps.max() <= 1 and steps.sum() <= 1e-4 * steps.numel()
    by_torch = Kernel().write(tensor, DiscardSink())
    for name in ("kept", "delta", "base"):
        assert getattr(measured, name) == pytest.approx(getattr(by_torch, name), rel=1e-4), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape, rank, scale", [((2048, 1024), 16, 2.0), ((301, 1000), 3, -0.37)])
@pytest.mark.parametrize("name", ["compiled", "torch"])
def test_each_kernel_computes_the_reference_formula(tmp_path, monkeypatch, name, dtype, shape, rank, scale):
    if name == "torch":
        monkeypatch.setattr(plain_lora, "widest_block", lambda: 0)
    weight = (0.02 * torch.randn(shape)).to(dtype)
    tensor = planned(tmp_path, weight, rank, scale)
    [lora] = tensor.changes[0].edits
    expected = plain_lora.reference_merge(weight, lora.a.load(), lora.b.load(), scale)
    assert Kernel().name_for([tensor]) == name
    merged = Kernel().load(tensor)
    # A sum in another order can fall on the other side of a tie.
    assert (merged != expected).sum() <= 1e-4 * weight.numel() < (weight != expected).sum()
    torch.testing.assert_close(merged, expected, rtol=torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bases_own_infinities_stay_and_a_new_one_is_refused(tmp_path, dtype):
    weight = torch.tensor([[-torch.inf, torch.nan, 0, torch.finfo(dtype).max]] * 4).to(dtype)
    merged = Kernel().load(planned(tmp_path, weight, 4, 1.0))
    assert merged[:, 0].isneginf().all() and merged[:, 1].isnan().all() and merged[:, 2:].isfinite().all()
    with pytest.raises(MaterializeError, match="overflow"):
        Kernel().load(planned(tmp_path, weight.nan_to_num(0, 0, 0).flip(1).repeat(16, 1), 4, 3e38))


def test_a_merge_on_a_known_base_imports_no_torch(warm):
    done = cli(*warm.flags, "--output", warm.output, "--json", env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not json.loads(done.stdout)["cached"] and "llvmlite" in imported and not imported & {"torch", "transformers"}
    assert warm.error() < 0.04


def test_without_llvmlite_torch_merges_and_the_manifest_says_so(warm, monkeypatch):
    assert warm.merge().manifest["kernel"] == "compiled"
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.delitem(sys.modules, "peft_materialize.merge.compute.kernels.jit")
    for name in ("_module", "_can_run_compiled_code"):
        monkeypatch.setattr(kernel, name, functools.cache(getattr(kernel, name).__wrapped__))
    assert warm.merge(scale=1.001).manifest["kernel"] == "torch"
    assert warm.error() < 0.04


# PR_SET_MDWE with PR_MDWE_REFUSE_EXEC_GAIN, which is what systemd's MemoryDenyWriteExecute sets.
WITHOUT_GENERATED_CODE = """
import ctypes, runpy, sys
if sys.platform != "linux" or ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
    sys.exit(77)
runpy.run_module("peft_materialize", run_name="__main__")
"""


@pytest.mark.parametrize("flags", [[], ["--scale", "0.001"], ["--quantize", "fp8"]], ids=["plain", "faint", "fp8"])
def test_where_generated_code_is_forbidden_torch_merges(warm, flags):
    command = [sys.executable, "-c", WITHOUT_GENERATED_CODE, *warm.flags, *flags, "--output", warm.output]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this system has no such switch")
    assert done.returncode == 0, done.stderr
    assert json.loads((warm.output / "merge_manifest.json").read_text())["kernel"] == "torch"
    assert flags or warm.error() < 0.04
