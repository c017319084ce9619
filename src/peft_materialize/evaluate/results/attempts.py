"""Attempts: what a sweep knows of one evaluation of one row. Each is written once, and never changed.

    <results>/.attempts/<row>/<id>.json           an attempt that has ended
    <results>/.attempts/<row>/<id>.started.json   one that is running, or whose sweep was killed

They lie outside the row's folder, which the command may clear. The last attempt at an evaluation is the one that the
table shows. A sweep that finds an earlier attempt's scores still valid, as after an edit was undone, adds an attempt
that runs nothing and refers to those.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.disk import replace_file, sync_folder
from peft_materialize.common.files.text import json_bytes, read_object
from peft_materialize.evaluate.inputs.snapshots import Snapshot
from peft_materialize.evaluate.inputs.task import Task

from .outcome import Outcome, Timings

ATTEMPTS = ".attempts"
_STARTED = ".started"


class Attempt(Struct, kw_only=True, frozen=True, tag_field="schema", tag="materialize_attempt_v1"):
    """One try at one evaluation of one row, with all that its scores depend on."""

    id: str  # a number that counts the row's attempts, and a random part, such as "0003-9f86d081"
    sweep: str  # the same for all attempts of one sweep
    recorded: float  # in seconds since the epoch
    outcome: Outcome  # with the scores as they were read then, and before any --strict or --accept
    model: str | None = None  # the digest of its model's identity. None: only the manifest in its folder tells
    task: Task
    before: Snapshot  # the input files just before the command ran
    after: Snapshot  # and just after it
    ran: bool = False  # whether it ran the command
    # The attempts that ran before, and whose scores are part of this one's. After --keep-scores there are none,
    # since the user has vouched for those.
    builds_on: tuple[str, ...] = ()
    variables_after: dict[str, str] = {}  # those of a function that it has changed itself
    files_used: dict[str, str] | None = None  # the digests of the user's files that a warm harness reported reading
    timings: Timings = Timings()  # of this attempt alone. The outcome's add up a race's rounds
    cache_entry: str | None = None  # one that the sweep builds for it, and must free even after a kill

    @property
    def row(self) -> str:
        """The row's name."""
        return self.outcome.name

    @property
    def evaluation(self) -> str | None:
        """The evaluation's name, or None for the unnamed one."""
        return self.outcome.evaluation or None

    @property
    def folder_id(self) -> str:
        """The id of the attempt that made the folder with this one's scores."""
        return self.outcome.attempt or self.id

    @property
    def has_scores(self) -> bool:
        """Whether its folder holds a finished evaluation, or finished rounds of a race."""
        return self.outcome.is_evaluated or bool(self.outcome.parts)

    @property
    def succeeded(self) -> bool:
        """Whether its command scored all that it was asked."""
        return self.outcome.is_evaluated or self.outcome.status == "partial"

    @property
    def is_running(self) -> bool:
        """Whether it has not ended, as far as is recorded."""
        return self.outcome.status == "running"


def number_of(attempt: Attempt) -> int:
    """Return the attempt's place among those of its row."""
    return int(attempt.id.partition("-")[0])


def new_id(earlier: Iterable[Attempt]) -> str:
    """Return an id that sorts after those of the row's `earlier` attempts."""
    number = max(map(number_of, earlier), default=0) + 1
    return f"{number:04d}-{os.urandom(4).hex()}"


def last_attempts(attempts: Iterable[Attempt]) -> dict[str | None, Attempt]:
    """Return the last of one row's attempts at each evaluation."""
    return {attempt.evaluation: attempt for attempt in attempts}


class History:
    """The attempts of one results folder. Each file is parsed once, and new ones are seen at each call."""

    def __init__(self, results: Path) -> None:
        self.results = results
        self._parsed: dict[Path, Attempt] = {}

    def folder(self, row: str) -> Path:
        """Return the folder of a row's records."""
        return self.results / ATTEMPTS / row

    def _names(self, row: str) -> list[str]:
        try:
            names = os.listdir(self.folder(row))  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name.removesuffix(".json") for name in names if name.endswith(".json") and name[0].isdigit()]

    def _read(self, path: Path) -> Attempt:
        if path not in self._parsed:
            stored = read_object(path)
            with library_errors(f"{path} is damaged", "delete it to evaluate its checkpoint again"):
                self._parsed[path] = msgspec.convert(stored, Attempt)
        return self._parsed[path]

    def of_row(self, row: str) -> list[Attempt]:
        """Return the row's attempts in the order in which they were made."""
        names = set(self._names(row))
        attempts = []
        for name in names - {name + _STARTED for name in names}:
            try:
                attempts.append(self._read(self.folder(row) / f"{name}.json"))
            except FileNotFoundError:  # it has just ended
                return self.of_row(row)
        return sorted(attempts, key=lambda attempt: (number_of(attempt), attempt.recorded))

    def by_row(self) -> dict[str, list[Attempt]]:
        """Return all attempts, by their row's name."""
        folders = sorted((self.results / ATTEMPTS).glob("*"))
        return {folder.name: self.of_row(folder.name) for folder in folders if not folder.name.startswith(".")}

    def open_ids(self, row: str) -> set[str]:
        """Return the attempts that are not closed. While a row has one, its folder may be in any state."""
        return {name.removesuffix(_STARTED) for name in self._names(row) if name.endswith(_STARTED)}

    def _write(self, attempt: Attempt, name: str) -> None:
        folder = self.folder(attempt.row)
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            sync_folder(folder.parent)
        replace_file(folder / f"{name}.json", json_bytes(msgspec.to_builtins(attempt)))
        self._parsed[folder / f"{name}.json"] = attempt

    def open(self, attempt: Attempt) -> None:
        """Record that an attempt has started."""
        self._write(attempt, attempt.id + _STARTED)

    def add(self, attempt: Attempt) -> None:
        """Record an attempt that has ended."""
        self._write(attempt, attempt.id)

    def close(self, row: str, attempt_id: str) -> None:
        """Call it once the attempt is added, the row's folder shows it, and its model is freed."""
        (self.folder(row) / f"{attempt_id}{_STARTED}.json").unlink(missing_ok=True)
