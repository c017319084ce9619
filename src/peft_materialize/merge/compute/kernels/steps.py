"""The arithmetic of each edit. A step changes a tile, which is some whole rows of one matrix, in place and in fp32."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from peft_materialize.formats.tensors.dtypes import empty_tensor
from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.compute.edits import (
    Add,
    Combine,
    Edit,
    Interpolate,
    LowRank,
    Renormalize,
    Replace,
    ReplaceRows,
)

from .combining import Delta, combiner

# Below this sin θ, SLERP's weights are LERP's to 1e-6, or, for opposite vectors, above a thousand.
_LEAST_SINE = 1e-3


@dataclass(frozen=True)
class Matrix:
    """The matrix that an edit is about to see."""

    index: int
    rows: int
    columns: int
    tile_rows: int
    place: Callable[[Tensor], Tensor]  # onto the tiles' device and dtype
    scan: Callable[[], Iterator[tuple[Tensor, int]]]  # a pass over its tiles, as they are before this edit

    def rows_of(self, source: Source, row: int, tile: Tensor) -> Tensor:
        start = (self.index * self.rows + row) * self.columns
        return self.place(source.read(start, start + tile.numel())).view(tile.shape)


@dataclass(frozen=True)
class TileStep:
    apply: Callable[[Tensor, int], object]  # takes a tile and its first row
    spread: bool = False  # over the whole matrix, so that a sample of tiles can measure it
    energy: Tensor | None = None  # roughly its share in each row, if that is known to be uneven
    bounded: bool = False  # too small to overflow bf16 or fp32


def start_step(edit: Edit, matrix: Matrix) -> TileStep:
    match edit:
        case LowRank():
            return _low_rank(edit, matrix)
        case Renormalize():
            return _renormalize(edit, matrix)
        case Replace(values):
            return TileStep(lambda tile, row: tile.copy_(matrix.rows_of(values, row, tile)))
        case ReplaceRows():
            return _replace_rows(edit, matrix)
        case Add(values, scale):
            return TileStep(lambda tile, row: tile.add_(matrix.rows_of(values, row, tile) * scale))
        case Interpolate():
            return _interpolate(edit, matrix)
        case Combine():
            deltas = [_delta(branch.edits, matrix) for branch in edit.branches]
            return TileStep(combiner(edit, deltas, matrix.scan, matrix.index, matrix.rows, matrix.columns))


def _delta(edits: tuple[Edit, ...], matrix: Matrix) -> Delta:
    def scan(earlier: list[TileStep]) -> Iterator[tuple[Tensor, int]]:
        for tile, row in matrix.scan():
            for step in earlier:
                step.apply(tile, row)
            yield tile, row

    steps: list[TileStep] = []
    for edit in edits:
        steps.append(start_step(edit, dataclasses.replace(matrix, scan=functools.partial(scan, list(steps)))))
    # What only adds is computed from zero. Adding it to W and subtracting W again would round it.
    only_adds = all(isinstance(edit, LowRank | Add) for edit in edits)

    def delta(tile: Tensor, row: int) -> Tensor:
        edited = torch.zeros_like(tile) if only_adds else tile.clone()
        for step in steps:
            step.apply(edited, row)
        return edited if only_adds else edited.sub_(tile)

    return delta


def _low_rank(edit: LowRank, matrix: Matrix) -> TileStep:
    factors = edit.factors(matrix.index, matrix.rows, lambda source, start, stop: source.read(start, stop))
    left, right = (matrix.place(factor).contiguous() for factor in factors)
    energy = left.norm(dim=1).square_()
    bounded = float(energy.max().sqrt() * right.norm()) * abs(edit.scale) < 1e30
    # PEFT rounds the product, scales it and adds it. One fused call gives the same bits if scaling is exact
    # and the sum over r is not split into blocks.
    if abs(math.frexp(edit.scale)[0]) == 0.5 and len(right) <= 64:
        scaled = left * edit.scale
        return TileStep(lambda tile, row: tile.addmm_(scaled[row : row + len(tile)], right), True, energy, bounded)
    product = empty_tensor((matrix.tile_rows, matrix.columns), left.dtype, left.device)

    def apply(tile: Tensor, row: int) -> None:
        tile.add_(product[: len(tile)].addmm_(left[row : row + len(tile)], right, beta=0).mul_(edit.scale))

    return TileStep(apply, True, energy, bounded)


def _renormalize(edit: Renormalize, matrix: Matrix) -> TileStep:
    magnitude = matrix.place(edit.magnitude.load()).view(-1)
    if not edit.by_column:
        return TileStep(
            lambda tile, row: tile.mul_((magnitude[row : row + len(tile)] / tile.norm(dim=1))[:, None]), True
        )
    squares = magnitude.cpu().double().zero_()
    for tile, _ in matrix.scan():
        squares += tile.square().sum(0).cpu()
    factor = magnitude / matrix.place(squares.sqrt())
    return TileStep(lambda tile, row: tile.mul_(factor), True)


def _replace_rows(edit: ReplaceRows, matrix: Matrix) -> TileStep:
    values = matrix.place(edit.values.load())
    indices = torch.tensor(edit.indices, device=values.device)

    def apply(tile: Tensor, row: int) -> None:
        inside = (indices >= row) & (indices < row + len(tile))
        tile[indices[inside] - row] = values[inside]

    return TileStep(apply)


def _interpolate(edit: Interpolate, matrix: Matrix) -> TileStep:
    own, others = 1 - edit.alpha, edit.alpha
    if edit.spherical and math.sin(angle := _angle(edit.other, matrix)) > _LEAST_SINE:
        own, others = (math.sin(share * angle) / math.sin(angle) for share in (own, others))
    return TileStep(lambda tile, row: tile.mul_(own).add_(matrix.rows_of(edit.other, row, tile), alpha=others), True)


def _angle(other: Source, matrix: Matrix) -> float:
    """0 if it has none. Sums in fp64 give θ to about 1e-8, where fp32 cannot tell close checkpoints apart."""
    aa = ab = bb = 0.0
    for tile, row in matrix.scan():
        a, b = tile.view(-1).double(), matrix.rows_of(other, row, tile).view(-1).double()
        aa, ab, bb = aa + float(a.dot(a)), ab + float(a.dot(b)), bb + float(b.dot(b))
    lengths = math.sqrt(aa) * math.sqrt(bb)
    return math.acos(max(-1.0, min(1.0, ab / lengths))) if 0 < lengths < math.inf else 0.0
