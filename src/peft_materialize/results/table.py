"""The table of a sweep's records, and its two files."""

import csv
import io
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..errors import MaterializeError
from ..progress import Progress
from ..storage.files import replace_file
from ..storage.text import json_bytes, read_object
from .digits import distinct_format
from .records import SCHEMA, Record, read_records

_CSV, _JSON = "sweep.csv", "sweep.json"
_COLUMNS = ("step", "name", "status", "delta_kept")


def table(records: list[Record], with_noise: bool = False) -> list[list[Any]]:
    """A header, and a row for each record. The columns of standard errors and counts come after all the metrics."""
    metrics = sorted({name for record in records for name in record.metrics})
    columns = {name: [getattr(record, name) for record in records] for name in _COLUMNS}
    for name in metrics:
        columns[f"metrics/{name}" if name in _COLUMNS else name] = [record.metrics.get(name) for record in records]
    for name in metrics if with_noise else ():
        for kind in ("stderr", "n"):
            cells = [(getattr(record, kind) or {}).get(name) for record in records]
            if any(cell is not None for cell in cells):
                columns.setdefault(f"{name}_{kind}", cells)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def readable(rows: list[list[Any]]) -> list[list[Any]]:
    """Each column of metrics gets the digits that tell its rows apart."""
    columns = []
    for name, *cells in zip(*rows, strict=True):
        show = distinct_format([] if name in _COLUMNS else [cell for cell in cells if isinstance(cell, float)])
        columns.append([name, *(show(cell) if isinstance(cell, float) else cell for cell in cells)])
    return [list(row) for row in zip(*columns, strict=True)]


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _files(records: list[Record]) -> dict[str, bytes]:
    text = io.StringIO()
    csv.writer(text).writerows([map(_as_text, row) for row in table(records, with_noise=True)])
    whole = json_bytes({"schema": SCHEMA, "checkpoints": msgspec.to_builtins(records)})
    return {_CSV: text.getvalue().encode(errors="replace"), _JSON: whole}


def _last_saved(results: Path) -> list[Record] | None:
    with suppress(FileNotFoundError, MaterializeError, msgspec.ValidationError):
        if (stored := read_object(results / _JSON)).get("schema") == SCHEMA:
            return msgspec.convert(stored.get("checkpoints"), list[Record])
    return None


def refuse_foreign_table(results: Path) -> None:
    """In a folder where no sweep has been, files of these names are the user's own."""
    found = [name for name in (_CSV, _JSON) if (results / name).exists()]
    if found and _last_saved(results) is None and not read_records(results):
        raise MaterializeError(f"{results / found[0]} is not a sweep's table", "move it, or choose other --results")


def save_table(results: Path, progress: Progress) -> None:
    """A file that is not as a sweep left it is kept under another name. sweep.json tells what was left."""
    saved = _last_saved(results)
    as_left = {} if saved is None else _files(saved)
    for name, content in _files(read_records(results)).items():
        path = results / name
        if path.exists() and path.read_bytes() not in (as_left.get(name), content):
            kept = path.rename(path.with_stem(f"sweep-edited-{time.time_ns()}"))
            progress.on_warning(f"{path} was changed by another program. That version is kept as {kept.name}")
        replace_file(path, content)
