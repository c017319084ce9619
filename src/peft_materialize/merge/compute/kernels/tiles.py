"""The general kernel, in torch. It reads one tile at a time, edits it in fp32, and rounds it once."""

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
from .steps import Matrix, TileStep, start_step
from .stochastic import StochasticRounder

_DEVICE_TILE = 1 << 22  # the weights in a tile on a GPU
_ARITHMETIC_ERROR = 2.0**-18  # relative to one weight. It leaves room for about thirty roundings in fp32


class EditedTile(NamedTuple):
    """One tile of a matrix, before and after its edits."""

    row: int  # the index of its first row
    before: Tensor  # as the source has it
    after: Tensor  # unrounded, in memory that the next tile reuses
    sample_weight: float  # 0 if it is not measured


class TorchWriter:
    """The `Writer` for any float tensor, with any edits, on any device."""

    def __init__(self, tensor: PlannedTensor, device: torch.device, stochastic: bool = False) -> None:
        self._tensor = tensor
        self._dtype = torch_dtype(tensor.dtype)
        self._matrices, self._rows, self._columns = tensor.grid
        if not tensor.changes:
            device = torch.device("cpu")  # a mere cast is not worth the transfer
        loras = [edit for change in tensor.changes for edit in change.edits if isinstance(edit, LowRank)]
        least_rows = max((lora.rank for lora in loras), default=0)
        if device.type != "cpu":
            least_rows = max(least_rows, _DEVICE_TILE // self._columns)
        self._tile_rows = rows_of_a_tile(self._rows, self._columns, least_rows)
        self._experts = max([self._matrices] + [lora.experts for lora in loras])
        working_dtype = torch.float64 if "F64" in (tensor.source.dtype, tensor.dtype) else torch.float32
        self._working_tile = empty_tensor((self._tile_rows, self._columns), working_dtype, device)
        self._rounder = StochasticRounder(tensor.seed or tensor.name) if stochastic and tensor.changes else None
        # Rows that the base lacks, such as new tokens' embeddings, have no change to measure or amplify.
        old_row_counts = [change.old_rows for change in tensor.changes if change.old_rows is not None]
        self._old_rows = min([self._rows, *old_row_counts])
        self._started_matrix = -1
        self._started_steps: list[TileStep] = []

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        source = self._tensor.source
        # A source that already has the output's dtype is read straight into the sink's buffer.
        reads_into_sink = isinstance(source, Stored) and source.dtype == self._tensor.dtype
        measure = Measure()
        for matrix in range(self._matrices):
            steps = self._steps(matrix)
            is_bounded = reads_into_sink and self._dtype != torch.float16 and all(step.bounded for step in steps)
            for row, sample_weight in self._sampled_tiles(steps):
                tile, start = self._tile_at(matrix, row)
                buffer = sink.reserve(tile.numel() * self._dtype.itemsize)
                output = torch.frombuffer(buffer, dtype=self._dtype).view(tile.shape)
                if reads_into_sink:
                    source.read_into(start, buffer)
                    before = output
                else:
                    before = source.read(start, start + tile.numel()).view(tile.shape)
                tile.copy_(before)

                old_rows = max(0, self._old_rows - row)
                needs_base = gains is not None or (sample_weight > 0 and len(steps) > 0)
                base = before[:old_rows].clone() if needs_base and old_rows else None
                for step in steps:
                    step.apply(tile, row)
                if gains is not None and base is not None:
                    self._amplify(tile[:old_rows], base.to(tile), row, gains[matrix])

                output.copy_(self._rounder(tile, self._dtype) if self._rounder else tile)
                if not is_bounded and not all(extreme.isfinite() for extreme in output.aminmax()):
                    self._refuse_overflow(output, tile, start)
                if gains is None and base is not None:
                    measure.add(base, tile[:old_rows], output[:old_rows], sample_weight)
                sink.commit(len(buffer))
        measure.extrapolate_base(self._matrices * self._old_rows * self._columns)
        return measure

    def probe(self) -> Measure:
        measure = Measure()
        for _, before, after, sample_weight in self._probed_tiles():
            measure.add(before, after, after.to(self._dtype), sample_weight)
        measure.extrapolate_base(self._matrices * self._old_rows * self._columns)
        return measure

    def is_only_arithmetic_error(self) -> bool:
        # Such errors are in proportion to each weight. A trained change is not, so it stands out on the smallest ones.
        for _, before, after, _ in self._probed_tiles():
            base = before.to(after)
            if ((after - base).abs_() > _ARITHMETIC_ERROR * base.abs()).any():
                return False
        return True

    def _probed_tiles(self) -> Iterator[EditedTile]:
        if not self._old_rows:
            return
        for matrix in range(self._matrices):
            for row, count, sample_weight in probed_rows(_energies(self._steps(matrix)), self._tensor.grid):
                if row < self._old_rows:
                    before, after = self.edited_rows(matrix, row, min(count, self._old_rows - row))
                    yield EditedTile(row, before, after, sample_weight)

    def try_gains(self, gains: Array) -> Trial:
        sums = numpy.zeros((3, *gains.shape))
        inputs_are_rows = self._tensor.inputs_are_rows
        sum_for_each_input = "ij,ij->i" if inputs_are_rows else "ij,ij->j"
        for matrix in range(self._matrices):
            for row in range(0, self._old_rows, self._tile_rows):
                before, after = self.edited_rows(matrix, row, self._tile_rows)
                before = before[: self._old_rows - row]
                after = after[: self._old_rows - row]
                base = before.to(after)
                delta = self._amplify(after, base, row, gains[matrix])
                moved = after.copy_(after.to(self._dtype)).sub_(before.to(self._dtype).to(after))
                inputs = slice(row, row + len(base)) if inputs_are_rows else slice(None)
                for total, (first, second) in zip(sums, [(moved, delta), (delta, delta), (base, base)], strict=True):
                    # numpy always adds in the same order, where torch's order depends on its number of threads.
                    total[matrix, inputs] += numpy.einsum(sum_for_each_input, first.cpu().numpy(), second.cpu().numpy())
        return Trial(*sums)

    def edited_tiles(self) -> Iterator[EditedTile]:
        """Yield the unrounded tiles of a tensor that is a single matrix, for a caller that does its own rounding."""
        steps = self._steps(0)
        for row, sample_weight in self._sampled_tiles(steps):
            before, after = self.edited_rows(0, row, self._tile_rows)
            yield EditedTile(row, before, after, sample_weight if steps else 0)

    def edited_rows(self, matrix: int, row: int, count: int) -> tuple[Tensor, Tensor]:
        """Return at most a tile of rows, before and after their edits. The next call overwrites the second result."""
        return self._edit_rows(matrix, row, count, self._steps(matrix))

    def _edit_rows(self, matrix: int, row: int, count: int, steps: list[TileStep]) -> tuple[Tensor, Tensor]:
        tile, start = self._tile_at(matrix, row)
        tile = tile[:count]
        before = self._tensor.source.read(start, start + tile.numel()).view(tile.shape)
        tile.copy_(before)
        for step in steps:
            step.apply(tile, row)
        return before, tile

    def _amplify(self, after: Tensor, before: Tensor, row: int, gains: Array) -> Tensor:
        """Multiply the change in `after` by each input's gain, in place. Return the change as it was before that."""
        extra = self._to_working_memory(torch.from_numpy(gains - 1))
        if self._tensor.inputs_are_rows:
            extra = extra[row : row + len(after), None]
        delta = (after - before).nan_to_num_(0, 0, 0)
        after.add_(delta * extra)
        return delta

    def _sampled_tiles(self, steps: list[TileStep]) -> Iterator[tuple[int, float]]:
        """Yield the first row and the sample weight of each tile of a matrix."""
        first_rows = range(0, self._rows, self._tile_rows)
        weights = sample_weights(_energies(steps), self._tile_rows, len(first_rows), self._experts)
        return zip(first_rows, weights, strict=True)

    def _tile_at(self, matrix: int, row: int) -> tuple[Tensor, int]:
        """Return the working memory for the tile that starts at `row`, and its offset in the flattened tensor."""
        tile = self._working_tile
        if row + self._tile_rows > self._rows:
            tile = tile[: self._rows - row]
        return tile, (matrix * self._rows + row) * self._columns

    def _steps(self, matrix: int) -> list[TileStep]:
        """Return the steps that edit a matrix. The latest are kept, since starting a step can take a whole pass."""
        if matrix != self._started_matrix:
            self._started_steps = self._start_steps(matrix)
            self._started_matrix = matrix
        return self._started_steps

    def _start_steps(self, matrix: int) -> list[TileStep]:
        steps: list[TileStep] = []
        for change in self._tensor.changes:
            steps_of_change: list[TileStep] = []
            for edit in change.edits:
                scan = functools.partial(self._scan, matrix, steps + steps_of_change)
                target = Matrix(matrix, self._rows, self._columns, self._tile_rows, self._to_working_memory, scan)
                steps_of_change.append(start_step(edit, target))
            if change.strength == 1:
                steps += steps_of_change
            else:
                steps.append(_with_strength(steps_of_change, change))
        return steps

    def _to_working_memory(self, values: Tensor) -> Tensor:
        return values.to(self._working_tile.dtype).to(self._working_tile.device)

    def _scan(self, matrix: int, steps: list[TileStep]) -> Iterator[tuple[Tensor, int]]:
        for row in range(0, self._rows, self._tile_rows):
            _, tile = self._edit_rows(matrix, row, self._tile_rows, steps)
            yield tile, row

    def _refuse_overflow(self, output: Tensor, tile: Tensor, start: int) -> None:
        """Raise if a finite weight has become infinite or NaN. The base's own infinities, as in a mask, may stay."""
        was_finite = self._tensor.source.read(start, start + tile.numel()).view(tile.shape).isfinite()
        overflowed = tile.cpu()[was_finite & ~output.isfinite()]
        if not len(overflowed):
            return
        if overflowed.isnan().any():
            raise MaterializeError(f"{self._tensor.name} has NaN after merging", "check the inputs for bad values")
        if self._tensor.dtype == "F16":
            hint = "use --dtype bfloat16 or float32"
        elif self._tensor.flat:  # a blend
            hint = "use an --alpha between 0 and 1"
        else:
            hint = "use a smaller --scale, or another checkpoint"
        raise MaterializeError(
            f"overflow: {self._tensor.name} reaches {float(overflowed.abs().max()):.3g}, "
            f"which {DTYPES[self._tensor.dtype][0]} cannot hold",
            hint,
        )


def _energies(steps: list[TileStep]) -> list[Any]:
    """Return the `energies` for `sample_weights`. They are empty if a step may change only a few tiles."""
    if not all(step.spread for step in steps):
        return []
    return [None if step.energy is None else step.energy.cpu().double().numpy() for step in steps]


def _with_strength(steps: list[TileStep], change: Change) -> TileStep:
    """Join one adapter's steps into one that gives before + strength · (edited − before) on the base's own rows."""

    def apply(tile: Tensor, row: int) -> None:
        old_rows = tile if change.old_rows is None else tile[: max(0, change.old_rows - row)]
        before = old_rows.clone()
        for step in steps:
            step.apply(tile, row)
        old_rows.sub_(before).mul_(change.strength).add_(before)

    return TileStep(apply, spread=all(step.spread for step in steps), energy=steps[0].energy)
