"""The compiled FP8 kernel, against the one in torch and against torch's own cast."""

import pytest
import torch
from safetensors.torch import save_file

from peft_materialize import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.sink import DiscardSink
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.kernels import plain_fp8
from peft_materialize.merge.compute.kernels.jit import widest_block
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.kernels.thresholds import summarize
from peft_materialize.merge.compute.plan import Change, Fp8Rows, PlannedTensor

pytestmark = pytest.mark.skipif(not widest_block(), reason="this CPU has no fused multiply-add, so torch does it all")


def planned(folder, weight, a=None, b=None):
    """The codes and the scales of a matrix, with a LoRA of scale 2 if its factors are given."""
    save_file({"w": weight} | ({} if a is None else {"a": a, "b": b}), folder / "tensors.safetensors")
    stored = read_tensors(LocalFile(folder / "tensors.safetensors"))
    changes = () if a is None else (Change((LowRank(stored["a"], stored["b"], 2.0),)),)
    scale_dtype = "BF16" if weight.dtype == torch.bfloat16 else "F32"
    codes = PlannedTensor("w", stored["w"], "F8_E4M3", changes, fp8=Fp8Rows("codes", scale_dtype))
    scales = PlannedTensor("w_scale", stored["w"], scale_dtype, changes, fp8=Fp8Rows("scales", scale_dtype))
    assert plain_fp8.is_plain_fp8(codes)
    return codes, scales


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lanes", [1, 16, 64])
def test_every_16_bit_value_gets_the_code_of_torchs_cast(tmp_path, monkeypatch, dtype, lanes):
    monkeypatch.setattr(plain_fp8, "widest_block", lambda: lanes)
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype).nan_to_num(0).clamp(-448, 448)
    codes, scales = planned(tmp_path, values[None])
    assert Kernel().load(scales).tolist() == [[1]]
    assert Kernel().load(codes).view(torch.uint8).equal(values[None].to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape, rank", [((2048, 1024), 16), ((301, 1000), 3), ((7, 33), 128)])
def test_a_lora_gives_the_values_and_the_measure_of_the_torch_kernel(tmp_path, monkeypatch, dtype, shape, rank):
    torch.manual_seed(0)
    weight = (0.02 * torch.randn(shape)).to(dtype)
    a, b = 0.02 * torch.randn(rank, shape[1]), 0.02 * torch.randn(shape[0], rank)
    codes, scales = planned(tmp_path, weight, a, b)
    our_codes, our_scales, ours = Kernel().load(codes), Kernel().load(scales), Kernel().write(codes, DiscardSink())
    monkeypatch.setattr(plain_fp8, "widest_block", lambda: 0)
    steps = (our_codes.view(torch.uint8).int() - Kernel().load(codes).view(torch.uint8)).abs()
    assert steps.max() <= 1 and steps.sum() <= 1e-4 * steps.numel()
    torch.testing.assert_close(our_scales, Kernel().load(scales))
    by_torch = Kernel().write(codes, DiscardSink())
    for name in ("kept", "delta", "base", "noise"):
        assert getattr(ours, name) == pytest.approx(getattr(by_torch, name), rel=1e-3), name
    change = 2 * b.double() @ a.double()
    error = our_codes.double() * our_scales - weight - change
    assert summarize([ours]).rounding_noise == pytest.approx(float(error.norm() / change.norm()), rel=0.05)


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_one_value_that_is_not_finite_is_refused(tmp_path, bad):
    weight = torch.ones(8, 128, dtype=torch.bfloat16)
    weight[5, 3] = bad
    for tensor in planned(tmp_path, weight):
        with pytest.raises(MaterializeError, match="FP8 cannot hold"):
            Kernel().load(tensor)
