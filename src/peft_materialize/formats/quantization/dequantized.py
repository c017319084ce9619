"""The base class of every quantized tensor: a source of floats that are decoded as they are read."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import Shape, ceil_div
from peft_materialize.formats.tensors.sources import Source, transposed

if TYPE_CHECKING:
    import torch


class Dequantized(Source):
    """A quantized tensor, read as floats. A subclass decodes whole units of `unit` values, such as rows or blocks."""

    stated_dtype = "BF16"  # the dtype that the model's config states, which the output gets by default
    is_linear = False  # whether the format always stores it as (out, in), even for GPT-2's Conv1D
    stored_as: tuple[str, ...] = ()  # the names of its parts in the checkpoint: codes, scales and so on

    def __init__(self, shape: Shape, unit: int, dtype: str = "F32") -> None:
        super().__init__(shape, dtype)
        self._unit = unit

    @abstractmethod
    def decode(self, first: int, last: int) -> torch.Tensor:
        """Return the values of the units from `first` up to `last`, in any shape."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        _let_malloc_keep_tiles()
        first = start // self._unit
        values = self.decode(first, ceil_div(stop, self._unit)).reshape(-1)
        return values[start - first * self._unit : stop - first * self._unit]


class View(Dequantized):
    """A part or a rearrangement of a quantized tensor, such as one expert of a fused parameter."""

    def __init__(self, values: Source, stated_dtype: str) -> None:
        super().__init__(values.shape, 1, values.dtype)
        self.stated_dtype = stated_dtype
        self._values = values

    def decode(self, first: int, last: int) -> torch.Tensor:
        return self._values.read(first, last)


class Transposed(View):
    """The transpose of a quantized matrix."""

    def __init__(self, original: Dequantized) -> None:
        super().__init__(transposed(original), original.stated_dtype)
        self.stored_as = original.stored_as


@functools.cache
def _let_malloc_keep_tiles() -> None:
    """Allocate and free 4 MB once, so that glibc keeps the memory that decoding a tile uses.

    It would otherwise return that memory to the system after each tile, and the page faults would cost as much as the
    decoding. glibc keeps twice the largest block that it has seen freed (see mallopt(3)).
    """
    bytes(4 << 20)


def expect(condition: bool, what: str) -> None:
    """Raise ValueError unless a layer's parts fit together. `what` names the fault, as in "wrong sizes"."""
    if not condition:
        raise ValueError(what)
