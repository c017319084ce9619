"""A `Plan` lists each output tensor and how to compute it. Making one reads headers and configs, but no weights.

A model can have 50,000 tensors. So the classes that exist once for each tensor are msgspec Structs, which are ten times
faster to create than frozen dataclasses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from msgspec import Struct

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding
from peft_materialize.formats.quantization.dequantized import Dequantized
from peft_materialize.formats.quantization.scaled import Scaled
from peft_materialize.formats.tensors.dtypes import CODES, DTYPES, FLOATS, Shape, byte_size
from peft_materialize.formats.tensors.sources import Source, Stored

from .edits import Edit


class Change(Struct, frozen=True):
    """The edits that one adapter makes to a tensor. The result is before + strength · (edited − before)."""

    edits: tuple[Edit, ...]
    strength: float = 1.0
    # The number of rows that the base has, if the adapter adds more. The strength does not apply to the new rows.
    old_rows: int | None = None


class Fp8Rows(Struct, frozen=True):
    """Marks one of the two tensors in which a matrix is written as FP8: its E4M3 codes, or a scale for each row."""

    part: Literal["codes", "scales"]
    scale_dtype: str
    # The matrix in a base that is FP8 already. Each new scale is then an old one times a power of two.
    old_grid: Scaled | None = None


class PlannedTensor(Struct, frozen=True):
    """One output tensor: the values of `source`, after each of `changes` in turn, rounded to `dtype`."""

    name: str
    source: Source
    dtype: str
    changes: tuple[Change, ...] = ()
    # Seeds stochastic rounding in place of the name. Tied tensors that are both stored must be rounded alike.
    seed: str = ""
    # Whether the edits treat the tensor as one long vector, as a blend does.
    flat: bool = False
    fp8: Fp8Rows | None = None
    # Whether it is stored as (in, out), as embeddings and GPT-2's layers are.
    inputs_are_rows: bool = False

    @property
    def shape(self) -> Shape:
        """The shape that is written."""
        if self.fp8 and self.fp8.part == "scales":
            return self.source.shape[0], 1
        return self.source.shape

    @property
    def size(self) -> int:
        """The number of bytes that are written."""
        count = math.prod(self.shape) if self.fp8 else self.source.numel
        return byte_size(count, self.dtype)

    @property
    def is_copy(self) -> bool:
        """Whether its bytes can be copied from the input file as they are."""
        return not (self.changes or self.fp8) and isinstance(self.source, Stored) and self.source.dtype == self.dtype

    @property
    def grid(self) -> tuple[int, int, int]:
        """The tensor as the edits see it: the number of matrices in its stack, and their rows and columns."""
        if self.fp8:
            return 1, self.source.shape[0], self.source.shape[1]
        shape = self.source.shape
        numel = self.source.numel
        if self.flat or not self.changes or len(shape) < 2:
            return 1, numel, 1
        matrices = shape[0] if len(shape) == 3 else 1
        return matrices, numel // matrices // shape[-1], shape[-1]


@dataclass(frozen=True)
class Plan:
    """Everything that goes into an output folder, apart from its index and its manifest."""

    tensors: Mapping[str, PlannedTensor]
    # The files other than weights, such as config.json and the tokenizer, by name.
    side_files: Mapping[str, InputFile | bytes]
    engine: str = "stream"
    # The names of the tensors that change. The transformers engine knows them before it has computed their edits.
    changed: frozenset[str] = frozenset()
    findings: tuple[Finding, ...] = ()
    # For a quantized output, the plan of the same model before `--quantize`.
    as_floats: Plan | None = None

    def __post_init__(self) -> None:
        for name in ("tensors", "side_files"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @functools.cached_property
    def size(self) -> int:
        """The number of bytes in all tensors and side files."""
        side = sum(len(file) if isinstance(file, bytes) else file.size for file in self.side_files.values())
        return side + sum(tensor.size for tensor in self.tensors.values())

    @functools.cached_property
    def param_count(self) -> int:
        """The number of the model's weights, without the scales of a quantized output."""
        return sum(tensor.source.numel for tensor in (self.as_floats or self).tensors.values())

    @property
    def main_dtype(self) -> str:
        """The name of the float dtype that most weights have before any quantization, such as "bfloat16"."""
        totals: dict[str, int] = {}
        for tensor in (self.as_floats or self).tensors.values():
            totals[tensor.dtype] = totals.get(tensor.dtype, 0) + tensor.source.numel
        return DTYPES[max(totals, key=lambda code: (code in FLOATS, totals[code]))][0]


def output_dtype(source: Source, wanted: str) -> str:
    """Return the dtype in which a tensor is written, given the value of `--dtype`. Only floats are cast."""
    if source.dtype not in FLOATS:
        return source.dtype
    if wanted != "auto":
        return CODES[wanted]
    return source.stated_dtype if isinstance(source, Dequantized) else source.dtype
