"""The names of rows."""

from collections.abc import Sequence
from pathlib import Path

from peft_materialize.common.errors import MaterializeError


def short_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Each folder's name, with as many of its parents' as tell them apart."""
    distinct = list(dict.fromkeys(folders))
    for depth in range(1, max(len(folder.parts) for folder in distinct) + 1):
        names = {folder: "-".join(folder.parts[1:][-depth:]) for folder in distinct}
        if len(set(names.values())) == len(names):
            return names
    raise MaterializeError(f"{', '.join(map(str, distinct))} would get the same name", "rename one of them")


def listed(names: Sequence[str], most: int = 6) -> str:
    *first, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last
