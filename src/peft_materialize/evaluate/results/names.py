"""The names of rows and of metrics."""

import re
from collections.abc import Sequence
from pathlib import Path

from peft_materialize.common.errors import MaterializeError


def parts_of(metric: str) -> list[str]:
    """Split `gsm8k/exact_match,strict-match` into its task, metric and filter."""
    return re.split(r"[/,:|]", metric)


def name_matches(name: str, metric: str) -> bool:
    """Whether the parts of `name` are whole parts of the metric's, in order.

    This is the one rule for the names that users give to `--target`, `--guard`, `--metric` and the directions.
    """
    remaining = iter(parts_of(metric))
    return all(part in remaining for part in parts_of(name))


def short_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Return each folder's name, with as many of its parents' names as tell the folders apart."""
    distinct = list(dict.fromkeys(folders))
    for depth in range(1, max(len(folder.parts) for folder in distinct) + 1):
        names = {folder: "-".join(folder.parts[1:][-depth:]) for folder in distinct}
        if len(set(names.values())) == len(names):
            return names
    raise MaterializeError(f"{', '.join(map(str, distinct))} would get the same name", "rename one of them")


def listed(names: Sequence[str], most: int = 6) -> str:
    """Join names as "a, b and c". Of more than `most`, the rest are counted."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last
