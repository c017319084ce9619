"""Computing one output tensor, a tile at a time: read, edit in fp32, round once."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.sink import Sink
from peft_materialize.formats.tensors.dtypes import DTYPES, empty_tensor, torch_dtype
from peft_materialize.formats.tensors.sources import Stored
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import Change, PlannedTensor

from .gains import Array, Trial
from .measure import Measure, probed_rows, rows_of_a_tile, sample_weights
from .rounding import StochasticRounder
from .steps import Matrix, TileStep, start_step

_DEVICE_TILE = 1 << 22


class EditedTile(NamedTuple):
    row: int  # its first
    before: Tensor  # as the source has it
    after: Tensor  # unrounded, in memory that the next tile reuses
    weight: float  # in the measure of rounding: how many tiles it stands for


class Renderer:
    def __init__(self, tensor: PlannedTensor, device: torch.device, stochastic: bool = False) -> None:
        self._tensor = tensor
        self._dtype = torch_dtype(tensor.dtype)
        self._matrices, self._rows, self._columns = tensor.grid
        device = device if tensor.changes else torch.device("cpu")
        products = [edit for change in tensor.changes for edit in change.edits if isinstance(edit, LowRank)]
        least = [edit.rank for edit in products] + [0 if device.type == "cpu" else _DEVICE_TILE // self._columns]
        self._tile_rows = rows_of_a_tile(self._rows, self._columns, max(least))
        self._experts = max([self._matrices] + [edit.experts for edit in products])
        exact = torch.float64 if "F64" in (tensor.source.dtype, tensor.dtype) else torch.float32
        self._work = empty_tensor((self._tile_rows, self._columns), exact, device)
        self._rounder = StochasticRounder(tensor.seed or tensor.name) if stochastic and tensor.changes else None
        # Rows that the base lacks have no change to measure.
        self._old_rows = min([self._rows] + [c.old_rows for c in tensor.changes if c.old_rows is not None])
        self._current: tuple[int, list[TileStep]] | None = None

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        """With `gains`, nothing is measured, as their trial has done that."""
        source, itemsize, measure = self._tensor.source, self._dtype.itemsize, Measure()
        direct = source if isinstance(source, Stored) and source.dtype == self._tensor.dtype else None
        for matrix in range(self._matrices):
            steps = self._steps(matrix)
            safe = direct and self._dtype != torch.float16 and all(step.bounded for step in steps)
            for row, weight in self._sample(steps):
                tile, start = self._tile(matrix, row)
                room = sink.reserve(tile.numel() * itemsize)
                out = torch.frombuffer(room, dtype=self._dtype).view(tile.shape)
                if direct:
                    direct.read_into(start, room)
                before = out if direct else source.read(start, start + tile.numel()).view(tile.shape)
                tile.copy_(before)
                old = max(0, self._old_rows - row) if (weight and steps) or gains is not None else 0
                base = before[:old].clone() if old else None
                for step in steps:
                    step.apply(tile, row)
                if gains is not None and base is not None:
                    self._amplify(tile[:old], base.to(tile), row, gains[matrix])
                out.copy_(self._rounder(tile, self._dtype) if self._rounder else tile)
                if not safe and not all(end.isfinite() for end in out.aminmax()):
                    self._refuse_overflow(out, tile, start)
                if gains is None and base is not None:
                    measure.add(base, tile[:old], out[:old], weight)
                sink.commit(len(room))
        measure.extend(self._matrices * self._old_rows * self._columns)
        return measure

    def probe(self) -> Measure:
        measure = Measure()
        for matrix in range(self._matrices if self._old_rows else 0):
            steps = self._steps(matrix)
            for row, count, weight in probed_rows(_energies(steps), self._tensor.grid):
                if row < self._old_rows:
                    before, after = self.edited_rows(matrix, row, min(count, self._old_rows - row))
                    measure.add(before, after, after.to(self._dtype), weight)
        measure.extend(self._matrices * self._old_rows * self._columns)
        return measure

    def try_gains(self, gains: Array) -> Trial:
        sums = numpy.zeros((3, *gains.shape))
        for matrix in range(self._matrices):
            for row in range(0, self._old_rows, self._tile_rows):
                before, after = self.edited_rows(matrix, row, self._tile_rows)
                before, after = before[: self._old_rows - row], after[: self._old_rows - row]
                base = before.to(after)
                delta = self._amplify(after, base, row, gains[matrix])
                moved = after.copy_(after.to(self._dtype)).sub_(before.to(self._dtype).to(after))
                rows = self._tensor.inputs_are_rows
                inputs = slice(row, row + len(base)) if rows else slice(None)
                for total, pair in zip(sums, [(moved, delta), (delta, delta), (base, base)], strict=True):
                    arrays = (one.cpu().numpy() for one in pair)  # numpy adds in one order, whatever torch's threads
                    total[matrix, inputs] += numpy.einsum("ij,ij->i" if rows else "ij,ij->j", *arrays)
        return Trial(*sums)

    def _amplify(self, after: Tensor, before: Tensor, row: int, gains: Array) -> Tensor:
        """Multiplies the change by each input's gain, in place. Returns the change as it was."""
        extra = self._place(torch.from_numpy(gains - 1))
        delta = (after - before).nan_to_num_(0, 0, 0)
        after.add_(delta * (extra[row : row + len(after), None] if self._tensor.inputs_are_rows else extra))
        return delta

    def edited_tiles(self) -> Iterator[EditedTile]:
        """For a writer that does its own rounding, of a tensor that is one matrix."""
        steps = self._steps(0)
        for row, weight in self._sample(steps):
            yield EditedTile(row, *self.edited_rows(0, row, self._tile_rows), weight if steps else 0)

    def edited_rows(self, matrix: int, row: int, count: int) -> tuple[Tensor, Tensor]:
        """At most a tile of rows: as the source has them, and unrounded, in memory that the next call reuses."""
        return self._edited(matrix, row, count, self._steps(matrix))

    def _edited(self, matrix: int, row: int, count: int, steps: list[TileStep]) -> tuple[Tensor, Tensor]:
        tile, start = self._tile(matrix, row)
        tile = tile[:count]
        before = self._tensor.source.read(start, start + tile.numel()).view(tile.shape)
        tile.copy_(before)
        for step in steps:
            step.apply(tile, row)
        return before, tile

    def _sample(self, steps: list[TileStep]) -> Iterator[tuple[int, float]]:
        """Each tile's first row, and its weight in the measure."""
        starts = range(0, self._rows, self._tile_rows)
        return zip(starts, sample_weights(_energies(steps), self._tile_rows, len(starts), self._experts), strict=True)

    def _tile(self, matrix: int, row: int) -> tuple[Tensor, int]:
        """The working memory for the rows from `row`, and their offset in the flattened tensor."""
        tile = self._work if row + self._tile_rows <= self._rows else self._work[: self._rows - row]
        return tile, (matrix * self._rows + row) * self._columns

    def _steps(self, matrix: int) -> list[TileStep]:
        """The last matrix's are kept, since starting a step can take a pass over it."""
        if self._current is None or self._current[0] != matrix:
            self._current = matrix, self._start_steps(matrix)
        return self._current[1]

    def _start_steps(self, matrix: int) -> list[TileStep]:
        steps: list[TileStep] = []
        for change in self._tensor.changes:
            own: list[TileStep] = []
            for edit in change.edits:
                scan = functools.partial(self._scan, matrix, steps + own)
                own.append(
                    start_step(edit, Matrix(matrix, self._rows, self._columns, self._tile_rows, self._place, scan))
                )
            steps += own if change.strength == 1 else [_weakened(own, change)]
        return steps

    def _place(self, values: Tensor) -> Tensor:
        return values.to(self._work.dtype).to(self._work.device)

    def _scan(self, matrix: int, steps: list[TileStep]) -> Iterator[tuple[Tensor, int]]:
        for row in range(0, self._rows, self._tile_rows):
            yield self._edited(matrix, row, self._tile_rows, steps)[1], row

    def _refuse_overflow(self, out: Tensor, tile: Tensor, start: int) -> None:
        """Infinities that the base already has, such as masks, are left alone."""
        was_finite = self._tensor.source.read(start, start + tile.numel()).view(tile.shape).isfinite()
        if not len(lost := tile.cpu()[was_finite & ~out.isfinite()]):
            return
        if lost.isnan().any():
            raise MaterializeError(f"{self._tensor.name} has NaN after merging", "check the inputs for bad values")
        weaker = "an --alpha between 0 and 1" if self._tensor.flat else "a smaller --scale, or another checkpoint"
        wider = "--dtype bfloat16 or float32" if self._tensor.dtype == "F16" else weaker
        raise MaterializeError(
            f"overflow: {self._tensor.name} reaches {float(lost.abs().max()):.3g}, "
            f"which {DTYPES[self._tensor.dtype][0]} cannot hold",
            f"use {wider}",
        )


def _energies(steps: list[TileStep]) -> list[Any]:
    """Empty unless a sample of tiles can stand for them all."""
    if not all(step.spread for step in steps):
        return []
    return [None if step.energy is None else step.energy.cpu().double().numpy() for step in steps]


def _weakened(steps: list[TileStep], change: Change) -> TileStep:
    def apply(tile: Tensor, row: int) -> None:
        old = tile if change.old_rows is None else tile[: max(0, change.old_rows - row)]
        before = old.clone()
        for step in steps:
            step.apply(tile, row)
        old.sub_(before).mul_(change.strength).add_(before)

    return TileStep(apply, all(step.spread for step in steps), steps[0].energy)
