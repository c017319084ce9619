"""The decoder in machine code, against the one in torch."""

import pytest
import torch
from safetensors.torch import save_file

from peft_materialize.common.files.digests import LocalFile
from peft_materialize.formats.quantization.codes import ByteCodes, PackedFp4, PackedInts
from peft_materialize.formats.quantization.scaled import Scaled, block_count
from peft_materialize.formats.tensors.dtypes import byte_view, torch_dtype
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.compute.kernels.jit import widest_block
from peft_materialize.merge.compute.kernels.jit_decode import fastest_reader

pytestmark = pytest.mark.skipif(not widest_block(), reason="this CPU has no fused multiply-add, so torch does it all")

CODES = {
    "e4m3": (torch.float8_e4m3fn, ByteCodes),
    "int8": (torch.int8, ByteCodes),
    "e2m1": (torch.uint8, PackedFp4),
    "packed int4": (torch.int32, lambda stored: PackedInts(stored, 4, 512, -8)),
    "packed int8": (torch.int32, lambda stored: PackedInts(stored, 8, 256, -128)),
}


def scaled(folder, kind, block, dtype, has_zeros, spoil=lambda scales: None):
    """Two matrices of 9 rows. Each row has every byte."""
    torch.manual_seed(0)
    stored_as, read = CODES[kind]
    data = torch.stack([torch.randperm(256) for _ in range(18)]).byte().view(2, 9, 256)
    save_file({"codes": data.view(stored_as)}, folder / "codes")
    codes = read(read_tensors(LocalFile(folder / "codes"))["codes"])
    count = block_count(codes.shape, block)
    scales = torch.randn(count) * 10.0 ** torch.randint(-8, 4, (count,))  # fp16 both underflows and overflows
    spoil(scales)
    save_file({"scales": scales, "zeros": torch.randint(-8, 8, (count,)).char()}, folder / "rest")
    rest = read_tensors(LocalFile(folder / "rest"))
    return Scaled(codes, rest["scales"], block, rest["zeros"] if has_zeros else None, rounded_to=dtype)


def assert_same_bits(source):
    expected = source.load().view(18, -1)[5:16]
    ours = torch.empty_like(expected)
    fastest_reader(source)(5 * source.shape[-1], byte_view(ours))
    assert ours.dtype == torch_dtype(source.dtype) and ours.isnan().equal(expected.isnan())
    assert ours.view(torch.int16)[~ours.isnan()].equal(expected.view(torch.int16)[~ours.isnan()])


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
@pytest.mark.parametrize("block, has_zeros", [((1, 16), False), ((1, 128), True), ((4, 32), False), ((9, 999), True)])
@pytest.mark.parametrize("kind", CODES)
def test_every_code_gives_the_same_bits(tmp_path, kind, block, has_zeros, dtype):
    source = scaled(tmp_path, kind, block, dtype, has_zeros)
    assert fastest_reader(source) != source.read_into
    assert_same_bits(source)


@pytest.mark.parametrize("block", [(1, 8), (1, 48)])
def test_blocks_that_fit_no_vector_are_left_to_torch(tmp_path, block):
    assert_same_bits(scaled(tmp_path, "int8", block, "BF16", False))


def test_a_scale_of_all_ones_stays_nan(tmp_path):
    assert_same_bits(scaled(tmp_path, "int8", (1, 16), "BF16", False, lambda s: s.view(torch.int32).fill_(-1)))
