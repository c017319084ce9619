"""Each checkpoint's durable outcome, and the table made of them."""

import csv
import glob
import io
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ..errors import MaterializeError, library_errors
from ..storage.files import replace_file
from ..storage.text import json_bytes, read_object

SCHEMA = "materialize_sweep_v1"
OUTCOME, LOG = "outcome.json", "command.log"
BASE = "base"
_CSV, _JSON, _PREVIOUS = "sweep.csv", "sweep.json", ".previous"
_COLUMNS = ("step", "name", "status", "delta_kept")


class Record(Struct, kw_only=True, tag_field="schema", tag=SCHEMA):
    """outcome.json"""

    name: str
    step: int
    checkpoint: str
    command: list[str]
    status: Literal["running", "ok", "failed", "skipped", "interrupted"] = "running"
    key: str | None = None
    exit_code: int | None = None
    error: str | None = None
    delta_kept: float | None = None
    metrics: dict[str, int | float] = {}
    lower_is_better: list[str] = []
    host: str
    started: str
    unfreed: str | None = None  # the key of a cache entry that a sweep built for it, and has yet to free
    verified: str | None = None  # the digest of the logit check that it passed
    warnings: list[str] = []
    identity: str | UnsetType = UNSET  # with the command, it decides whether the evaluation is done
    setup: str | UnsetType = UNSET  # the digest of the base and the merge options
    finished: str | UnsetType = UNSET
    seconds: float | UnsetType = UNSET
    resumed: bool | UnsetType = UNSET


def read_record(folder: Path) -> Record | None:
    """None if no sweep wrote the folder's outcome.json, or if it has none."""
    try:
        stored = read_object(folder / OUTCOME)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with library_errors(f"{folder / OUTCOME} is damaged", "delete that folder to evaluate its checkpoint again"):
        return msgspec.convert(stored, Record) if stored.get("schema") == SCHEMA else None


def write_record(folder: Path, record: Record) -> None:
    replace_file(folder / OUTCOME, json_bytes(msgspec.to_builtins(record)))


def set_aside(folder: Path) -> None:
    """An attempt's files move to where its scores cannot be taken for the next one's."""
    (folder.parent / _PREVIOUS).mkdir(exist_ok=True)
    folder.rename(folder.parent / _PREVIOUS / f"{folder.name}-{time.time_ns()}")


def restore(folder: Path, fits: Callable[[Record], bool]) -> Record | None:
    """Bring back the latest attempt that was set aside and fits, in place of the present one."""
    for old in sorted((folder.parent / _PREVIOUS).glob(f"{glob.escape(folder.name)}-*"), reverse=True):
        if (record := read_record(old)) and fits(record):
            set_aside(folder)
            old.rename(folder)
            return record
    return None


def read_records(results: Path) -> list[Record]:
    """In step order, the base first. Those of earlier runs, and of checkpoints since deleted, are among them."""
    records = filter(None, (read_record(folder) for folder in results.glob("*") if folder.is_dir()))
    return sorted(records, key=lambda record: (record.name != BASE, record.step, record.name))


def table(records: list[Record]) -> list[list[Any]]:
    """A header, and a row for each record."""
    metrics = sorted({name for record in records for name in record.metrics})
    rows = [[*(getattr(record, name) for name in _COLUMNS), *map(record.metrics.get, metrics)] for record in records]
    return [[*_COLUMNS, *(f"metrics/{name}" if name in _COLUMNS else name for name in metrics)], *rows]


def sweep_warnings(records: list[Record]) -> list[str]:
    """Rows of earlier runs stay in the table, where they could be taken for comparable."""
    scored = [record for record in records if record.status == "ok" and record.name != BASE]
    traits: dict[str, Callable[[Record], object]] = {
        "training runs": lambda record: Path(record.checkpoint).parent,
        "commands": lambda record: record.command,
        "bases or merge options": lambda record: record.setup,
    }
    return [
        f"the table mixes {what}: {other.name} and {scored[0].name} differ"
        for what, trait in traits.items()
        if (other := next((record for record in scored if trait(record) != trait(scored[0])), None))
    ]


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def refuse_foreign_table(results: Path) -> None:
    """Each of our two files can be told by how it starts."""
    for name, start in ((_CSV, ",".join(_COLUMNS)), (_JSON, f'{{\n  "schema": "{SCHEMA}"')):
        with suppress(FileNotFoundError), (results / name).open("rb") as file:
            if not file.read(100).startswith(start.encode()):
                raise MaterializeError(f"{results / name} is not a sweep's table", "move it, or choose other --results")


def save_table(results: Path) -> None:
    refuse_foreign_table(results)
    records = read_records(results)
    text = io.StringIO()
    csv.writer(text).writerows([map(_as_text, row) for row in table(records)])
    replace_file(results / _CSV, text.getvalue().encode(errors="replace"))
    replace_file(results / _JSON, json_bytes({"schema": SCHEMA, "checkpoints": msgspec.to_builtins(records)}))
