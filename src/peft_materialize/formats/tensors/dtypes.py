"""The dtypes of the safetensors format. Throughout the package, a dtype is one of its codes, such as "BF16"."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from peft_materialize.common.files.memory import HUGE_PAGE, new_buffer

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

# The name in torch and the size in bits, for each code. torch itself has no 6-bit types.
DTYPES = {
    "F64": ("float64", 64), "F32": ("float32", 32), "F16": ("float16", 16), "BF16": ("bfloat16", 16),
    "F8_E4M3": ("float8_e4m3fn", 8), "F8_E5M2": ("float8_e5m2", 8), "F8_E8M0": ("float8_e8m0fnu", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8), "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F6_E2M3": ("float6_e2m3fn", 6), "F6_E3M2": ("float6_e3m2fn", 6), "F4": ("float4_e2m1fn_x2", 4),
    "I64": ("int64", 64), "I32": ("int32", 32), "I16": ("int16", 16), "I8": ("int8", 8),
    "U64": ("uint64", 64), "U32": ("uint32", 32), "U16": ("uint16", 16), "U8": ("uint8", 8),
    "BOOL": ("bool", 8), "C64": ("complex64", 64),
}  # fmt: skip
CODES = {name: code for code, (name, _) in DTYPES.items()}
FLOATS = ("F64", "F32", "F16", "BF16")


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide two integers, rounding up."""
    return -(-numerator // denominator)


def byte_size(count: int, code: str) -> int:
    """Return the number of bytes that `count` values of a dtype take."""
    return count * DTYPES[code][1] // 8


def torch_dtype(code: str) -> torch.dtype:
    """Return torch's dtype for a code, or uint8 if torch has none."""
    import torch

    dtype: torch.dtype = getattr(torch, DTYPES[code][0], torch.uint8)
    return dtype


def code_of(dtype: torch.dtype) -> str:
    """Return the code of one of torch's dtypes."""
    return CODES[str(dtype).removeprefix("torch.")]


def byte_view(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous CPU tensor as a writable view, without copying them."""
    import torch

    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.view(-1).view(torch.uint8).numpy().data


def empty_tensor(shape: Shape, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """Do what `torch.empty` does, but give a large tensor's memory back to the system when it is dropped.

    malloc would keep that memory, which doubles the peak of a high-rank merge.
    """
    import torch

    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE or str(device) != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(new_buffer(size), dtype=dtype).view(shape)
