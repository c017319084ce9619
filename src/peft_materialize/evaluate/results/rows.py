"""A results folder's rows. Every status is computed here, from the attempts."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.findings import Finding, Policy, finding
from peft_materialize.common.findings.catalogue.scores import OF_ROWS
from peft_materialize.evaluate.harnesses.questions import harness_difference, question_difference
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.snapshots import SnapshotStore, is_marker

from .attempts import Attempt, History, last_attempts
from .changes import TaskChanges, TaskState, have_changed
from .directions import Directions, read_directions
from .folders import RowFolders, folder_id_of, shown_outcomes
from .memory import read_memory
from .migrations import attempts_from_outcomes, row_folders
from .names import listed
from .outcome import BASE, Outcome, Status
from .scores import Score, Scores
from .store import scores_of, with_scores

# A row shows the first of these that one of its evaluations has.
_STATUSES: tuple[Status, ...] = ("failed", "interrupted", "running", "skipped", "dropped", "partial", "ok", "outdated")


@dataclass
class Evaluated:
    """One evaluation of one row, as its last attempt left it."""

    folder: Path
    outcome: Outcome
    scores: Scores = field(default_factory=Scores)
    why_outdated: str | None = None
    attempt: Attempt | None = None  # None for one that is not stored in a results folder


@dataclass
class Row:
    """One model of the table, with its evaluations."""

    name: str  # with several results folders, it starts with its folder's name, and so does its run
    results: Path
    evaluations: list[Evaluated]
    is_base: bool
    label: str | None = None  # of its results folder, if there are several
    directions: Directions = field(default_factory=Directions)

    @property
    def current(self) -> list[Evaluated]:
        """The evaluations that are not outdated."""
        return [evaluated for evaluated in self.evaluations if not evaluated.why_outdated]

    def scores(self, partial: bool = False) -> dict[str, Score]:
        """Return the scores that compete, and with `partial` also those of a race's unfinished rows."""
        wanted = ("ok", "partial", "dropped") if partial else ("ok",)
        counted = (evaluated for evaluated in self.current if evaluated.outcome.status in wanted)
        return {name: score for evaluated in counted for name, score in evaluated.scores.metrics.items()}

    def joined(self) -> Outcome:
        """Return the row's evaluations as one outcome, as the table shows it."""
        shown = [evaluated.outcome for evaluated in self.current or self.evaluations]
        lead = min(shown, key=lambda outcome: _STATUSES.index(outcome.status))
        scored = [outcome for outcome in shown if outcome.status in ("ok", "outdated")]
        metrics = {name: value for outcome in scored for name, value in outcome.metrics.items()}
        lower = {name: True for outcome in scored for name in outcome.lower_is_better}
        lower |= {name: False for outcome in scored for name in outcome.higher_is_better or ()}
        lower |= {name: said for name in metrics if (said := self.directions.is_lower(name)) is not None}
        outcomes = [evaluated.outcome for evaluated in self.evaluations]
        named = {outcome.evaluation: outcome for outcome in outcomes if outcome.evaluation}
        return replace(
            lead.with_findings(found for outcome in shown for found in outcome.findings),
            name=self.name,
            run="--".join(filter(None, [self.label, lead.run or None])) or UNSET,
            evaluation=UNSET,
            evaluations=named or UNSET,
            metrics=metrics,
            stderr={name: value for outcome in scored for name, value in (outcome.stderr or {}).items()},
            n={name: value for outcome in scored for name, value in (outcome.n or {}).items()},
            lower_is_better=[name for name, is_lower in lower.items() if is_lower],
            higher_is_better=[name for name, is_lower in lower.items() if not is_lower],
        )


def _table_order(outcome: Outcome) -> tuple[bool, str, int, float, str, str]:
    return outcome.name != BASE, outcome.run or "", outcome.step, outcome.scale or 0, outcome.name, outcome.label


