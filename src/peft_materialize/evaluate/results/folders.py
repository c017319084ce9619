"""Where an attempt's files lie.

    <results>/<row>/                        those of the last attempt at the unnamed evaluation
    <results>/<row>/<NAME>/                 those of the last attempt at a named one
    <results>/.attempts/<row>/<id>.files/   all others

Each folder is in one of these places, and moves by a rename. No status depends on which: a reader looks in both.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.disk import list_files

from .attempts import Attempt, History, last_attempts
from .outcome import OUTCOME, Outcome, read_outcome


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(200)
    return b""


def named_evaluations(row: Path) -> dict[Path, Outcome]:
    """Return the named evaluations in a row's folder. A command's own outcome.json in a subfolder is none."""
    found = {}
    for path in sorted(row.glob(f"*/{OUTCOME}")):
        outcome = read_outcome(path.parent) if b"materialize_sweep" in _start_of(path) else None
        if outcome and outcome.evaluation:
            found[path.parent] = outcome
    return found


def shown_outcomes(rows: Iterable[Path]) -> dict[str, tuple[Path, Outcome]]:
    """Return each outcome.json in these rows' folders, with its folder, by its label."""
    found: dict[str, tuple[Path, Outcome]] = {}
    for row in rows:
        for folder, outcome in [(row, read_outcome(row)), *named_evaluations(row).items()]:
            # A folder that the user has copied or renamed counts only while none has the row's own name.
            if outcome and (outcome.label not in found or folder.as_posix().endswith(f"/{outcome.label}")):
                found[outcome.label] = folder, outcome
    return found


def folder_id_of(outcome: Outcome) -> str:
    """Return the id of the folder that holds this outcome.json. One that names no attempt gets it from its content."""
    return outcome.attempt or digest_of([outcome.label, outcome.started, outcome.key, outcome.parts or []])[:16]


class RowFolders:
    """The folders of one row. Only the sweep that has claimed the row may move them."""

    def __init__(self, history: History, row: str) -> None:
        self._history = history
        self._row = row
        self._path = history.results / row

    def shown(self, evaluation: str | None) -> Path:
        """Return the folder that the manual names, and that the command gets."""
        return self._path / evaluation if evaluation else self._path

    def stored(self, folder_id: str) -> Path:
        """Return where an attempt's files lie while the row's folder shows another's."""
        return self._history.folder(self._row) / f"{folder_id}.files"

    def find(self, attempt: Attempt, last: Attempt) -> Path | None:
        """Return the folder with an attempt's files, or None if the user has deleted it."""
        if self.stored(attempt.folder_id).is_dir():
            return self.stored(attempt.folder_id)
        folder = self.shown(attempt.evaluation)
        if attempt.folder_id != last.folder_id or not folder.is_dir():
            return None
        if self._history.open_ids(self._row):  # the command may have cleared its folder
            return folder
        outcome = read_outcome(folder)
        return folder if outcome and folder_id_of(outcome) == attempt.folder_id else None

    def _store(self, last: Attempt) -> None:
        if self.find(last, last) == self.shown(last.evaluation):
            self.shown(last.evaluation).rename(self.stored(last.folder_id))

    def clear(self, evaluation: str | None, attempts: Sequence[Attempt]) -> None:
        """Move away all that lies in an evaluation's folder. The unnamed one's folder holds the named ones' too."""
        last = last_attempts(attempts)
        for name in sorted(last, key=lambda name: name is None):
            if evaluation in (None, name):
                self._store(last[name])
        folder = self.shown(evaluation)
        if not folder.exists():
            return
        if all(name.endswith(".tmp") for name in list_files(folder)) or read_outcome(folder):
            # It is empty, or the user has put back an older copy.
            self._history.folder(self._row).mkdir(parents=True, exist_ok=True)
            folder.rename(self.stored(f"replaced-{time.time_ns()}"))
            return
        self.bring_back(attempts)
        raise MaterializeError(f"{folder} holds files that no sweep wrote", "choose another --results")

    def bring_back(self, attempts: Sequence[Attempt]) -> None:
        """Bring the files of the last attempt at each evaluation to where the manual says."""
        last = last_attempts(attempts)
        if None in last and self.stored(last[None].folder_id).is_dir() and self._path.exists():
            for named in filter(None, last):
                self._store(last[named])
        for name in sorted(last, key=lambda name: name is not None):
            stored, folder = self.stored(last[name].folder_id), self.shown(name)
            if not stored.is_dir():
                continue
            if folder.exists() and list_files(folder):  # the unnamed command wrote under that name
                folder.rename(folder.with_name(f"{folder.name}-{time.time_ns()}"))
            folder.parent.mkdir(exist_ok=True)
            stored.rename(folder)
