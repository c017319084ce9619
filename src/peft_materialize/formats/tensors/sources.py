"""Tensors whose shape and dtype are known, and whose values are read on demand."""

from __future__ import annotations

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from peft_materialize.common.files.digests import InputFile

from .dtypes import DTYPES, Shape, byte_size, byte_view, code_of, scratch, torch_dtype

if TYPE_CHECKING:
    import torch


class Source(ABC):
    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.numel = math.prod(shape)
        self.itemsize = byte_size(1, dtype)  # 0 where values are smaller than a byte

    @abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """A range of the flattened tensor. The caller must not change it."""

    @property
    def origin(self) -> object:
        """Equal for two sources only if they have the same values."""
        return self

    def read_into(self, start: int, buffer: memoryview) -> None:
        """As many values from `start` as fill the buffer."""
        buffer[:] = byte_view(self.read(start, start + len(buffer) // self.itemsize).contiguous())

    def load(self) -> torch.Tensor:
        return self.read(0, self.numel).view(self.shape)

    def floats(self, start: int, stop: int) -> Any:
        """The same range as a numpy array of fp32. The usual sources give it without torch."""
        return self.read(start, stop).float().numpy()


Tensors = dict[str, Source]


class Stored(Source):
    """Contiguous bytes in a file."""

    def __init__(self, shape: Shape, dtype: str, file: InputFile, offset: int) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset

    @property
    def origin(self) -> object:
        return self.file, self.offset, self.shape, self.dtype

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.file.read_into(self.offset + byte_size(start, self.dtype), buffer)

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = scratch((stop - start,), torch_dtype(self.dtype))
        self.read_into(start, byte_view(values))
        return values

    def floats(self, start: int, stop: int) -> Any:
        import numpy

        values = numpy.empty(stop - start, "uint16" if self.dtype == "BF16" else DTYPES[self.dtype][0])
        self.read_into(start, values.view("uint8").data)
        return (
            (values.astype("uint32") << 16).view("float32")
            if self.dtype == "BF16"
            else values.astype("float32", copy=False)
        )


class _Recent(threading.local):
    """Keeps alive the computed tensors that a thread has used lately, each with the last turn that it is kept for."""

    def __init__(self) -> None:
        self.values: dict[tuple[Source, str], tuple[Any, int]] = {}  # the least recently used first
        self.turn = 0


_recent = _Recent()
_RECENT_COUNT = 16


def next_turn() -> None:
    """This thread starts on another output tensor, and lets go of what the last few did not use."""
    _recent.turn += 1
    for key in [key for key, (_, last_turn) in _recent.values.items() if last_turn < _recent.turn]:
        del _recent.values[key]


class Computed(Source):
    """A tensor that can only be made whole. Threads that need it at the same time share one copy."""

    # An expert's gate, up and down matrices are written in turn, and the next expert's need the same factors.
    kept_for_turns = 3

    def __init__(self, shape: Shape, dtype: str) -> None:
        super().__init__(shape, dtype)
        self._alive: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @abstractmethod
    def compute(self) -> torch.Tensor: ...

    def read(self, start: int, stop: int) -> torch.Tensor:
        values: torch.Tensor = self._kept("torch", lambda: self.compute().contiguous().view(-1))
        return values[start:stop]

    def _kept(self, form: str, compute: Callable[[], Any]) -> Any:
        recent, key = _recent.values, (self, form)
        if (values := recent.pop(key, (None,))[0]) is None:
            with self._lock:
                if (values := self._alive.get(form)) is None:
                    values = self._alive[form] = compute()
        recent[key] = values, _recent.turn + self.kept_for_turns
        if len(recent) > _RECENT_COUNT:
            del recent[next(iter(recent))]
        return values


class Permuted(Computed):
    """Another tensor, seen in the shape `view`, with its dimensions put in `order`."""

    def __init__(self, shape: Shape, original: Source, view: Shape, order: tuple[int, ...]) -> None:
        super().__init__(shape, original.dtype)
        self._original, self._view, self._order = original, view, order

    def compute(self) -> torch.Tensor:
        return self._original.load().view(self._view).permute(self._order)

    def floats(self, start: int, stop: int) -> Any:
        return self._kept("numpy", self._compute_floats)[start:stop]

    def _compute_floats(self) -> Any:
        return self._original.floats(0, self.numel).reshape(self._view).transpose(self._order).ravel()


class Part(Source):
    """A contiguous stretch of another tensor."""

    def __init__(self, shape: Shape, whole: Source, start: int) -> None:
        super().__init__(shape, whole.dtype)
        self._whole, self._start = whole, start

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.read(self._start + start, self._start + stop)

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._whole.read_into(self._start + start, buffer)

    def floats(self, start: int, stop: int) -> Any:
        return self._whole.floats(self._start + start, self._start + stop)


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


def transposed(source: Source) -> Source:
    """Each matrix of a stack, or the one."""
    *stack, rows, columns = source.shape
    return Permuted((*stack, columns, rows), source, (-1, rows, columns), (0, 2, 1))


def kept_whole(source: Source) -> Source:
    """Read once for the several output tensors that need all of it."""
    return source if isinstance(source, Computed) else Permuted(source.shape, source, (-1,), (0,))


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
