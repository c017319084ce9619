"""Telling a command's own output from the user's edits, from the snapshots around its runs. Nothing is stored.

A log changes during every run, and an edit happens once. So a file that changed during a run is the command's output if

- its name ends like a log's,
- its path holds the name of the row that was being evaluated,
- it changed in every successful run, of at least two, or
- it is new, and every successful run added a file of its type to that folder.

A folder that was empty before the first run, and then got such output, is output as a whole. A script or a YAML file
that was there before the first run never is. Output that is modified while nothing runs was edited after all.
"""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .snapshots import PROGRAM, Change, Snapshot, SnapshotStore, is_marker, is_within

_SOURCES = (".py", ".yaml", ".yml", ".sh")
_LOGS = (".log", ".out", ".err", ".eval")
_EMPTY = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"  # the sha256 of no bytes


@dataclass(frozen=True)
class CommandRun:
    """One run of a command, with the inputs as they were around it."""

    evaluation: str | None
    command: tuple[str, ...]
    sweep: str
    row: str
    is_base: bool
    succeeded: bool
    before: Snapshot
    after: Snapshot


def _folders_of(key: str) -> list[str]:
    """Return the folders above a file, the outermost first."""
    parts = key.split("/")[:-1]
    return ["/".join(parts[: depth + 1]) for depth in range(len(parts))]


def _file_type(key: str) -> str:
    return re.sub(r"\d+", "", posixpath.splitext(key)[1])


def _recurring(runs: Sequence[CommandRun], seen: Mapping[CommandRun, Mapping[object, object]]) -> set[object]:
    """Return the subjects that changed in every successful run, of all these or of one sweep.

    `seen` gives the change that each run saw in each subject. Runs that overlap all see one edit, so the changes must
    also differ.
    """
    by_sweep = defaultdict(list)
    for run in runs:
        by_sweep[run.sweep].append(run)
    found: set[object] = set()
    for group in (runs, *by_sweep.values()):
        successes = [run for run in group if run.succeeded]
        if not successes:
            continue
        for subject in set(seen[successes[0]]).intersection(*(seen[run] for run in successes)):
            changes = {seen[run][subject] for run in group if subject in seen[run]}
            if len(changes) > 1:
                found.add(subject)
    return found


class OwnOutput:
    """The files that the commands of one results folder write themselves."""

    def __init__(self, runs: Iterable[CommandRun], snapshots: SnapshotStore) -> None:
        self._runs = sorted(runs, key=lambda run: run.before.read_at)
        self._snapshots = snapshots
        self._certain: set[str] = set()  # files that are output whenever they change
        self._likely: set[str] = set()  # files that are output unless they are modified while nothing runs
        self._folders: set[str] = set()  # and folders of those
        self._log_folders: set[tuple[str, str]] = set()  # each with the ending of its logs
        self._row_patterns: set[str] = set()  # paths with a slot for the row's name
        self._row_names = {run.row for run in self._runs}
        self._created: set[str] = set()
        by_command = defaultdict(list)
        for run in self._runs:
            by_command[run.evaluation, run.command].append(run)
        for own_runs in by_command.values():
            self._learn(own_runs)
        self._row_files = {pattern.replace("\0", row) for pattern in self._row_patterns for row in self._row_names}

    def _changes(self, old: Snapshot, new: Snapshot) -> list[Change]:
        return [change for change in self._snapshots.changes(old, new) if not is_marker(change.key)]

    def _learn(self, runs: list[CommandRun]) -> None:
        during = {run: self._changes(run.before, run.after) for run in runs}
        if not any(during.values()):
            return
        initial = {key for key in self._snapshots.files(runs[0].before) if not is_marker(key)}
        initial_folders = {folder for key in initial for folder in _folders_of(key)}
        named = [key.rstrip("/") for key in self._snapshots.files(runs[-1].after) if is_marker(key)]

        def new_folder(key: str) -> str | None:
            """Return the outermost named folder, or subfolder of one, that holds the file and held none at first."""
            empty = (folder for folder in _folders_of(key) if folder not in initial_folders)
            return next((folder for folder in empty if any(is_within(folder, root) for root in named)), None)

        def kind(key: str) -> tuple[str, str]:
            folder = new_folder(key)
            return folder if folder in named else posixpath.dirname(folder or key), _file_type(key)  # type: ignore[return-value]

        by_file: dict[CommandRun, dict[object, object]] = {}
        by_kind: dict[CommandRun, dict[object, object]] = {}
        for run in runs:
            during[run] = [
                change
                for change in during[run]
                if change.key != PROGRAM and not (change.key in initial and change.key.endswith(_SOURCES))
            ]
            by_file[run] = {change.key: change for change in during[run]}
            added = defaultdict(set)
            for change in during[run]:
                if change.old is None:
                    added[kind(change.key)].add(change.key)
            by_kind[run] = {subject: frozenset(keys) for subject, keys in added.items()}
        recurring_files = _recurring(runs, by_file)
        recurring_kinds = _recurring(runs, by_kind)

        for run in runs:
            for key, _, _ in during[run]:
                is_new = key not in initial
                if key.endswith(_LOGS):
                    self._log_folders.add((posixpath.dirname(key), _file_type(key)))
                elif not run.is_base and re.search(rf"{re.escape(run.row)}(?!\d)", key):
                    self._row_patterns.add(key.replace(run.row, "\0"))
                elif key in recurring_files:
                    (self._certain if is_new else self._likely).add(key)
                elif is_new and kind(key) in recurring_kinds:
                    self._likely.add(key)
                else:
                    continue
                if folder := new_folder(key):
                    self._folders.add(folder)

        # A named path that was absent or empty at first, and that the first run filled, such as a download.
        first = next((run for run in runs if run.succeeded), runs[0])
        for key, _, _ in during[first]:
            if key not in initial and (key in named or new_folder(key) in named):
                self._created.add(key)

    def _is_certain(self, key: str) -> bool:
        is_log = (posixpath.dirname(key), _file_type(key)) in self._log_folders
        return is_log or key in self._certain or key in self._row_files

    def __contains__(self, key: str) -> bool:
        return self._is_certain(key) or key in self._likely or not self._folders.isdisjoint(_folders_of(key))

    def unexplained(self, before: Snapshot, after: Snapshot) -> list[Change]:
        """Return the changes during one run that are not known to be the command's own doing."""
        return [
            change
            for change in self._changes(before, after)
            if change.key not in self and not (change.old is None and change.key in self._created)
        ]

    def edits(self, evaluation: str | None, snapshots: Iterable[Snapshot]) -> list[tuple[float, str]]:
        """Return each output that was modified while nothing ran, with the last time at which it was seen unmodified.

        `snapshots` are all that were taken of the evaluation's inputs. Emptying or deleting a log is no edit.
        """
        if not self._likely and not self._folders:
            return []
        found = []
        in_order = sorted(set(snapshots), key=lambda snapshot: snapshot.read_at)
        for old, new in itertools.pairwise(in_order):
            modified = {
                key
                for key, was, now in self._changes(old, new)
                if was and now not in (None, _EMPTY) and key in self and not self._is_certain(key)
            }
            for run in self._runs if modified else ():
                if run.before.read_at < new.read_at and run.after.read_at > old.read_at:
                    if run.evaluation == evaluation:
                        modified.clear()
                        break
                    modified -= {change.key for change in self._changes(run.before, run.after)}
            found += [(old.read_at, key) for key in sorted(modified)]
        return found
