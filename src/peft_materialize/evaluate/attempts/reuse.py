"""Whether a request is done already. First today's task is compared with the row's attempts, and then the model."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Policy
from peft_materialize.common.findings.catalogue.scores import KINDS, OF_ROWS
from peft_materialize.evaluate.decide.goals import matching
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.snapshots import Change, Snapshot, SnapshotStore
from peft_materialize.evaluate.inputs.task import Task
from peft_materialize.evaluate.results.attempts import Attempt, History, last_attempts, new_id
from peft_materialize.evaluate.results.changes import TaskChanges, TaskState
from peft_materialize.evaluate.results.folders import RowFolders
from peft_materialize.evaluate.results.model_identity import WantedModel
from peft_materialize.evaluate.results.outcome import Outcome, write_outcome
from peft_materialize.evaluate.results.store import read_scores, scores_of, with_scores
from peft_materialize.merge.manifest import read_manifest
from peft_materialize.merge.pipeline import Merge

from .job import Assignment

AttemptsByRow = Mapping[str, Sequence[Attempt]]


class TodaysTasks:
    """A sweep's tasks, with their files as they were last read. They are read again once an attempt has run."""

    def __init__(
        self,
        tasks: Mapping[str | None, Task],
        results: Path,
        snapshots: SnapshotStore,
        read: Callable[[], AttemptsByRow],
    ) -> None:
        """`read` returns the results folder's attempts."""
        self.readers = {name: InputReader(task, results) for name, task in tasks.items()}
        self.states: dict[str | None, TaskState] = {}
        self._tasks = tasks
        self._snapshots = snapshots
        self._read_attempts = read
        self._attempts: AttemptsByRow = {}
        self._changes: TaskChanges | None = None
        self._read_at = 0.0
        self._lock = threading.Lock()
        self._read_files()

    def _read_files(self) -> None:
        self._read_at = time.time()
        for name, reader in self.readers.items():
            snapshot = self._snapshots.add(reader.read())
            self.states[name] = TaskState(self._tasks[name], snapshot, os.uname().nodename, reader.digest)
        self._changes = None

    def _compared(self, seen: Sequence[Attempt]) -> TaskChanges:
        """Return the comparison with today's files, which are read again if one of the `seen` attempts is newer."""
        with self._lock:
            known = {attempt.id for attempt in self._attempts.get(seen[0].row, ()) if not attempt.is_running}
            is_behind = self._changes and any(attempt.ran and attempt.id not in known for attempt in seen)
            if is_behind or any(attempt.ran and attempt.recorded > self._read_at for attempt in seen):
                self._read_files()
            if not self._changes:
                self._attempts = self._read_attempts()
                attempts = [attempt for row in self._attempts.values() for attempt in row]
                now = {name: state.snapshot for name, state in self.states.items()}
                self._changes = TaskChanges(attempts, self._snapshots, now)
            return self._changes

    def why_stale(self, attempt: Attempt) -> str | None:
        """Say why an attempt's scores are not those of today's task. None if they are."""
        changes = self._compared([attempt])
        state = self.states[attempt.evaluation]
        if reason := changes.reason(attempt, state):
            return reason
        if not changes.unexplained(attempt, state.task):
            return None
        others = (other for row, attempts in self._attempts.items() if row != attempt.row for other in attempts)
        has_rivals = any(other.succeeded and other.evaluation == attempt.evaluation for other in others)
        return changes.why_disturbed(attempt, state.task, has_rivals)

    def unexplained(self, attempt: Attempt) -> list[Change]:
        """Return the inputs that changed while an attempt ran, and that are no known output."""
        return self._compared([attempt]).unexplained(attempt, self._tasks[attempt.evaluation])

    def reusable(self, attempts: Sequence[Attempt], evaluation: str | None) -> tuple[tuple[Attempt, ...], str]:
        """Return those of one row's attempts that have scores of today's task, and the reason if none has."""
        scored = with_whole_scores(attempts, evaluation)
        if not scored:
            last = last_attempts(attempts).get(evaluation)
            return (), f"its status is {last.outcome.status}" if last else "it has not been evaluated"
        self._compared(scored)
        reasons = [self.why_stale(attempt) for attempt in scored]
        current = tuple(attempt for attempt, reason in zip(scored, reasons, strict=True) if not reason)
        return current, reasons[0] or ""

    def read_again(self) -> None:
        """Read the input files now."""
        with self._lock:
            self._read_files()


def with_whole_scores(attempts: Sequence[Attempt], evaluation: str | None) -> list[Attempt]:
    """Return a row's attempts that have scores, the newest first, without those to which a race has added since."""
    scored = [attempt for attempt in attempts if attempt.evaluation == evaluation and attempt.has_scores]
    rounds = {attempt.folder_id: attempt.outcome.parts for attempt in scored}
    return [attempt for attempt in reversed(scored) if attempt.outcome.parts == rounds[attempt.folder_id]]


def update_row_folder(history: History, attempt: Attempt, policy: Policy) -> None:
    """Make the row's folder show an attempt that was just added."""
    folders = RowFolders(history, attempt.row)
    folders.bring_back(history.of_row(attempt.row))
    folder = folders.shown(attempt.evaluation)
    folder.mkdir(parents=True, exist_ok=True)
    write_outcome(folder, attempt.outcome.judged(policy))


