"""The arithmetic of each kind of edit, in torch. `start_step` turns an edit into a function that changes a tile."""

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

from .combining import Delta, Scan, combiner

# Below this sin θ, SLERP's weights are LERP's to 1e-6, or, for opposite vectors, above a thousand.
_LEAST_SINE = 1e-3


@dataclass(frozen=True)
class Matrix:
    """The matrix that an edit is about to change."""

    index: int  # its position in the tensor's stack of matrices
    rows: int
    columns: int
    tile_rows: int
    to_working_memory: Callable[[Tensor], Tensor]  # converts a tensor to the tiles' device and dtype
    scan: Scan  # starts a pass over its tiles, as they are before this edit

    def rows_of(self, source: Source, row: int, tile: Tensor) -> Tensor:
        """Return the values that correspond to a tile, from another tensor of the same shape."""
        start = (self.index * self.rows + row) * self.columns
        return self.to_working_memory(source.read(start, start + tile.numel())).view(tile.shape)


@dataclass(frozen=True)
class TileStep:
    """One edit, ready to be applied to the tiles of one matrix."""

    # Changes a tile in place, given the tile and the index of its first row.
    apply: Callable[[Tensor, int], object]
    # Whether the change is spread over the whole matrix, so that a sample of tiles can measure it.
    spread: bool = False
    # Roughly the squared size of the change in each row, if that is known to be uneven.
    energy: Tensor | None = None
    # Whether the change is known to be too small to overflow bf16 or fp32.
    bounded: bool = False


def start_step(edit: Edit, matrix: Matrix) -> TileStep:
    """Prepare an edit for one matrix. That reads its factors, and may take a pass over the matrix to find norms."""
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
    """Return a function that computes the change that one adapter's edits make to a tile, without making it."""

    def scan(earlier: list[TileStep]) -> Iterator[tuple[Tensor, int]]:
        for tile, row in matrix.scan():
            for step in earlier:
                step.apply(tile, row)
            yield tile, row

    steps: list[TileStep] = []
    for edit in edits:
        after_earlier_steps = dataclasses.replace(matrix, scan=functools.partial(scan, list(steps)))
        steps.append(start_step(edit, after_earlier_steps))
    # Edits that only add are applied to zeros. Adding them to W and subtracting W again would round them.
    only_adds = all(isinstance(edit, LowRank | Add) for edit in edits)

    def delta(tile: Tensor, row: int) -> Tensor:
        edited = torch.zeros_like(tile) if only_adds else tile.clone()
        for step in steps:
            step.apply(edited, row)
        return edited if only_adds else edited.sub_(tile)

    return delta


def _read_factor(source: Source, start: int, stop: int) -> Tensor:
    """Read a LoRA factor the way the compiled kernel does, so that both share one kept copy of it.

    A second copy would expire between the few experts that torch computes, and be read whole again for each of them.
    """
    if source.dtype in ("F32", "F16", "BF16"):
        return torch.from_numpy(source.floats(start, stop))
    return source.read(start, stop)


def _low_rank(edit: LowRank, matrix: Matrix) -> TileStep:
    factors = edit.factors(matrix.index, matrix.rows, _read_factor)
    left, right = (matrix.to_working_memory(factor).contiguous() for factor in factors)
    energy = left.norm(dim=1).square_()
    bounded = float(energy.max().sqrt() * right.norm()) * abs(edit.scale) < 1e30
    # PEFT rounds the product, scales it and adds it. One fused call gives the same bits if scaling is exact
    # and the sum over r is not split into blocks.
    scale_is_power_of_two = abs(math.frexp(edit.scale)[0]) == 0.5
    if scale_is_power_of_two and len(right) <= 64:
        scaled = left * edit.scale

        def apply_fused(tile: Tensor, row: int) -> None:
            tile.addmm_(scaled[row : row + len(tile)], right)

        return TileStep(apply_fused, spread=True, energy=energy, bounded=bounded)
    product = empty_tensor((matrix.tile_rows, matrix.columns), left.dtype, left.device)

    def apply(tile: Tensor, row: int) -> None:
        tile.add_(product[: len(tile)].addmm_(left[row : row + len(tile)], right, beta=0).mul_(edit.scale))

    return TileStep(apply, spread=True, energy=energy, bounded=bounded)


def _renormalize(edit: Renormalize, matrix: Matrix) -> TileStep:
    magnitude = matrix.to_working_memory(edit.magnitude.load()).view(-1)
    if not edit.by_column:

        def renormalize_rows(tile: Tensor, row: int) -> None:
            factors = magnitude[row : row + len(tile)] / tile.norm(dim=1)
            tile.mul_(factors[:, None])

        return TileStep(renormalize_rows, spread=True)
    # A column runs through every tile, so its norm takes a pass of its own.
    squares = magnitude.cpu().double().zero_()
    for tile, _ in matrix.scan():
        squares += tile.square().sum(0).cpu()
    factor = magnitude / matrix.to_working_memory(squares.sqrt())
    return TileStep(lambda tile, row: tile.mul_(factor), spread=True)


def _replace_rows(edit: ReplaceRows, matrix: Matrix) -> TileStep:
    values = matrix.to_working_memory(edit.values.load())
    indices = torch.tensor(edit.indices, device=values.device)

    def apply(tile: Tensor, row: int) -> None:
        inside = (indices >= row) & (indices < row + len(tile))
        tile[indices[inside] - row] = values[inside]

    return TileStep(apply)


def _interpolate(edit: Interpolate, matrix: Matrix) -> TileStep:
    own_weight = 1 - edit.alpha
    other_weight = edit.alpha
    if edit.spherical:
        angle = _angle(edit.other, matrix)
        if math.sin(angle) > _LEAST_SINE:
            own_weight = math.sin(own_weight * angle) / math.sin(angle)
            other_weight = math.sin(other_weight * angle) / math.sin(angle)

    def apply(tile: Tensor, row: int) -> None:
        tile.mul_(own_weight).add_(matrix.rows_of(edit.other, row, tile), alpha=other_weight)

    return TileStep(apply, spread=True)


def _angle(other: Source, matrix: Matrix) -> float:
    """Return the angle between the matrix and another tensor, as flat vectors, or 0 if it is undefined.

    The sums are in fp64, which gives the angle to about 1e-8. fp32 could not tell close checkpoints apart.
    """
    own_squares = other_squares = dot = 0.0
    for tile, row in matrix.scan():
        ours = tile.view(-1).double()
        theirs = matrix.rows_of(other, row, tile).view(-1).double()
        own_squares += float(ours.dot(ours))
        other_squares += float(theirs.dot(theirs))
        dot += float(ours.dot(theirs))
    lengths = math.sqrt(own_squares) * math.sqrt(other_squares)
    if not 0 < lengths < math.inf:
        return 0.0
    return math.acos(max(-1.0, min(1.0, dot / lengths)))
