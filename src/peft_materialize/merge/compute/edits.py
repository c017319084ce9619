"""The edits that a plan can apply to a tensor W, as plain data. `kernels/steps.py` has their arithmetic.

An edit treats its tensor as a stack of matrices. Most tensors are a stack of one, and some hold one for each expert.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from peft_materialize.formats.tensors.sources import Source


class LowRank(Struct, frozen=True):
    """A LoRA: W += scale · B·A. As in PEFT, B has the shape (out, r·experts), and A has (experts·r, in)."""

    a: Source
    b: Source
    scale: float
    transposed: bool = False  # whether W is stored as (in, out)
    experts: int = 1
    expert: int | None = None  # the expert that W belongs to, or None if W is a stack of all of them
    first_row: int = 0  # W's first row within B·A, if W is one part of a fused layer such as gate_up_proj

    @property
    def rank(self) -> int:
        """The rank r of each expert's LoRA."""
        return self.a.shape[0] // self.experts

    def factors(self, matrix: int, rows: int, read: Callable[[Source, int, int], Any]) -> tuple[Any, Any]:
        """Return the left (rows, r) and right (r, columns) factors of the change to one matrix of the stack.

        `read(source, start, stop)` returns a range of a source, and so decides between numpy and torch.
        """
        expert = matrix if self.expert is None else self.expert
        size = self.a.numel // self.experts
        a = read(self.a, expert * size, (expert + 1) * size).reshape(self.rank, -1)
        b = read(self.b, 0, self.b.numel).reshape(self.b.shape[0], -1)[:, expert :: self.experts]
        wanted_rows = slice(self.first_row, self.first_row + rows)
        if self.transposed:
            return a.T[wanted_rows], b.T
        return b[wanted_rows], a


class Renormalize(Struct, frozen=True):
    """DoRA: W *= magnitude / ‖W‖, for each row or for each column."""

    magnitude: Source
    by_column: bool


class Replace(Struct, frozen=True):
    """W = values, as for a module in `modules_to_save`."""

    values: Source


class ReplaceRows(Struct, frozen=True):
    """W[indices] = values, as for PEFT's trainable tokens."""

    indices: tuple[int, ...]
    values: Source


class Add(Struct, frozen=True):
    """W += scale · values, as for `lora_bias`."""

    values: Source
    scale: float


class Interpolate(Struct, frozen=True):
    """A blend of W with another tensor V.

    LERP gives (1 − α)·W + α·V. SLERP gives (sin((1 − α)θ)·W + sin(αθ)·V) / sin θ, where θ is the angle between them.
    """

    other: Source
    alpha: float
    spherical: bool


class Branch(Struct, frozen=True):
    """One adapter's part in a `Combine`: the edits that it would make alone, and its weight."""

    adapter: int  # its position on the command line
    edits: tuple["Edit", ...]
    weight: float


class Combine(Struct, frozen=True):
    """W += a combination of the changes that each branch makes to W. `kernels/combining.py` has the formulas."""

    method: str  # "mean", "dare" or "ties"
    branches: tuple[Branch, ...]
    count: int  # the number of adapters, including those that leave this tensor alone
    density: float  # the share of each change that "dare" and "ties" keep
    seed: str  # for the random mask of "dare"
    old_rows: int | None = None  # as in `Change`


Edit = LowRank | Renormalize | Replace | ReplaceRows | Add | Interpolate | Combine
