"""Saves a user's edited version of an output file before a rebuild replaces or removes it."""

import os
import shutil
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.disk import sync_folder
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.checks.hashes import SET_ASIDE


def is_worth_keeping(changed: Path) -> bool:
    """Return whether a changed file may be someone's work. A shard that cannot be read is only damage."""
    if not changed.is_file():
        return False
    try:
        return changed.suffix != ".safetensors" or bool(read_tensors(LocalFile(changed)))
    except (MaterializeError, FileNotFoundError):  # or another process is replacing the folder
        return False


def set_aside(folder: Path, name: str, scratch: Path) -> Path:
    """Copy a file of the folder into `set-aside/<start of its sha256>/`, and return the copy's path.

    The copy is first written to the path `scratch`, so that it appears whole. The same content is kept only once.
    """
    kept = folder / SET_ASIDE / LocalFile(folder / name).hash()[:12] / name
    kept.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(shutil.copyfile(folder / name, scratch), kept)
    with kept.open("rb") as file:
        os.fsync(file.fileno())
    sync_folder(kept.parent)
    return kept
