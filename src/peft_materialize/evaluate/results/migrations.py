"""Results that have no attempts, as attempts. No other module knows how earlier releases stored a sweep.

Releases up to 75b1152 kept only each evaluation's outcome.json, with replaced ones in `.previous/`, and the latest
sweep's command and inputs in `.memory.json`. cf01df3 and 755396f noted a command's scripts alone, and no findings.
A row's folder that was copied without `.attempts/` is read in the same way.

A reader makes these attempts in memory. A sweep stores them, with the old digests beside each in `<id>.release`.
Those digests cover whole folders, and do not say where the command ran. So each sweep works them out again for its own
task, and an attempt for which they come out the same gets that task and its snapshot.
"""

# ruff: noqa: PTH100, PTH113

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import LocalFile, digest_of
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import read_object
from peft_materialize.evaluate.inputs.reader import is_litter
from peft_materialize.evaluate.inputs.snapshots import SnapshotStore, key_of
from peft_materialize.evaluate.inputs.task import Task
from peft_materialize.merge.manifest import read_manifest
from peft_materialize.merge.planning.audits.results import stored_findings

from .attempts import Attempt, History, new_id
from .changes import TaskState
from .folders import RowFolders, folder_id_of, shown_outcomes
from .memory import MEMORY
from .model_identity import stable_ids
from .outcome import BASE, OUTCOME, Outcome, read_outcome

_PREVIOUS = ".previous"
_PARKED = ".parked"
_UNTRACKED = "not tracked then"


class _Notes(Struct):
    """The keys of an old outcome.json that no attempt has."""

    key: str | None = None
    identity: str | None = None  # the key, or with --vllm-args a digest of both
    setup: str | None = None
    origin: str | None = None  # of the base, the options and --vllm-args
    inputs: dict[str, str] = {}
    scripts: dict[str, str] = {}  # in place of `inputs`, before 75b1152
    some_inputs: bool = False  # `inputs` has only those scripts
    findings: list[object] | None = None
    unfreed: str | None = None


class _Latest(Struct):
    command: list[str]
    inputs: dict[str, str]
    base_ids: list[str] = []


class _Memory(Struct):
    latest: dict[str, _Latest] = {}  # by evaluation. "" is the unnamed one
    depends: dict[str, list[str]] = {}  # by the digest of a command
    written: list[str] = []  # paths and variables that were taken for a command's output
    appeared: list[str] = []  # and so were these files in its input folders


def _read_memory(results: Path) -> _Memory:
    if not (results / MEMORY).is_file():
        return _Memory()
    with library_errors(f"{results / MEMORY} is damaged", "delete it"):
        return msgspec.convert(read_object(results / MEMORY), _Memory)


def _read_notes(folder: Path, memory: _Memory) -> _Notes:
    with library_errors(f"{folder / OUTCOME} is damaged", "delete that folder to evaluate its checkpoint again"):
        notes = msgspec.convert(read_object(folder / OUTCOME), _Notes)
    if notes.findings is None:
        notes.inputs = {os.path.normpath(name): digest for name, digest in notes.scripts.items()}
        notes.some_inputs = True
    notes.inputs = {name: digest for name, digest in notes.inputs.items() if name not in memory.written}
    return notes


def row_folders(results: Path) -> list[Path]:
    """Return the folders that may hold a row. A killed sweep of 75b1152 may have left some in `.parked/`."""
    rows = sorted(path for path in results.glob("*") if not path.name.startswith(".") and path.is_dir())
    return [*rows, *sorted((results / _PARKED).glob("*"))]


def _upgraded(folder: Path, outcome: Outcome, notes: _Notes) -> Outcome:
    manifest = read_manifest(folder)
    if notes.findings is None:  # its warnings were about its score files, which are read again
        findings = stored_findings(manifest, in_sweep=True) if manifest and outcome.name != BASE else []
        outcome = outcome.with_findings(findings)
    if not outcome.attempt:
        ids = {
            "model_id": notes.identity or UNSET,
            "base_id": notes.origin or UNSET,
            "options_id": notes.setup or UNSET,
        }
        if manifest and manifest.contents:
            ids = stable_ids(manifest.contents, ignoring_scale=outcome.scale is not UNSET)
        outcome = replace(outcome, inputs=notes.inputs, **ids)
    status = {"dropped": "partial", "running": "interrupted"}.get(outcome.status, outcome.status)
    return replace(outcome, attempt=folder_id_of(outcome), status=status)


def _is_latest(outcome: Outcome, notes: _Notes, latest: _Latest, memory: _Memory) -> bool:
    """Whether the release took this for a row of its latest sweep's task."""
    inputs = {name: digest for name, digest in latest.inputs.items() if name not in memory.written}
    has_inputs = notes.inputs.items() <= inputs.items() if notes.some_inputs else notes.inputs == inputs
    has_base = not notes.origin or not latest.base_ids or notes.origin in latest.base_ids
    return outcome.command == latest.command and has_inputs and has_base


