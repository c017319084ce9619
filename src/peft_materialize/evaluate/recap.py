"""What a sweep says before it starts: which checkpoints were lost since the last one, and what it would run."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import Progress
from peft_materialize.merge.pipeline import open_merge

from .attempts.job import Request, RowModel
from .attempts.models.provider import RowProgress
from .attempts.reuse import find_scores, with_whole_scores
from .results.attempts import last_attempts
from .results.folders import RowFolders
from .results.model_identity import WantedModel
from .results.names import listed
from .results.outcome import BASE, Outcome
from .runs.checkpoints import StepSelection, belongs_to, checkpoint_of, find_checkpoints
from .runs.contents import is_deleted
from .runs.secured import left_waiting
from .settings import Sweep
from .tasks import SweepTasks


def _lost_steps(run: Place, stored: Sequence[Outcome], waiting: Sequence[Path]) -> list[int]:
    """Return the steps that came and went after the last row, going by the run's even stride."""
    swept = {outcome.step for outcome in stored if outcome.name != BASE and outcome.run_place == run}
    present = {checkpoint.step for checkpoint in find_checkpoints(run)}
    kept = {checkpoint_of(run, path).step for path in waiting if belongs_to(path, run)}
    known = sorted(swept | present | kept)
    if not swept or not present or min(present) <= max(swept):  # a trainer deletes its oldest first
        return []
    strides = [after - before for before, after in itertools.pairwise([0, *known]) if after > before]
    stride = min(strides[:-1] or strides)  # a run's last step may fall anywhere
    if any(step % stride for step in known[:-1]):
        return []
    return [step for step in range(max(swept) + stride, min(present), stride) if step not in kept]


def lost_checkpoints(sweep: Sweep, stored: Sequence[Outcome]) -> Iterator[Finding]:
    """Name the checkpoints that their trainer has deleted, and that have no score."""
    runs = list(dict.fromkeys(sweep.checkpoints))
    waiting = [path for path in left_waiting(sweep.results) if any(belongs_to(path, run) for run in runs)]
    if waiting and not sweep.watch:
        names = listed([path.name for path in waiting])
        where = sweep.results / ".secured"
        yield finding("checkpoint-waiting", f"{names}: deleted by the trainer, and waiting in {where}")
    unfinished = [outcome for outcome in stored if outcome.status in ("running", "interrupted")]
    gone = [
        outcome.name
        for outcome in unfinished
        if outcome.run_place in runs and outcome.path not in waiting and is_deleted(outcome.path)
    ]
    if gone:
        names = listed(list(dict.fromkeys(gone)))
        yield finding("checkpoint-missed", f"{names} was deleted while the sweep was stopped")
    for run in runs if sweep.selection == StepSelection(()) else ():
        if steps := _lost_steps(run, stored, waiting):
            message = f"step {listed(list(map(str, steps)))} came and went while the sweep was stopped"
            yield finding("checkpoint-missed", f"{run}: {message}")


@dataclass(frozen=True)
class PlannedRow:
    """One line of a dry run."""

    name: str
    evaluation: str | None
    would_run: bool
    reason: str


@dataclass(frozen=True)
class SweepPlan:
    """What a dry run gives."""

    checkpoints: list[str]
    rows: list[PlannedRow]


def _why_it_would_run(
    sweep: Sweep, row: RowModel, name: str | None, tasks: SweepTasks, progress: Progress
) -> str | None:
    """The merge is opened and hashed only for a row that has scores of today's task."""
    assignment = tasks.assignment(Request(row.name, name))
    attempts = tasks.of_row(row.name)
    if sweep.keep_scores and not assignment.reusable:
        assignment = dataclasses.replace(assignment, reusable=tuple(with_whole_scores(attempts, name)[:1]))
    if not assignment.reusable:
        return assignment.why_none
    with os_errors(row.source):
        merge = open_merge(row.recipe, RowProgress(progress))
        model = WantedModel.of(merge, is_base=row.name == BASE, ignoring_scale=row.scale is not None)
        folders = RowFolders(tasks.history, row.name)
        found = find_scores(assignment, model, folders, last_attempts(attempts)[name])
    if not found.attempt:
        return found.reason
    return None if found.attempt.outcome.is_evaluated else "a race has scored only some of its items"


def plan_rows(sweep: Sweep, rows: Sequence[RowModel], tasks: SweepTasks, progress: Progress) -> Iterator[PlannedRow]:
    """Say for each row and evaluation whether it would run, and why."""
    for row, evaluation in itertools.product(rows, sweep.to_run):
        try:
            reason = _why_it_would_run(sweep, row, evaluation.name, tasks, progress)
        except Cancelled:
            raise
        except MaterializeError as error:
            reason = error.message
        yield PlannedRow(row.name, evaluation.name, bool(reason), reason or "it is done")