class StoredSweeps:
    """All that a results folder holds, at one moment. Reading it writes nothing."""

    def __init__(self, results: Path) -> None:
        self._results = results
        self.snapshots = SnapshotStore(results)
        history = History(results)
        # The folders are read first, so that every attempt that they show is among those that are read next.
        shown = shown_outcomes(row_folders(results))
        by_row = history.by_row()
        for imported in attempts_from_outcomes(history, by_row, shown.values(), self.snapshots):
            by_row.setdefault(imported.row, []).append(imported)
        self.attempts = [attempt for attempts in by_row.values() for attempt in attempts]

        self._last: list[tuple[Attempt, Path]] = []
        for row, attempts in by_row.items():
            folders = RowFolders(history, row)
            for attempt in last_attempts(attempts).values():
                folder, outcome = shown.get(attempt.outcome.label, (None, None))
                if not outcome or folder_id_of(outcome) != attempt.folder_id:
                    folder = folders.find(attempt, attempt)
                if not folder and history.open_ids(row):
                    folder = folders.shown(attempt.evaluation)
                if folder:  # else the user has deleted the row
                    self._last.append((attempt, folder))
        self._last.sort(key=lambda pair: _table_order(pair[0].outcome))

        # The latest success of each evaluation says what its task is. A mistyped command then outdates nothing.
        self.latest: dict[str | None, Attempt] = {}
        shown_labels = {attempt.outcome.label for attempt, _ in self._last}
        for attempt in sorted(self.attempts, key=lambda attempt: attempt.recorded):
            if attempt.succeeded and attempt.outcome.label in shown_labels:
                self.latest[attempt.evaluation] = attempt

    def last(self) -> list[Evaluated]:
        """Return the last attempt at each evaluation of each row: the base, and then by run and step."""
        return [Evaluated(folder, attempt.outcome, attempt=attempt) for attempt, folder in self._last]

    def _latest_base_ids(self) -> dict[str | None, set[str]]:
        base_ids: dict[str | None, set[str]] = defaultdict(set)
        for attempt in self.attempts:
            latest = self.latest.get(attempt.evaluation)
            if latest and attempt.sweep == latest.sweep and attempt.succeeded and attempt.outcome.base_id:
                base_ids[attempt.evaluation].add(attempt.outcome.base_id)
        return base_ids

    def _mark_other_tasks(self, stored: Sequence[Evaluated], changes: TaskChanges) -> None:
        base_ids = self._latest_base_ids()
        for evaluated in stored:
            attempt = evaluated.attempt
            assert attempt
            latest = self.latest.get(attempt.evaluation)
            if not latest or (not attempt.succeeded and attempt.recorded >= latest.recorded):
                continue  # a new failure is shown as one
            wanted_bases = base_ids[attempt.evaluation]
            if attempt.outcome.base_id and wanted_bases and attempt.outcome.base_id not in wanted_bases:
                evaluated.why_outdated = "it had another base, first stage or merge options"
            else:
                evaluated.why_outdated = changes.reason(attempt, TaskState.after(latest))

    def _mark_disturbed(self, stored: Sequence[Evaluated], changes: TaskChanges) -> None:
        scored = [evaluated for evaluated in stored if evaluated.attempt and evaluated.attempt.succeeded]
        counts = Counter(evaluated.outcome.evaluation for evaluated in scored)
        for evaluated in scored:
            attempt = evaluated.attempt
            assert attempt
            task = self.latest[attempt.evaluation].task
            unexplained = [] if evaluated.why_outdated else changes.unexplained(attempt, task)
            if not unexplained:
                continue
            evaluated.why_outdated = changes.why_disturbed(attempt, task, counts[evaluated.outcome.evaluation] > 1)
            key = unexplained[0].key
            message = f"{key} changed while it ran, and may be the command's output or a part of the task"
            hint = f"if no score depends on it, pass --ignore-changes {key}. Otherwise sweep this row with --redo"
            evaluated.outcome = evaluated.outcome.with_findings([finding("input-unexplained", message, hint)])

    def judged(self) -> list[Evaluated]:
        """Return `last()`, with the reason for each evaluation that does not compete."""
        stored = self.last()
        changes = TaskChanges(self.attempts, self.snapshots)
        self._mark_other_tasks(stored, changes)
        self._mark_disturbed(stored, changes)
        _mark_other_models(stored)
        memory = read_memory(self._results)
        inputs = {
            name: {"files": changes.digest_without_output(TaskState.after(latest))}
            for name, latest in self.latest.items()
            if latest.task.directory
        }
        for evaluated in stored:
            outcome = evaluated.outcome
            if outcome.status == "partial" and memory.has_dropped(outcome.name):
                outcome = replace(outcome, status="dropped")
            if not evaluated.why_outdated:
                outcome = replace(outcome, inputs=inputs.get(outcome.evaluation or None, outcome.inputs))
            evaluated.outcome = outcome
        return stored


def stored_evaluations(results: Path) -> list[Evaluated]:
    """Return each row's evaluations as they were stored. Those of checkpoints since deleted are among them."""
    return StoredSweeps(results).last()