def _import(
    found: Sequence[tuple[Path, Outcome]], by_row: Mapping[str, list[Attempt]], results: Path, snapshots: SnapshotStore
) -> Iterator[tuple[Attempt, Path, _Notes]]:
    """Make an attempt of each folder, after the ones that its row has in `by_row`."""
    if not found:
        return
    memory = _read_memory(results)
    all_notes = [_read_notes(folder, memory) for folder, _ in found]
    # The base's row does not show whether the server had flags, but the rows with the same origin do.
    server_rows = {
        notes.origin: notes
        for (_, outcome), notes in zip(found, all_notes, strict=True)
        if outcome.name != BASE and notes.identity and notes.identity != notes.key
    }
    started = [datetime.fromisoformat(outcome.started).timestamp() for _, outcome in found]
    earlier = {row: list(attempts) for row, attempts in by_row.items()}
    for (folder, outcome), notes, recorded in zip(found, all_notes, started, strict=True):
        if outcome.name == BASE:
            sibling = server_rows.get(notes.origin, _Notes())
            notes.key, notes.identity = sibling.key, sibling.identity
        has_server_flags = notes.identity not in (None, notes.key)
        latest = memory.latest.get(outcome.evaluation or "")
        inputs, sweep = notes.inputs, notes.origin or "imported"
        is_replaced = folder.parent.name == _PREVIOUS
        if latest and not is_replaced and not outcome.attempt and _is_latest(outcome, notes, latest, memory):
            inputs = {name: digest for name, digest in latest.inputs.items() if name not in memory.written}
            sweep = "the latest"
            recorded = max(started) + 1
        task = Task(
            command=tuple(outcome.command),
            vllm_args=(f"(those of {(notes.origin or 'the earlier sweep')[:17]})",) if has_server_flags else (),
            depends=tuple(memory.depends.get(digest_of(outcome.command), ())),
        )
        snapshot = snapshots.add(inputs, read_at=recorded)
        attempt = Attempt(
            id=new_id(earlier.setdefault(outcome.name, [])),
            sweep=sweep,
            recorded=0 if is_replaced else recorded,
            outcome=_upgraded(folder, outcome, notes),
            task=task,
            before=snapshot,
            after=snapshot,
            cache_entry=notes.unfreed,
        )
        earlier[outcome.name].append(attempt)
        yield attempt, folder, notes


def _without_attempt(
    history: History, by_row: Mapping[str, list[Attempt]], shown: Iterable[tuple[Path, Outcome]]
) -> list[tuple[Path, Outcome]]:
    known = {(attempt.row, attempt.folder_id) for attempts in by_row.values() for attempt in attempts}
    return [
        (folder, outcome)
        for folder, outcome in shown
        if (outcome.name, folder_id_of(outcome)) not in known and not history.open_ids(outcome.name)
    ]


def attempts_from_outcomes(
    history: History,
    by_row: Mapping[str, list[Attempt]],
    shown: Iterable[tuple[Path, Outcome]],
    snapshots: SnapshotStore,
) -> list[Attempt]:
    """Return an attempt for each folder that has an outcome.json, and none in `by_row`. Nothing is written."""
    found = _without_attempt(history, by_row, shown)
    return [attempt for attempt, _, _ in _import(found, by_row, history.results, snapshots)]


def migrate(history: History, snapshots: SnapshotStore) -> None:
    """Store those attempts, and those of `.previous/`. A kill at any point leaves the rest for the next sweep."""
    results = history.results
    previous = [(folder, read_outcome(folder)) for folder in (results / _PREVIOUS).glob("*")]
    replaced = [(folder, outcome) for folder, outcome in previous if outcome]
    replaced.sort(key=lambda pair: pair[0].name.rpartition("-")[2])
    shown = list(shown_outcomes(row_folders(results)).values())
    by_row = history.by_row()
    found = _without_attempt(history, by_row, [*replaced, *shown])
    for attempt, _, notes in _import(found, by_row, results, snapshots):
        snapshots.save(attempt.after)
        history.folder(attempt.row).mkdir(parents=True, exist_ok=True)
        replace_file(history.folder(attempt.row) / f"{attempt.id}.release", msgspec.json.encode(notes))
        history.add(attempt)
    parked = [(folder, outcome) for folder, outcome in shown if folder.is_relative_to(results / _PARKED)]
    labels = {outcome.label for _, outcome in shown}
    for folder, outcome in [*replaced, *parked]:
        stored = RowFolders(history, outcome.name).stored(folder_id_of(outcome))
        # One whose row the user has deleted must not come back into the table.
        if outcome.label in labels and not stored.exists():
            folder.rename(stored)
    for _, outcome in parked:
        RowFolders(history, outcome.name).bring_back(history.of_row(outcome.name))
    for folder in (*(results / _PARKED).glob("*"), results / _PARKED, results / _PREVIOUS):
        with suppress(OSError):
            folder.rmdir()


