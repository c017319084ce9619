"""Rows of earlier sweeps stay in the table, where they could be taken for comparable with the rest, or for current."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ..checkpoints.inventory import find_adapter_file
from ..errors import MaterializeError
from ..manifest import read_manifest
from ..results.records import Record
from ..sources.location import LocalFolder
from ..sources.side_files import holds_weights
from ..storage.digests import was_edited


def mixtures(trained: list[Record], bases: list[Record]) -> list[str]:
    """A warning for each way in which the rows differ, other than by their checkpoints."""
    everyone = trained + bases
    with_scripts = [one for one in everyone if one.scripts and one.command == everyone[0].command]
    traits: list[tuple[str, list[Record], Callable[[Record], object]]] = [
        ("training runs", [one for one in trained if not one.run], lambda record: record.path.parent),
        ("commands", everyone, lambda record: record.command),
        ("versions of the command's scripts", with_scripts, lambda record: record.scripts),
        ("bases or merge options", trained, lambda record: record.setup),
    ]
    return [
        f"the table mixes {what}: {other.name} and {among[0].name} differ"
        for what, among, trait in traits
        if (other := next((record for record in among if trait(record) != trait(among[0])), None))
    ]


def is_base_of(base: Record, trained: Record) -> bool:
    return not (base.origin and trained.origin) or base.origin == trained.origin


def _evaluated_weights(checkpoint: Path, folder: Path) -> dict[Path, str]:
    """The checkpoint's files of weights, with the digests that they had."""
    contents = manifest.contents if (manifest := read_manifest(folder)) else {}
    files = contents.get("model") or (contents.get("adapters") or [{}])[-1]
    weights = {checkpoint / name: digest for name, digest in files.items() if holds_weights(name)}
    if "weights" in files and checkpoint.is_file():
        weights[checkpoint] = files["weights"]
    elif "weights" in files and (found := find_adapter_file(LocalFolder(checkpoint))):
        weights[checkpoint / found.folder.name / str(found.adapter_file)] = files["weights"]
    return weights


def was_saved_again(record: Record, folder: Path) -> bool:
    """Whether its checkpoint now holds other weights. Only files that were written since are read."""
    with suppress(OSError, MaterializeError):  # it is gone, or on another machine
        for path, digest in _evaluated_weights(record.path, folder).items():
            if was_edited(path, digest, since_ns=int(datetime.fromisoformat(record.started).timestamp() * 1e9)):
                return True
    return False
