"""Each checkpoint's durable outcome, and the table made of them."""

import csv
import io
from pathlib import Path
from typing import Any

from ..storage.files import json_bytes, read_object_or_none, replace_file

SCHEMA = "materialize_sweep_v1"
OUTCOME, LOG = "outcome.json", "command.log"
BASE = "base"
Record = dict[str, Any]
_COLUMNS = ("step", "name", "status", "delta_kept")


def read_record(folder: Path) -> Record | None:
    record = read_object_or_none(folder / OUTCOME)
    return record if record and record.get("schema") == SCHEMA else None


def write_record(folder: Path, record: Record) -> None:
    replace_file(folder / OUTCOME, json_bytes(record))


def read_records(results: Path) -> list[Record]:
    """In step order, the base first. Those of earlier runs, and of checkpoints since deleted, are among them."""
    records = filter(None, (read_record(folder) for folder in results.glob("*") if folder.is_dir()))
    return sorted(records, key=lambda record: (record["name"] != BASE, record["step"], record["name"]))


def table(records: list[Record]) -> list[list[Any]]:
    """A header, and a row for each record."""
    metrics = sorted({name for record in records for name in record["metrics"]})
    rows = [[*(record.get(name) for name in _COLUMNS), *map(record["metrics"].get, metrics)] for record in records]
    return [[*_COLUMNS, *metrics], *rows]


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def save_table(results: Path) -> list[Record]:
    records = read_records(results)
    text = io.StringIO()
    csv.writer(text).writerows([map(_as_text, row) for row in table(records)])
    replace_file(results / "sweep.csv", text.getvalue().encode(errors="replace"))
    replace_file(results / "sweep.json", json_bytes({"schema": SCHEMA, "checkpoints": records}))
    return records
