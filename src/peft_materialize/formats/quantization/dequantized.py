"""What every format shares: a tensor of floats that is decoded as it is read."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import TYPE_CHECKING

from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.sources import Source, transposed

if TYPE_CHECKING:
    import torch


class Dequantized(Source):
    """Decodes to floats in units of `unit` elements. `nominal` is the dtype that the config gives the model."""

    nominal = "BF16"
    is_linear = False  # it is (out, in), whatever kind of layer it came from
    stored_as: tuple[str, ...] = ()  # the checkpoint's tensors that it stands for: codes, scales and so on

    def __init__(self, shape: Shape, unit: int, dtype: str = "F32") -> None:
        super().__init__(shape, dtype)
        self._unit = unit

    @abstractmethod
    def decode(self, first: int, last: int) -> torch.Tensor:
        """The units from `first` up to `last`."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        _let_malloc_keep_tiles()
        first = start // self._unit
        values = self.decode(first, -(-stop // self._unit)).reshape(-1)
        return values[start - first * self._unit : stop - first * self._unit]


class Transposed(Dequantized):
    def __init__(self, original: Dequantized) -> None:
        super().__init__(original.shape[::-1], 1, original.dtype)
        self.nominal, self.stored_as, self._values = original.nominal, original.stored_as, transposed(original)

    def decode(self, first: int, last: int) -> torch.Tensor:
        return self._values.read(first, last)


@functools.cache
def _let_malloc_keep_tiles() -> None:
    """Decoding a tile takes a few MB for a moment. glibc would return them to the system each time, and the page
    faults would cost as much as the decoding. It keeps twice the largest block that it has seen freed (mallopt(3)).
    """
    bytes(4 << 20)


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(what)


def unpack_nibbles(packed: torch.Tensor, table: torch.Tensor, high_first: bool) -> torch.Tensor:
    """Two table entries for each byte. Both are fetched as one 64-bit word, which halves the lookups."""
    import torch

    byte = torch.arange(256, device="cpu")
    pair = (table[byte >> 4], table[byte & 15])
    words = torch.stack(pair if high_first else pair[::-1], 1).view(torch.int64).view(-1)
    return words.index_select(0, packed.int()).view(torch.float32)
