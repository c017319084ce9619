"""Removes many cache entries at once. It lists their parent folder once, where `publish.withdraw` would for each."""

import shutil
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from pathlib import Path

from .disk import list_files
from .owners import new_owner
from .staging import staging_name, stagings_in, tag_of


def _holds_only(folder: Path, names: Collection[str]) -> bool:
    return set(list_files(folder)) <= set(names)


def remove_folders(targets: Mapping[Path, Collection[str]], wanted: Callable[[], Container[str]]) -> list[Path]:
    """Remove folders that share a parent, and return those that were removed.

    `targets` maps each folder to the names of our files in it. A folder stays if it holds any other file, or if
    another process is changing it. It also stays if its name is in `wanted()`, which is called after the folders have
    been moved aside, so that no new reader can start on one of them.

    This follows the protocol in `staging.py`, so the next process recovers from a crash as it would after `publish`.
    """
    # A folder with a user's file is not even moved aside, where a crash would leave that file hidden.
    candidates = [target for target, names in targets.items() if _holds_only(target, names)]
    if not candidates:
        return []
    owner = new_owner()
    parent = candidates[0].parent
    announced = {target: parent / staging_name(tag_of(target), owner, "commit") for target in candidates}
    removed = []
    try:
        for staged in announced.values():
            staged.mkdir()
        busy = {other.tag for other in stagings_in(parent) if other.committing and other.owner != owner}
        for target, staged in announced.items():
            with suppress(FileNotFoundError):
                if tag_of(target) not in busy:
                    target.rename(staged / "old")
        in_use = wanted()
        for target, staged in announced.items():
            old = staged / "old"
            if old.exists() and target.name not in in_use and _holds_only(old, targets[target]):
                trash = staged.rename(staged.with_suffix(".build"))  # from here on, a crash restores nothing
                shutil.rmtree(trash)
                removed.append(target)
    finally:
        for target, staged in announced.items():
            with suppress(FileNotFoundError):
                (staged / "old").rename(target)
            with suppress(FileNotFoundError):
                staged.rmdir()
    return removed