class _OldDigests:
    """The digests that 75b1152 would give today's files."""

    def __init__(self, results: Path, state: TaskState) -> None:
        memory = _read_memory(results)
        self._output = {*memory.written, *memory.appeared}
        self._wide = {os.path.realpath(path) for path in (str(results), *state.task.models, *state.task.runs)}
        self._state = state
        self._known: dict[str, set[str]] = {}

    def _files(self, folder: str, visited: set[str]) -> Iterator[str]:
        visited.add(os.path.realpath(folder))
        for entry in os.scandir(folder):
            is_hidden = entry.name.startswith(".") or entry.name == "__pycache__"
            if entry.is_file():
                yield entry.path
            elif entry.is_dir() and not is_hidden and os.path.realpath(entry.path) not in visited | self._wide:
                yield from self._files(entry.path, visited)

    def _compute(self, name: str) -> set[str]:
        task = self._state.task
        if name in task.variables:
            return {task.variables[name]}
        is_program = name == os.path.normpath(task.command[0]) and not task.is_function
        root = os.path.abspath(shutil.which(task.command[0]) or name if is_program else name)
        if os.path.isfile(root):
            return {LocalFile(Path(root)).hash()}
        paths = [
            path for path in self._files(root, set()) if self._output.isdisjoint([path, *map(str, Path(path).parents)])
        ]
        files = {path.removeprefix(root): LocalFile(Path(path)).hash() for path in paths}
        # An editor's files may have been there then, or have come since.
        tidy = {path: digest for path, digest in files.items() if not is_litter(path.rpartition("/")[2])}
        return {digest_of(files), digest_of(tidy)}

    def differing(self, notes: _Notes) -> dict[str, str]:
        """Return the old digest of each path and variable that is not as it was."""
        if notes.inputs == {"files": self._state.snapshot.digest}:  # a folder that was copied from another sweep
            return {}
        for name in notes.inputs.keys() - self._known.keys():
            self._known[name] = set()
            with suppress(OSError, MaterializeError):
                self._known[name] = self._compute(name)
        new_variables = self._state.task.variables.keys() - notes.inputs.keys() - self._output
        changed = {name: digest for name, digest in notes.inputs.items() if digest not in self._known[name]}
        return changed | dict.fromkeys(new_variables, _UNTRACKED)


def _notes_of(history: History, attempt: Attempt) -> _Notes | None:
    """Return what the release noted of an imported attempt, from beside it or else from its outcome.json."""
    stored = history.folder(attempt.row) / f"{attempt.id}.release"
    if stored.is_file():
        return msgspec.json.decode(stored.read_bytes(), type=_Notes)
    folder = RowFolders(history, attempt.row).find(attempt, attempt)
    return _read_notes(folder, _read_memory(history.results)) if folder else None


def with_todays_task(
    history: History, attempts: Iterable[Attempt], states: Mapping[str | None, TaskState], snapshots: SnapshotStore
) -> Iterator[Attempt]:
    """Return the imported attempts of today's commands, in terms of today's snapshot.

    One whose task was the same gets today's. Any other differs from it in just the paths that have changed, and is
    looked at again by the next sweep, since the change may be undone.
    """
    imported = [attempt for attempt in attempts if not attempt.task.directory and attempt.has_scores]
    for evaluation, state in states.items() if imported else ():
        task = state.task
        digests = _OldDigests(history.results, state)
        for attempt in imported:
            is_same_command = attempt.evaluation == evaluation and attempt.task.command == task.command
            notes = _notes_of(history, attempt) if is_same_command else None
            if not notes:
                continue
            has_flags = not attempt.task.vllm_args
            if task.vllm_args:
                has_flags = digest_of([notes.key, task.vllm_args]) == notes.identity
            new_depends = set(task.depends) - {key_of(path, task.directory) for path in attempt.task.depends}
            differing = digests.differing(notes) | dict.fromkeys(new_depends, _UNTRACKED)
            if has_flags and not differing:
                yield replace(attempt, task=task, before=state.snapshot, after=state.snapshot)
            else:
                snapshot = snapshots.add(snapshots.files(state.snapshot) | differing)
                kept = replace(attempt.task, variables=task.variables)
                yield replace(attempt, task=kept, before=snapshot, after=snapshot)
