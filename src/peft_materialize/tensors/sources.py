"""Tensors whose shape and dtype are known, and whose values are read on demand."""

from __future__ import annotations

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..storage.digests import InputFile
from ..storage.memory import HUGE_PAGE, new_buffer

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

# safetensors code -> (torch name, bytes)
DTYPES = {
    "F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1), "F8_E8M0": ("float8_e8m0fnu", 1),
    "I64": ("int64", 8), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1),
    "U64": ("uint64", 8), "U32": ("uint32", 4), "U16": ("uint16", 2), "U8": ("uint8", 1),
    "BOOL": ("bool", 1), "C64": ("complex64", 8),
}  # fmt: skip
CODES = {name: code for code, (name, _) in DTYPES.items()}
FLOATS = ("F64", "F32", "F16", "BF16")


def torch_dtype(code: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, DTYPES[code][0])
    return dtype


def code_of(dtype: torch.dtype) -> str:
    return CODES[str(dtype).removeprefix("torch.")]


def byte_view(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    import torch

    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def scratch(shape: Shape, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """Uninitialised. malloc would keep large ones after use, and so double the memory of a high-rank merge."""
    import torch

    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE or str(device) != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(new_buffer(size), dtype=dtype).view(shape)


class Source(ABC):
    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.numel = math.prod(shape)
        self.itemsize = DTYPES[dtype][1]

    @abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """A range of the flattened tensor. The caller must not change it."""

    def load(self) -> torch.Tensor:
        return self.read(0, self.numel).view(self.shape)


Tensors = dict[str, Source]


class Stored(Source):
    """Contiguous bytes in a file."""

    def __init__(self, shape: Shape, dtype: str, file: InputFile, offset: int) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.file.read_into(self.offset + start * self.itemsize, buffer)

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = scratch((stop - start,), torch_dtype(self.dtype))
        self.read_into(start, byte_view(values))
        return values


class _Recent(threading.local):
    """Keeps alive the computed tensors that a thread has used lately, each with the turn of its last use."""

    def __init__(self) -> None:
        self.values: OrderedDict[Source, tuple[torch.Tensor, int]] = OrderedDict()
        self.turn = 0


_recent = _Recent()
# An expert's gate, up and down matrices are written in turn, and the next expert's need the same factors.
_RECENT_TURNS, _RECENT_COUNT = 3, 16


def next_turn() -> None:
    """This thread starts on another output tensor, and lets go of what the last few did not use."""
    _recent.turn += 1
    for source in [source for source, (_, turn) in _recent.values.items() if turn < _recent.turn - _RECENT_TURNS]:
        del _recent.values[source]


class Computed(Source):
    """A tensor that can only be made whole. Threads that need it at the same time share one copy."""

    def __init__(self, shape: Shape, dtype: str, compute: Callable[[], torch.Tensor]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute
        self._alive: Callable[[], torch.Tensor | None] = lambda: None
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> torch.Tensor:
        with self._lock:
            if (values := self._alive()) is None:
                values = self._compute().contiguous().view(-1)
                self._alive = weakref.ref(values)
        _recent.values[self] = values, _recent.turn
        _recent.values.move_to_end(self)
        if len(_recent.values) > _RECENT_COUNT:
            _recent.values.popitem(last=False)
        return values[start:stop]


class Part(Source):
    """A contiguous stretch of another tensor."""

    def __init__(self, shape: Shape, whole: Source, start: int) -> None:
        super().__init__(shape, whole.dtype)
        self._whole, self._start = whole, start

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.read(self._start + start, self._start + stop)


class InMemory(Source):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), code_of(tensor.dtype))
        self._values = tensor.detach().contiguous().view(-1)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._values[start:stop].cpu()


class Resized(Source):
    """Another tensor with rows cut off, or with rows of zeros added."""

    def __init__(self, shape: Shape, dtype: str, original: Source | None) -> None:
        super().__init__(shape, dtype)
        self.original = original

    def read(self, start: int, stop: int) -> torch.Tensor:
        import torch

        values = torch.zeros(stop - start, dtype=torch_dtype(self.dtype), device="cpu")
        if self.original and start < (end := min(stop, self.original.numel)):
            values[: end - start] = self.original.read(start, end)
        return values


def transposed(matrix: Source) -> Source:
    return Computed(matrix.shape[::-1], matrix.dtype, lambda: matrix.load().T)


def same_values(first: Source, second: Source) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    step = 1 << 20
    ranges = [(start, min(start + step, first.numel)) for start in range(0, first.numel, step)]
    if isinstance(first, Stored) and isinstance(second, Stored) and first.dtype == second.dtype:
        size = first.itemsize
        return all(
            first.file.read(first.offset + a * size, (b - a) * size)
            == second.file.read(second.offset + a * size, (b - a) * size)
            for a, b in ranges
        )
    return all(first.read(a, b).double().equal(second.read(a, b).double()) for a, b in ranges)
