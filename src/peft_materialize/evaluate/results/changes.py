"""How an attempt's task differs from today's, or from that of the latest sweep. No other module decides that."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from peft_materialize.evaluate.inputs.own_output import CommandRun, OwnOutput
from peft_materialize.evaluate.inputs.snapshots import (
    OTHER_TASK,
    PROGRAM,
    Change,
    Snapshot,
    SnapshotStore,
    changes_between,
    is_marker,
    is_within,
)
from peft_materialize.evaluate.inputs.task import Task, settings_change

from .attempts import Attempt
from .names import listed
from .outcome import BASE

_NAMED = 3


@dataclass(frozen=True)
class TaskState:
    """An evaluation's task and its files at one moment."""

    task: Task
    snapshot: Snapshot
    host: str
    digest_of_file: Callable[[str], str | None]  # for the files that a harness reported. None: unknown

    @classmethod
    def after(cls, attempt: Attempt) -> "TaskState":
        """Return the state that an attempt left."""
        return cls(attempt.task, attempt.after, attempt.outcome.host, (attempt.files_used or {}).get)


def have_changed(names: Sequence[str]) -> str:
    """Say that these files have changed."""
    return f"{listed(names, _NAMED)} {'has' if len(names) == 1 else 'have'} changed"


def _moved(key: str, source: str, target: str) -> str:
    """Return the key that a file has for a command that runs in `target`, and not in `source`."""
    if key == PROGRAM:
        return key
    return os.path.join(source, key).removeprefix(target.rstrip("/") + "/")  # noqa: PTH118


