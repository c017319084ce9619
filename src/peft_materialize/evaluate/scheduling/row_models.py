"""From checkpoints to rows: the base's row, and one for each checkpoint and scale."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

from peft_materialize.common.options.places import Place
from peft_materialize.evaluate.attempts.job import RowModel
from peft_materialize.evaluate.results.outcome import BASE
from peft_materialize.evaluate.runs.checkpoints import Checkpoint, run_names
from peft_materialize.evaluate.runs.contents import recipe_for
from peft_materialize.evaluate.runs.secured import Secured, Store
from peft_materialize.evaluate.settings import Sweep
from peft_materialize.merge.inputs.scan.files_read import files_read


class RowSource(Protocol):
    """Where a sweep's rows come from."""

    may_grow: bool

    def take(self) -> list[RowModel] | None:
        """Return the rows that have come since the last call, or None once no more will."""

    def release(self, row: RowModel) -> RowModel:
        """Its evaluations have ended. Return the row as it can still be read, in case one must run again."""

    @property
    def waiting(self) -> int:
        """The number of rows that have come, and were not taken yet."""


class _RowMaker:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._runs = run_names(sweep.checkpoints)
        self._base_is_due = sweep.include_base

    def rows_of(self, secured: Secured, source: Place) -> Iterator[RowModel]:
        sweep, checkpoint = self._sweep, secured.checkpoint
        why_lost = "the checkpoint was deleted before it was evaluated"
        if secured.failure_reason:
            why_lost = f"the checkpoint was deleted, and could not be kept: {secured.failure_reason}"

        def row(name: str, strength: float, run: str | None = None, scale: float | None = None) -> RowModel:
            return RowModel(name, checkpoint, source, recipe_for(source, sweep.recipe, strength), run, scale, why_lost)

        if self._base_is_due and files_read(source, sweep.recipe):
            self._base_is_due = False
            yield row(BASE, 0.0)  # the base's weights, with the checkpoint's tokenizer and template
        run = self._runs[checkpoint.run] if len(self._runs) > 1 else None
        name = f"{run}--{checkpoint.name}" if run else checkpoint.name
        for scale in sweep.scales:
            yield row(f"{name}@{scale:.15g}", scale, run, scale)
        if not sweep.scales:
            yield row(name, sweep.recipe.scale[0], run)


class ChosenRows:
    """The rows of checkpoints that are all known at the start."""

    may_grow = False
    waiting = 0

    def __init__(self, sweep: Sweep, checkpoints: Iterable[Checkpoint]) -> None:
        maker = _RowMaker(sweep)
        self.rows = [row for checkpoint in checkpoints for row in maker.rows_of(Secured(checkpoint), checkpoint.path)]
        self._untaken = iter([self.rows])

    def take(self) -> list[RowModel] | None:
        return next(self._untaken, None)

    def release(self, row: RowModel) -> RowModel:
        return row


class WatchedRows:
    """The rows of checkpoints as they come. A secured one is freed when the last of its rows is released."""

    may_grow = True

    def __init__(self, sweep: Sweep, checkpoints: Iterator[Secured | None], store: Store) -> None:
        self._sweep = sweep
        self._maker = _RowMaker(sweep)
        self._checkpoints = checkpoints
        self._store = store
        self._secured: dict[Place, Secured] = {}
        self._unreleased: Counter[Place] = Counter()

    @property
    def waiting(self) -> int:
        return self._store.waiting * (len(self._sweep.scales) or 1)

    def take(self) -> list[RowModel] | None:
        try:
            secured = next(self._checkpoints)
        except StopIteration:
            return None
        if secured is None:
            return []
        source = self._store.use(secured)
        rows = list(self._maker.rows_of(secured, source))
        if secured.path:
            self._secured[source] = secured
            self._unreleased[source] += len(rows)
        return rows

    def release(self, row: RowModel) -> RowModel:
        if row.source not in self._secured:
            return row
        self._unreleased[row.source] -= 1
        if not self._unreleased[row.source]:
            self._store.free(self._secured.pop(row.source))
        path = row.checkpoint.path
        return dataclasses.replace(row, source=path, recipe=recipe_for(path, self._sweep.recipe, row.recipe.scale[-1]))
