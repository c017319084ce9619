"""A plan lists each output tensor and what to do to it. Building one reads headers and configs, not weights.

What there is one of for each tensor is a Struct, which takes a tenth of a frozen dataclass's time to make.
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
    """What one adapter does to a tensor: before + strength · (edited − before). New rows are written whole."""

    edits: tuple[Edit, ...]
    strength: float = 1.0
    old_rows: int | None = None  # None: all of them


class Fp8Rows(Struct, frozen=True):
    """A matrix is written as two tensors: E4M3 codes, and a scale for each row. Each is computed from the source."""

    part: Literal["codes", "scales"]
    scale_dtype: str
    # The matrix in a base that is FP8 already. Each new scale is then an old one times a power of two.
    old_grid: Scaled | None = None


class PlannedTensor(Struct, frozen=True):
    name: str
    source: Source
    dtype: str
    changes: tuple[Change, ...] = ()
    # Tied tensors that are both stored must be rounded with the same noise.
    seed: str = ""
    # Edits see a stack of matrices. A flat tensor is seen as one column.
    flat: bool = False
    fp8: Fp8Rows | None = None
    inputs_are_rows: bool = False  # as in an embedding or GPT-2's layers. In a linear layer they are the columns

    @property
    def shape(self) -> Shape:
        return (self.source.shape[0], 1) if self.fp8 and self.fp8.part == "scales" else self.source.shape

    @property
    def size(self) -> int:
        return byte_size(math.prod(self.shape) if self.fp8 else self.source.numel, self.dtype)

    @property
    def is_copy(self) -> bool:
        return not (self.changes or self.fp8) and isinstance(self.source, Stored) and self.source.dtype == self.dtype

    @property
    def grid(self) -> tuple[int, int, int]:
        """Matrices, rows and columns."""
        if self.fp8:
            return 1, self.source.shape[0], self.source.shape[1]
        shape, numel = self.source.shape, self.source.numel
        if self.flat or not self.changes or len(shape) < 2:
            return 1, numel, 1
        matrices = shape[0] if len(shape) == 3 else 1
        return matrices, numel // matrices // shape[-1], shape[-1]


@dataclass(frozen=True)
class Plan:
    tensors: Mapping[str, PlannedTensor]
    side_files: Mapping[str, InputFile | bytes]
    engine: str = "stream"
    changed: frozenset[str] = frozenset()  # known also where the engine has yet to give the edits
    findings: tuple[Finding, ...] = ()
    as_floats: Plan | None = None  # of a quantized output: the same model, before `--quantize`

    def __post_init__(self) -> None:
        for name in ("tensors", "side_files"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @functools.cached_property
    def size(self) -> int:
        side = sum(len(file) if isinstance(file, bytes) else file.size for file in self.side_files.values())
        return side + sum(tensor.size for tensor in self.tensors.values())

    @functools.cached_property
    def param_count(self) -> int:
        return sum(tensor.source.numel for tensor in (self.as_floats or self).tensors.values())

    @property
    def main_dtype(self) -> str:
        totals: dict[str, int] = {}
        for tensor in (self.as_floats or self).tensors.values():
            totals[tensor.dtype] = totals.get(tensor.dtype, 0) + tensor.source.numel
        return DTYPES[max(totals, key=lambda code: (code in FLOATS, totals[code]))][0]


def output_dtype(source: Source, wanted: str) -> str:
    if source.dtype not in FLOATS:
        return source.dtype
    if wanted != "auto":
        return CODES[wanted]
    return source.nominal if isinstance(source, Dequantized) else source.dtype
