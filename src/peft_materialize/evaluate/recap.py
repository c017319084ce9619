"""What a sweep says before it starts: what has changed or was lost since the last one, and what it would run."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import counted
from peft_materialize.merge.pipeline import open_merge

from .attempts.evaluation_run import RowProgress
from .attempts.evaluators.evaluation import Evaluation
from .attempts.job import Job
from .attempts.staleness import identify, why_due
from .results.folders import EvaluationFolder
from .results.memory import changed_inputs
from .results.names import listed
from .results.outcome import BASE, Outcome, read_outcome, write_outcome
from .results.rows import Evaluated
from .runs.checkpoints import Selection, belongs_to, checkpoint_of, find_checkpoints
from .runs.contents import is_deleted
from .runs.secured import left_waiting


def _changes(
    stored: Sequence[Evaluated], evaluations: Sequence[Evaluation]
) -> Iterator[tuple[Evaluated, Evaluation, list[str]]]:
    """For each finished evaluation with one of these commands, the inputs that have changed."""
    for one, evaluation in itertools.product(stored, evaluations):
        outcome = one.outcome
        is_same = (outcome.evaluation or None, outcome.command) == (evaluation.name, list(evaluation.command))
        if is_same and (outcome.is_evaluated or outcome.parts):
            yield one, evaluation, changed_inputs(outcome, evaluation.inputs, evaluation.written)


def keep_scores(stored: Sequence[Evaluated], evaluations: Sequence[Evaluation]) -> None:
    """Also for rows that this sweep does not take, which would otherwise be outdated."""
    for one, evaluation, changed in _changes(stored, evaluations):
        if changed:
            one.outcome = replace(one.outcome, inputs=evaluation.inputs)
            write_outcome(one.folder, one.outcome)


def changed_paths(stored: Sequence[Evaluated], evaluations: Sequence[Evaluation], results: Path) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for one, evaluation, changed in _changes(stored, evaluations):
        folder = EvaluationFolder(results / one.outcome.name, evaluation.name)
        if changed and not folder.find_previous(lambda old, _: _is_current(old, evaluation)):  # noqa: B023
            counts[listed(changed)] += 1
    for paths, count in counts.items():
        yield f"{paths} has changed, which redoes {counted(count, 'row')}. If it changes no score, pass --keep-scores"


def _is_current(outcome: Outcome, evaluation: Evaluation) -> bool:
    is_same = outcome.command == list(evaluation.command) and outcome.status == "ok"
    return is_same and not changed_inputs(outcome, evaluation.inputs, evaluation.written)


def likely_done(stored: Sequence[Evaluated], evaluations: Sequence[Evaluation]) -> set[str]:
    """The rows that are done unless their merge has changed, which is costly to tell."""
    done = Counter(
        one.outcome.name
        for one, evaluation, _ in _changes(stored, evaluations)
        if _is_current(one.outcome, evaluation) and not evaluation.redo
    )
    return {name for name, count in done.items() if count == len(evaluations)}


def _lost_steps(run: Place, stored: Sequence[Evaluated], waiting: Sequence[Path]) -> list[int]:
    """Those that came and went after the last row, going by the run's even stride."""
    swept = {one.outcome.step for one in stored if one.outcome.name != BASE and one.outcome.run_place == run}
    present = {one.step for one in find_checkpoints(run)}
    kept = {checkpoint_of(run, path).step for path in waiting if belongs_to(path, run)}
    known = sorted(swept | present | kept)
    if not swept or not present or min(present) <= max(swept):  # a trainer deletes its oldest first
        return []
    strides = [after - before for before, after in itertools.pairwise([0, *known]) if after > before]
    stride = min(strides[:-1] or strides)  # a run's last step may fall anywhere
    if any(step % stride for step in known[:-1]):
        return []
    return [step for step in range(max(swept) + stride, min(present), stride) if step not in kept]


def losses(
    results: Path, runs: Sequence[Place], selection: Selection, stored: Sequence[Evaluated], is_watching: bool
) -> Iterator[Finding]:
    waiting = [path for path in left_waiting(results) if any(belongs_to(path, run) for run in runs)]
    if waiting and not is_watching:
        names = listed([path.name for path in waiting])
        yield finding("checkpoint-waiting", f"{names}: deleted by the trainer, and waiting in {results / '.secured'}")
    unfinished = [one.outcome for one in stored if one.outcome.status in ("running", "interrupted")]
    if gone := [
        one.name for one in unfinished if one.run_place in runs and one.path not in waiting and is_deleted(one.path)
    ]:
        yield finding(
            "checkpoint-missed", f"{listed(list(dict.fromkeys(gone)))} was deleted while the sweep was stopped"
        )
    for run in runs if selection == Selection(()) else ():
        if steps := _lost_steps(run, stored, waiting):
            said = f"step {listed(list(map(str, steps)))} came and went while the sweep was stopped"
            yield finding("checkpoint-missed", f"{run}: {said}")


@dataclass(frozen=True)
class PlannedRow:
    name: str
    evaluation: str | None
    would_run: bool
    reason: str


@dataclass(frozen=True)
class SweepPlan:
    checkpoints: list[str]
    rows: list[PlannedRow]


def plan_rows(job: Job, keeps_scores: bool, progress: Progress) -> Iterator[PlannedRow]:
    """The merge is opened and hashed only for a row that has been evaluated."""
    for evaluation in job.evaluations:
        folder, wanted = job.folder_of(evaluation), job.new_outcome(evaluation)
        reason: str | None = "it has not been evaluated"
        try:
            if stored := read_outcome(folder.path):
                with os_errors(job.source):
                    wanted = replace(wanted, **identify(job, merge := open_merge(job.recipe, RowProgress(progress))))
                stored = replace(stored, inputs=evaluation.inputs) if keeps_scores else stored
                is_due = partial(why_due, wanted=wanted, evaluation=evaluation, merge=merge)
                reason = is_due(stored, folder.path)
                reason = None if reason and folder.find_previous(lambda *old: not is_due(*old)) else reason  # noqa: B023
        except Cancelled:
            raise
        except MaterializeError as error:
            reason = error.message
        yield PlannedRow(job.name, evaluation.name, bool(reason), reason or "it is done")
