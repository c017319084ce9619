"""The record of a folder that `Trainer.save_model` wrote. No callback is told of that save."""

import re
from contextlib import suppress

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile, sha256_of
from peft_materialize.common.locations.location import Location, Subfolder

from .record import RECORD

_CHECKPOINT = re.compile(r"checkpoint-\d+")
_SAMPLE = 4096  # bytes


def checkpoint_of_same_weights(location: Location, weights: str) -> Subfolder | None:
    """A checkpoint with a record, inside the folder or beside it, which holds the very same weights file."""
    if _CHECKPOINT.fullmatch(location.label.rpartition("/")[2]):
        return None
    folder, _, leaf = weights.rpartition("/")
    for run in filter(None, (location, location.parent())):
        for name in filter(_CHECKPOINT.fullmatch, reversed(run.subfolders())):
            checkpoint = Subfolder(run, name)
            with suppress(OSError, MaterializeError):  # it is being deleted, or is not ours to read
                theirs = (
                    checkpoint.peek(weights)
                    if RECORD in checkpoint.files and leaf in (checkpoint / folder).files
                    else None
                )
                if theirs and _are_same(location.open(weights), theirs):
                    return checkpoint
    return None


def _are_same(first: InputFile, second: InputFile) -> bool:
    """A look at their ends spares hashing the run's other checkpoints."""
    end = max(0, first.size - _SAMPLE), min(first.size, _SAMPLE)
    if first.size != second.size or first.read(*end) != second.read(*end):
        return False
    first.recall_digest()
    second.recall_digest()
    return sha256_of(first) == sha256_of(second)
