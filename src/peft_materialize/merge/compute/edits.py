"""What can be done to a tensor, as plain data. A kernel does the arithmetic. Edits see a stack of matrices."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from peft_materialize.formats.tensors.sources import Source


class LowRank(Struct, frozen=True):
    """W += scale · B·A, with B (out, r·experts) and A (experts·r, in), as `adapters.lora.Lora` has them."""

    a: Source
    b: Source
    scale: float
    transposed: bool = False  # W is (in, out)
    experts: int = 1
    expert: int | None = None  # the one that the tensor holds. None: each matrix of its stack is one
    first_row: int = 0  # of the product, where the tensor holds some rows of a fused layer

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    def factors(self, matrix: int, rows: int, read: Callable[[Source, int, int], Any]) -> tuple[Any, Any]:
        """(rows, r) and (r, columns) for one matrix of the stack. `read` gives a source's range in numpy or torch."""
        expert = matrix if self.expert is None else self.expert
        size = self.a.numel // self.experts
        a = read(self.a, expert * size, (expert + 1) * size).reshape(self.rank, -1)
        b = read(self.b, 0, self.b.numel).reshape(self.b.shape[0], -1)[:, expert :: self.experts]
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return left[self.first_row : self.first_row + rows], right


class Renormalize(Struct, frozen=True):
    """DoRA: W *= magnitude / ‖W‖, for each row or for each column."""

    magnitude: Source
    by_column: bool


class Replace(Struct, frozen=True):
    values: Source


class ReplaceRows(Struct, frozen=True):
    indices: tuple[int, ...]
    values: Source


class Add(Struct, frozen=True):
    values: Source
    scale: float


class Interpolate(Struct, frozen=True):
    """LERP: (1 − α)·a + α·b. SLERP: sin((1 − α)θ)/sin θ · a + sin(αθ)/sin θ · b, with θ the angle between them."""

    other: Source
    alpha: float
    spherical: bool


class Branch(Struct, frozen=True):
    """What one of several adapters does to the base's tensor."""

    adapter: int  # its position
    edits: tuple["Edit", ...]
    weight: float


class Combine(Struct, frozen=True):
    """W += the join of the changes that the branches each make to W. `kernels.combining` has the formulas."""

    method: str
    branches: tuple[Branch, ...]
    count: int  # of adapters, with those that leave this tensor alone
    density: float
    seed: str
    old_rows: int | None = None  # None: all of them


Edit = LowRank | Renormalize | Replace | ReplaceRows | Add | Interpolate | Combine
