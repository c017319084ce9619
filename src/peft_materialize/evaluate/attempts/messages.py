"""What a row's failures and findings say."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from .job import RowModel

_TAIL_LINES = 8
_TAIL_BYTES = 8192
_LONGEST_LINE = 300


def last_lines(log: Path) -> list[str]:
    """Return the last lines of a command's log that are not empty."""
    text = ""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    return [line[:_LONGEST_LINE] for line in text.splitlines() if line.strip()][-_TAIL_LINES:]


def kind_of_failure(message: str, row: RowModel) -> str:
    """Return the message without what differs from row to row: the row's name, hashes, times and long numbers."""
    for name in (row.name, row.checkpoint.name):
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", message)
    return re.sub(r"\b[0-9a-f]{8,}\b|\d+([:.-]\d+)+|\d{4,}", "", message)


def with_checkpoints_name(value: Any, row: RowModel) -> Any:
    """Return text or JSON that names the checkpoint itself, and not its secured copy, which is soon gone."""
    if row.source == row.checkpoint.path:
        return value
    if isinstance(value, dict):
        return {key: with_checkpoints_name(item, row) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_checkpoints_name(item, row) for item in value]
    return value.replace(str(row.source.parent), str(row.checkpoint.path.parent)) if isinstance(value, str) else value
