"""A `Source` is a tensor whose shape and dtype are known, and whose values are read on demand.

A merge is planned on sources without reading any weights, and then reads each in small ranges, which bounds its memory.
`Stored` is the usual kind, and the others are views of it. torch is imported only when it is needed.
"""

from __future__ import annotations

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from peft_materialize.common.files.digests import InputFile

from .dtypes import DTYPES, Shape, byte_size, byte_view, code_of, empty_tensor, torch_dtype

if TYPE_CHECKING:
    import torch


class Source(ABC):
    """A tensor that is read on demand. Positions count the values of the flattened tensor, not bytes."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.numel = math.prod(shape)
        self.itemsize = byte_size(1, dtype)  # 0 where values are smaller than a byte

    @abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """Return the values from `start` up to `stop`, as a flat CPU tensor. The caller must not change them."""

    @property
    def origin(self) -> object:
        """A hashable identity. Two sources with equal origins have the same values."""
        return self

    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fill the buffer with the bytes of the values from `start` on."""
        buffer[:] = byte_view(self.read(start, start + len(buffer) // self.itemsize).contiguous())

    def load(self) -> torch.Tensor:
        """Return the whole tensor, in its own shape."""
        return self.read(0, self.numel).view(self.shape)

    def floats(self, start: int, stop: int) -> Any:
        """Return a range of values as a numpy array of fp32. The usual sources do this without importing torch."""
        return self.read(start, stop).float().numpy()


Tensors = dict[str, Source]


class Stored(Source):
    """A tensor whose bytes lie contiguously in a file, from `offset` on."""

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
        values = empty_tensor((stop - start,), torch_dtype(self.dtype))
        self.read_into(start, byte_view(values))
        return values

    def floats(self, start: int, stop: int) -> Any:
        import numpy

        if self.dtype == "BF16":  # numpy has no such type. A bfloat16 is the upper half of an fp32
            bits = numpy.empty(stop - start, "uint16")
            self.read_into(start, bits.view("uint8").data)
            return (bits.astype("uint32") << 16).view("float32")
        values = numpy.empty(stop - start, DTYPES[self.dtype][0])
        self.read_into(start, values.view("uint8").data)
        return values.astype("float32", copy=False)

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Return the raw bytes of a range of values. From a remote file, this fetches only those bytes."""
        return self.file.read(self.offset + byte_size(start, self.dtype), byte_size(stop - start, self.dtype))


class _RecentlyComputed(threading.local):
    """Keeps alive the values of the `Computed` sources that this thread has read lately."""

    def __init__(self) -> None:
        # The number of output tensors that this thread has started.
        self.tensor_count = 0
        # The values, and the last count at which they are kept. The least recently used come first.
        self.entries: dict[tuple[Source, str], tuple[Any, int]] = {}


_recent = _RecentlyComputed()
_MOST_RECENT_ENTRIES = 16


def start_next_output_tensor() -> None:
    """Note that this thread starts on another output tensor, and free the computed values that have expired."""
    _recent.tensor_count += 1
    expired = [key for key, (_, kept_until) in _recent.entries.items() if kept_until < _recent.tensor_count]
    for key in expired:
        del _recent.entries[key]


class Computed(Source):
    """A tensor that can only be computed whole. It is kept briefly, and threads that need it share one copy."""

    # The values are freed once this many further output tensors have not read them. An expert's gate, up and down
    # matrices are written in turn, and the next expert then needs the same LoRA factors.
    kept_for_tensors = 3

    def __init__(self, shape: Shape, dtype: str) -> None:
        super().__init__(shape, dtype)
        self._alive: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @abstractmethod
    def compute(self) -> torch.Tensor:
        """Return the whole tensor."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        values: torch.Tensor = self._kept("torch", lambda: self.compute().contiguous().view(-1))
        return values[start:stop]

    def _kept(self, form: str, compute: Callable[[], Any]) -> Any:
        """Return the values in one form, "torch" or "numpy". They are computed only if no thread still holds them."""
        recent = _recent.entries
        key = (self, form)
        if key in recent:
            values, _ = recent.pop(key)
        else:
            with self._lock:
                values = self._alive.get(form)
                if values is None:
                    values = compute()
                    self._alive[form] = values
        recent[key] = values, _recent.tensor_count + self.kept_for_tensors
        if len(recent) > _MOST_RECENT_ENTRIES:
            del recent[next(iter(recent))]
        return values


class Permuted(Computed):
    """The tensor `original.view(view).permute(order).reshape(shape)`."""

    def __init__(self, shape: Shape, original: Source, view: Shape, order: tuple[int, ...]) -> None:
        super().__init__(shape, original.dtype)
        self._original = original
        self._view = view
        self._order = order

    def compute(self) -> torch.Tensor:
        return self._original.load().view(self._view).permute(self._order)

    def floats(self, start: int, stop: int) -> Any:
        return self._kept("numpy", self._compute_floats)[start:stop]

    def _compute_floats(self) -> Any:
        return self._original.floats(0, self.numel).reshape(self._view).transpose(self._order).ravel()


class Part(Source):
    """A contiguous range of another tensor's values, from `start` on, in a shape of its own."""

    def __init__(self, shape: Shape, whole: Source, start: int) -> None:
        super().__init__(shape, whole.dtype)
        self._whole = whole
        self._start = start

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.read(self._start + start, self._start + stop)

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._whole.read_into(self._start + start, buffer)

    def floats(self, start: int, stop: int) -> Any:
        return self._whole.floats(self._start + start, self._start + stop)


class InMemory(Source):
    """A torch tensor that is already loaded, on any device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), code_of(tensor.dtype))
        self._values = tensor.detach().contiguous().view(-1)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._values[start:stop].cpu()


class Resized(Source):
    """Another tensor with rows cut off or rows of zeros added, as in a resized embedding. With none, it is all zero."""

    def __init__(self, shape: Shape, dtype: str, original: Source | None) -> None:
        super().__init__(shape, dtype)
        self.original = original

    def read(self, start: int, stop: int) -> torch.Tensor:
        import torch

        values = torch.zeros(stop - start, dtype=torch_dtype(self.dtype), device="cpu")
        if self.original and start < min(stop, self.original.numel):
            end = min(stop, self.original.numel)
            values[: end - start] = self.original.read(start, end)
        return values


def transposed(source: Source) -> Source:
    """Return the source with its last two dimensions swapped."""
    *stack, rows, columns = source.shape
    return Permuted((*stack, columns, rows), source, (-1, rows, columns), (0, 2, 1))


def read_once(source: Source) -> Source:
    """Return a source that reads the whole tensor once, and keeps it while several output tensors use it."""
    if isinstance(source, Computed):
        return source
    return Permuted(source.shape, source, (-1,), (0,))


def same_values(first: Source, second: Source) -> bool:
    """Return whether two tensors have the same shape and values. They are compared in pieces, to bound the memory."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    step = 1 << 20
    ranges = [(start, min(start + step, first.numel)) for start in range(0, first.numel, step)]
    if isinstance(first, Stored) and isinstance(second, Stored) and first.dtype == second.dtype:
        return all(first.read_bytes(start, stop) == second.read_bytes(start, stop) for start, stop in ranges)
    return all(first.read(start, stop).double().equal(second.read(start, stop).double()) for start, stop in ranges)
