"""The table of a sweep's rows, and its two files. A row is an outcome, as JSON holds it."""

import csv
import io
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import json_bytes, read_object
from peft_materialize.common.progress import Progress

from .digits import distinct_format
from .outcome import SCHEMA, Outcome
from .rows import stored_evaluations

_CSV = "sweep.csv"
_JSON = "sweep.json"
_COLUMNS = ("step", "name", "status", "delta_kept")
Plain = list[dict[str, Any]]


def table(rows: Plain, with_noise: bool = False) -> list[list[Any]]:
    """A header, and a line for each row. The columns of standard errors and counts come after all the metrics."""
    metrics = sorted({name for row in rows for name in row["metrics"]})
    own = [*_COLUMNS, "items"] if any(row["status"] in ("partial", "dropped") for row in rows) else _COLUMNS
    columns = {name: [row.get(name) for row in rows] for name in own}
    for name in metrics:
        columns[f"metrics/{name}" if name in own else name] = [row["metrics"].get(name) for row in rows]
    for name in metrics if with_noise else ():
        for kind in ("stderr", "n"):
            cells = [row.get(kind, {}).get(name) for row in rows]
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


def _files(rows: Plain) -> dict[str, bytes]:
    text = io.StringIO()
    csv.writer(text).writerows([map(_as_text, line) for line in table(rows, with_noise=True)])
    return {_CSV: text.getvalue().encode(errors="replace"), _JSON: json_bytes({"schema": SCHEMA, "checkpoints": rows})}


def _as_left(results: Path) -> dict[str, bytes]:
    """The two files as a sweep last wrote them, which sweep.json tells. Empty if it does not."""
    with suppress(FileNotFoundError, MaterializeError, LookupError, TypeError, AttributeError):
        if (stored := read_object(results / _JSON)).get("schema") == SCHEMA:
            return _files(stored["checkpoints"])
    return {}


def refuse_foreign_table(results: Path) -> None:
    """In a folder where no sweep has been, files of these names are the user's own."""
    found = [name for name in (_CSV, _JSON) if (results / name).exists()]
    if found and not _as_left(results) and not stored_evaluations(results):
        raise MaterializeError(f"{results / found[0]} is not a sweep's table", "move it, or choose other --results")


def save_table(results: Path, rows: list[Outcome], progress: Progress) -> None:
    """Write sweep.csv and sweep.json. A file that is not as a sweep left it is kept under another name."""
    as_left = _as_left(results)
    for name, content in _files(msgspec.to_builtins(rows)).items():
        path = results / name
        if path.exists() and path.read_bytes() not in (as_left.get(name), content):
            kept = path.rename(path.with_stem(f"sweep-edited-{time.time_ns()}"))
            progress.on_warning(f"{path} was changed by another program. That version is kept as {kept.name}")
        replace_file(path, content)