class TaskChanges:
    """Compares the attempts of one results folder with a state of their task.

    `now` has the latest snapshot of each evaluation. It stands in for the end of the attempts that are still running.
    """

    def __init__(
        self, attempts: Iterable[Attempt], snapshots: SnapshotStore, now: Mapping[str | None, Snapshot] | None = None
    ) -> None:
        self._snapshots = snapshots
        self._by_id: dict[tuple[str, str], Attempt] = {}
        self._seen: dict[str | None, list[Snapshot]] = defaultdict(list)
        self._variable_steps: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        for attempt in attempts:
            self._by_id[attempt.row, attempt.id] = attempt
            if attempt.task.directory:
                self._seen[attempt.evaluation] += [attempt.before, attempt.after]
            for name, digest in attempt.variables_after.items():
                self._variable_steps[name, attempt.task.variables.get(name)].add(digest)
        for evaluation, snapshot in (now or {}).items():
            self._seen[evaluation].append(snapshot)
        self._output = OwnOutput(self._command_runs(), snapshots)
        self._edits: dict[str | None, list[tuple[float, str]]] = {}

    def _command_runs(self) -> list[CommandRun]:
        latest = {name: max(seen, key=lambda snapshot: snapshot.read_at) for name, seen in self._seen.items()}
        return [
            CommandRun(
                evaluation=attempt.evaluation,
                command=attempt.task.command,
                sweep=attempt.sweep,
                row=attempt.row,
                is_base=attempt.row == BASE,
                succeeded=attempt.succeeded,
                before=attempt.before,
                after=latest[attempt.evaluation] if attempt.is_running else attempt.after,
            )
            for attempt in self._by_id.values()
            if attempt.ran
        ]

    def _counts(self, change: Change, attempt: Attempt, task: Task) -> bool:
        """Whether a file that differs can have changed the attempt's scores."""
        key, old, new = change
        if is_marker(key) or key in self._output or any(is_within(key, ignored) for ignored in task.ignored):
            return False
        if key == PROGRAM:  # it may be missing on the machine that compares
            return bool(old and new) and task.script not in task.ignored
        is_unchosen = all(digest is None or digest.startswith(OTHER_TASK) for digest in (old, new))
        return not (is_unchosen and attempt.files_used is not None and key not in attempt.files_used)

    def _relevant(self, changes: list[Change], attempt: Attempt, state: TaskState, may_be_absent: bool) -> list[str]:
        """`may_be_absent`: a named path that is missing on one side lies on another machine."""
        appeared = [key.rstrip("/") for key, old, _ in changes if is_marker(key) and old is None]
        has_vanished = any(is_marker(key) and new is None for key, _, new in changes)
        # A plain word, such as a task's name, is no input just because a folder of that name has appeared.
        plain_words = [key for key in appeared if not {"/", "."} & set(key) and key not in state.task.depends]
        skipped = appeared if may_be_absent and state.host != attempt.outcome.host else plain_words
        return [
            change.key
            for change in changes
            if self._counts(change, attempt, state.task)
            and not any(is_within(change.key, folder) for folder in skipped)
            and not (may_be_absent and has_vanished and change.new is None)
        ]

    def _changed_files(self, attempt: Attempt, state: TaskState, may_be_absent: bool) -> list[str]:
        changes = self._snapshots.changes(attempt.after, state.snapshot)
        changed = self._relevant(changes, attempt, state, may_be_absent)
        then, now = attempt.task.directory, state.task.directory
        if changed and then and now and then != now:
            # The project was not moved. Perhaps the command names the same files from another folder.
            files = {_moved(key, now, then): digest for key, digest in self._snapshots.files(state.snapshot).items()}
            changes = changes_between(self._snapshots.files(attempt.after), files)
            changed = min(changed, self._relevant(changes, attempt, state, may_be_absent), key=len)
        return changed

    def _changed_variables(self, old: Task, new: Task) -> list[str]:
        """A value that the function itself has led to, as by appending to a list, is no change."""
        changed = []
        for name in sorted(old.variables.keys() | new.variables.keys()):
            reached: set[str | None] = set()
            waiting: list[str | None] = [old.variables.get(name)]
            while waiting:
                digest = waiting.pop()
                if digest not in reached:
                    reached.add(digest)
                    waiting += self._variable_steps.get((name, digest), ())
            if new.variables.get(name) not in reached:
                changed.append(name)
        return changed

    def changed_inputs(self, attempt: Attempt, state: TaskState, is_checking: bool = False) -> list[str]:
        """Return the files and variables that are not as the attempt left them.

        `is_checking` is for a reader such as `compare`, on whose machine the inputs need not be.
        """
        evaluation = attempt.evaluation
        if evaluation not in self._edits:
            self._edits[evaluation] = self._output.edits(evaluation, self._seen[evaluation])
        changed = self._changed_files(attempt, state, is_checking or state.host != attempt.outcome.host)
        others = [key for seen_at, key in self._edits[evaluation] if seen_at >= attempt.after.read_at]
        for key, digest in (attempt.files_used or {}).items():
            if state.digest_of_file(key) not in (None, digest) and key not in self._output:
                others.append(key)
        changed += [key for key in others if not any(is_within(key, ignored) for ignored in state.task.ignored)]
        names = [state.task.command[0] if key == PROGRAM else key for key in dict.fromkeys(changed)]
        return names + self._changed_variables(attempt.task, state.task)

    def reason(self, attempt: Attempt, state: TaskState) -> str | None:
        """Say what differs between an attempt's task and this state of it. None if nothing does."""
        if difference := settings_change(attempt.task, state.task):
            return difference
        changed = self.changed_inputs(attempt, state)
        return have_changed(changed) if changed else None

    def unexplained(self, attempt: Attempt, task: Task) -> list[Change]:
        """Return the inputs that changed while the attempt's scores were made, and that are no known output."""
        earlier = [self._by_id[attempt.row, name] for name in attempt.builds_on if (attempt.row, name) in self._by_id]
        return [
            change
            for run in (*earlier, attempt)
            if run.ran
            for change in self._output.unexplained(run.before, run.after)
            if self._counts(change, run, task)
        ]

    def why_disturbed(self, attempt: Attempt, task: Task, has_rivals: bool) -> str | None:
        """Say why it is unknown which version of the task an attempt has read. None if that is known, or harmless.

        A file that merely appeared is harmless while no other row competes, which may have read it.
        """
        changes = self.unexplained(attempt, task)
        if not changes or (not has_rivals and all(change.old is None for change in changes)):
            return None
        return f"{listed(list(dict.fromkeys(change.key for change in changes)), _NAMED)} changed while it ran"

    def digest_without_output(self, state: TaskState) -> str:
        """Return a digest of the input files, by which results folders can be compared."""
        files = self._snapshots.files(state.snapshot)
        inputs = {key: digest for key, digest in files.items() if key not in self._output}
        return state.snapshot.digest if len(inputs) == len(files) else self._snapshots.add(inputs).digest