def _mark_other_models(stored: Sequence[Evaluated]) -> None:
    """Of one row's evaluations, those count that had the same model as its newest."""
    current = [
        (evaluated.attempt, evaluated) for evaluated in stored if evaluated.attempt and not evaluated.why_outdated
    ]
    newest: dict[str, Attempt] = {}
    for attempt, evaluated in sorted(current, key=lambda pair: pair[0].recorded, reverse=True):
        if attempt.row == BASE or not attempt.outcome.model_id:
            continue
        other = newest.setdefault(attempt.row, attempt)
        has_other_identity = attempt.model and other.model and attempt.model != other.model
        if has_other_identity or attempt.outcome.model_id != other.outcome.model_id:
            evaluated.why_outdated = "its checkpoint was saved again, or merged in another way"


def _audit(current: Sequence[Evaluated]) -> Iterator[tuple[Evaluated, Finding]]:
    """Find what shows only when evaluations are set side by side."""
    ran = [
        evaluated
        for evaluated in current
        if evaluated.outcome.is_evaluated or evaluated.outcome.status in ("partial", "dropped")
    ]
    ran.sort(key=lambda evaluated: evaluated.outcome.finished or "")
    newest = {evaluated.outcome.evaluation: evaluated for evaluated in ran if evaluated.scores.metrics}
    first_with: dict[tuple[object, ...], Outcome] = {}
    for evaluated in ran:
        outcome, scores = evaluated.outcome, evaluated.scores
        if not scores.metrics:
            code = "no-score" if newest else "nothing-scored"
            yield evaluated, finding(code, f"the command left no scores in {evaluated.folder}")
            continue
        reference = newest[outcome.evaluation]
        if difference := question_difference(scores, reference.scores):
            message = f"it was asked other questions than {reference.outcome.name}: {difference}"
            yield evaluated, finding("other-questions", message)
        if difference := harness_difference(scores, reference.scores):
            yield evaluated, finding("harness-changed", f"{difference} as {reference.outcome.name} did")
        for name, digest in scores.loss_digests.items() if outcome.weights_id else ():
            first = first_with.setdefault((outcome.evaluation, name, digest), outcome)
            if first.weights_id != outcome.weights_id:
                message = f"every loss of {name} is exactly {first.name}'s, though their weights differ"
                yield evaluated, finding("cached-answers", message)
                break


def read_rows(results: Path, policy: Policy, label: str | None = None, samples: bool = True) -> list[Row]:
    """Return the table's rows. Without `samples`, no score file is read, and the scores are the attempts' own."""
    stored = StoredSweeps(results).judged()
    current = [evaluated for evaluated in stored if not evaluated.why_outdated]
    if samples:
        for evaluated in current:
            if evaluated.outcome.is_evaluated or evaluated.outcome.parts:
                evaluated.scores = scores_of(evaluated.folder, evaluated.outcome)
                evaluated.outcome = with_scores(evaluated.outcome, evaluated.scores).with_findings((), OF_ROWS)
        for evaluated, found in list(_audit(current)):
            evaluated.outcome = evaluated.outcome.with_findings([found])
    rows: dict[str, Row] = {}
    directions = read_directions(results)
    for evaluated in stored:
        if evaluated.why_outdated:
            evaluated.outcome = replace(evaluated.outcome, status="outdated", refused=UNSET, error=None)
        else:
            evaluated.outcome = evaluated.outcome.judged(policy)
        name = f"{label}--{evaluated.outcome.name}" if label else evaluated.outcome.name
        row = rows.setdefault(name, Row(name, results, [], evaluated.outcome.name == BASE, label, directions))
        row.evaluations.append(evaluated)
    return list(rows.values())


def input_findings(results: Path) -> list[Finding]:
    """Read each evaluation's input files, and say which have changed since the table's rows were scored."""
    stored = StoredSweeps(results)
    states = {}
    for name, latest in stored.latest.items():
        if latest.task.directory:
            reader = InputReader(latest.task, results)
            states[name] = TaskState(
                latest.task, stored.snapshots.add(reader.read()), os.uname().nodename, reader.digest
            )
    changes = TaskChanges(stored.attempts, stored.snapshots, {name: state.snapshot for name, state in states.items()})
    findings = []
    for name, state in states.items():
        latest = stored.latest[name]
        if changed := changes.changed_inputs(latest, state, is_checking=True):
            findings.append(finding("task-changed", f"{have_changed(changed)} since the rows of {results} were scored"))
        differences = stored.snapshots.changes(latest.after, state.snapshot)
        if absent := [key.rstrip("/") for key, _, new in differences if is_marker(key) and new is None]:
            message = f"{listed(absent)}: not on this machine, so the scores were not checked against today's task"
            findings.append(finding("inputs-elsewhere", message))
    return list(dict.fromkeys(findings))