def record_reuse(history: History, attempt: Attempt, policy: Policy) -> Attempt:
    """Add an attempt that runs nothing, and refers to an earlier one's files. The row must be claimed."""
    attempts = history.of_row(attempt.row)
    attempt = replace(attempt, id=new_id(attempts), recorded=time.time())
    if last_attempts(attempts)[attempt.evaluation].folder_id != attempt.folder_id:
        RowFolders(history, attempt.row).clear(attempt.evaluation, attempts)
    history.add(attempt)
    update_row_folder(history, attempt, policy)
    return attempt


def close_killed_attempts(
    history: History, row: str, policy: Policy, inputs: Mapping[str | None, Snapshot]
) -> list[Attempt]:
    """End and return the attempts that a killed sweep left open in a claimed row. `inputs` are as they are now."""
    open_ids = history.open_ids(row)
    killed = [attempt for attempt in history.of_row(row) if attempt.id in open_ids]
    for attempt in killed:
        if attempt.is_running:
            outcome = replace(attempt.outcome, status="interrupted")
            attempt = replace(attempt, outcome=outcome, after=inputs.get(attempt.evaluation, attempt.after))
            history.add(attempt)
        if attempt.id == last_attempts(history.of_row(row))[attempt.evaluation].id:
            update_row_folder(history, attempt, policy)
    for attempt in killed:
        history.close(row, attempt.id)
    return killed


def runs_behind(attempt: Attempt) -> tuple[str, ...]:
    """Return `builds_on` for an attempt that takes over this one's scores."""
    return (*attempt.builds_on, attempt.id) if attempt.ran else attempt.builds_on


def reusing(earlier: Attempt, task: Task, inputs: Snapshot, sweep: str) -> Attempt:
    """Return an attempt that says that the earlier one's scores hold for this task."""
    return replace(
        earlier,
        sweep=sweep,
        outcome=replace(earlier.outcome, command=list(task.command)),
        task=task,
        before=inputs,
        after=inputs,
        ran=False,
        builds_on=runs_behind(earlier),
        variables_after={},
        cache_entry=None,
    )


def with_todays_scores(outcome: Outcome, folder: Path) -> Outcome:
    """Return the outcome with the score files that have appeared or changed since."""
    if not (outcome.is_evaluated or outcome.parts):
        return outcome
    outcome = with_scores(outcome, scores_of(folder, outcome)).with_findings((), replacing=OF_ROWS)
    return replace(outcome, status="ok", refused=UNSET, error=None) if outcome.is_evaluated else outcome


def _mendable_fault(stored: Outcome, folder: Path, merge: Merge) -> str | None:
    """Return what a new attempt may mend. That is no finding about the merge, which would be the same."""
    least_kept = merge.recipe.min_delta_kept
    if least_kept is not None and stored.delta_kept is not None and stored.delta_kept < least_kept:
        return "it is below --min-delta-kept"
    manifest = read_manifest(folder)
    of_merge = {finding.code for finding in manifest.findings} if manifest else set()
    lenient = Policy(accept=merge.recipe.policy.accept)
    for finding in with_todays_scores(stored, folder).findings:
        if lenient.refuses(finding) and (finding.code in KINDS or finding.code not in of_merge):
            return finding.message
    return None


def _guard_without_samples(stored: Outcome, folder: Path, guards: Sequence[str]) -> str | None:
    """Return a guarded metric, such as BLEU, that the rounds of a race cannot add up to."""
    if not stored.parts:
        return None
    first_round = read_scores(folder / stored.parts[0])
    metrics = (first_round.named(stored.evaluation) if stored.evaluation else first_round).metrics
    whole = scores_of(folder, stored).metrics if stored.is_evaluated else {}
    for guard in guards:
        try:
            names = matching(guard, metrics)
        except MaterializeError:  # it is of another evaluation
            continue
        for name in names:
            if not metrics[name].samples and not metrics[name].members and name not in whole:
                return name
    return None


@dataclass(frozen=True)
class Found:
    """An attempt whose scores still hold, with its folder. Or else the reason why the evaluation must run."""

    attempt: Attempt | None = None
    folder: Path | None = None
    reason: str = ""


def find_scores(assignment: Assignment, model: WantedModel, folders: RowFolders, last: Attempt | None) -> Found:
    """Return the newest attempt of today's task that scored today's model, unless something is wrong with it."""
    reasons = []
    for attempt in assignment.reusable:
        folder = folders.find(attempt, last or attempt)
        if not folder:
            reasons.append("its folder was deleted")
        elif change := model.difference(attempt.model, folder):
            reasons.append(change)
        elif attempt.folder_id in assignment.refused:
            return Found(reason="its scores were refused")
        elif fault := _mendable_fault(attempt.outcome, folder, model.merge):
            return Found(reason=fault)
        elif assignment.request.items is None and (
            guard := _guard_without_samples(attempt.outcome, folder, assignment.guards)
        ):
            return Found(reason=f"{guard} is no mean of samples, and needs all items at once")
        else:
            return Found(attempt, folder)
    return Found(reason=reasons[0] if reasons else assignment.why_none)
