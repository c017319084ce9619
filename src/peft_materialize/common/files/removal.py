"""Removing many folders of one parent, with one look at that parent for them all."""

import shutil
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from pathlib import Path

from .disk import list_files
from .owners import new_owner
from .staging import stagings_in, tag_of


def _holds_only(folder: Path, names: Collection[str]) -> bool:
    return {*list_files(folder)} <= {*names}


def remove_folders(targets: Mapping[Path, Collection[str]], wanted: Callable[[], Container[str]]) -> list[Path]:
    """Each target comes with the names of our files in it. Returns those that are gone.

    One stays if it holds anything else, if another process is changing it, or if its name is `wanted()` once it has
    stopped looking whole. This is the protocol of `staging`, and a crash is settled as a replacement's is.
    """
    # A folder with a user's file is not even moved aside, where a crash would leave that file hidden.
    candidates = [target for target, names in targets.items() if _holds_only(target, names)]
    if not candidates:
        return []
    owner, parent = new_owner(), candidates[0].parent
    announced = {target: parent / f".materialize-{tag_of(target)}-{owner}.commit" for target in candidates}
    removed = []
    try:
        for staged in announced.values():
            staged.mkdir()
        busy = {found.tag for found in stagings_in(parent) if found.committing and found.owner != owner}
        for target, staged in announced.items():
            with suppress(FileNotFoundError):
                if tag_of(target) not in busy:
                    target.rename(staged / "old")
        in_use = wanted()
        for target, staged in announced.items():
            old = staged / "old"
            if old.exists() and target.name not in in_use and _holds_only(old, targets[target]):
                shutil.rmtree(staged.rename(staged.with_suffix(".build")))
                removed.append(target)
    finally:
        for target, staged in announced.items():
            with suppress(FileNotFoundError):
                (staged / "old").rename(target)
            with suppress(FileNotFoundError):
                staged.rmdir()
    return removed
