"""Each checkpoint's durable outcome."""

import glob
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from ..errors import MaterializeError, library_errors
from ..storage.files import replace_file
from ..storage.text import json_bytes, read_object
from .directions import Directions, read_directions
from .readers.metrics import read_scores

SCHEMA = "materialize_sweep_v1"
OUTCOME, LOG = "outcome.json", "command.log"
BASE = "base"
_PREVIOUS = ".previous"


class Record(Struct, kw_only=True, tag_field="schema", tag=SCHEMA):
    """outcome.json"""

    name: str
    step: int
    run: str | UnsetType = UNSET  # with several --checkpoints
    scale: float | UnsetType = UNSET  # with --scales
    checkpoint: str
    moved_to: str | UnsetType = UNSET  # where a later sweep found the same checkpoint
    command: list[str]
    status: Literal["running", "ok", "failed", "skipped", "interrupted"] = "running"
    key: str | None = None
    exit_code: int | None = None
    error: str | None = None
    delta_kept: float | None = None
    metrics: dict[str, int | float] = {}
    stderr: dict[str, float] | UnsetType = UNSET  # of the metrics that have one
    n: dict[str, int] | UnsetType = UNSET  # their sample counts
    lower_is_better: list[str] = []
    higher_is_better: list[str] | UnsetType = UNSET
    host: str
    started: str
    unfreed: str | None = None  # the key of a cache entry that a sweep built for it, and has yet to free
    verified: str | None = None  # the digest of the logit check that it passed
    warnings: list[str] = []
    identity: str | UnsetType = UNSET  # with the command, it decides whether the evaluation is done
    setup: str | UnsetType = UNSET  # the digest of the base and the merge options
    origin: str | UnsetType = UNSET  # the same without the scale, so that the base's row shares it
    scripts: dict[str, str] | UnsetType = UNSET  # the digests of those that the command names
    finished: str | UnsetType = UNSET
    seconds: float | UnsetType = UNSET
    resumed: bool | UnsetType = UNSET

    @property
    def path(self) -> Path:
        """Where its checkpoint was last seen."""
        return Path(self.moved_to or self.checkpoint)

    @property
    def series(self) -> str:
        """The line of a chart that it lies on. Empty for a sweep of one run at one scale."""
        return (self.run or "") + ("" if self.scale is UNSET else f"@{self.scale:.15g}")


def read_record(folder: Path) -> Record | None:
    """None if no sweep wrote the folder's outcome.json, or if it has none."""
    hint = "delete that folder to evaluate its checkpoint again"
    try:
        stored = read_object(folder / OUTCOME)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except MaterializeError as error:
        raise MaterializeError(error.message, hint) from error
    with library_errors(f"{folder / OUTCOME} is damaged", hint):
        return msgspec.convert(stored, Record) if stored.get("schema") == SCHEMA else None


def write_record(folder: Path, record: Record) -> None:
    replace_file(folder / OUTCOME, json_bytes(msgspec.to_builtins(record)))


def set_aside(folder: Path) -> None:
    """An attempt's files move to where its scores cannot be taken for the next one's."""
    (folder.parent / _PREVIOUS).mkdir(exist_ok=True)
    folder.rename(folder.parent / _PREVIOUS / f"{folder.name}-{time.time_ns()}")


def restore(folder: Path, fits: Callable[[Record], bool]) -> Record | None:
    """Bring back the latest attempt that was set aside and fits, in place of the present one."""
    for old in sorted((folder.parent / _PREVIOUS).glob(f"{glob.escape(folder.name)}-*"), reverse=True):
        if (record := read_record(old)) and record.name == folder.name and fits(record):
            set_aside(folder)
            old.rename(folder)
            return record
    return None


def with_noise(record: Record, folder: Path) -> Record:
    """An older release kept no standard errors, but the command's own files may still hold them."""
    if record.stderr is not UNSET or record.status != "ok":
        return record
    found = read_scores(folder).for_record()
    unread = [name for name in record.lower_is_better if name not in found["metrics"]]
    agreeing = {name for name, value in found["metrics"].items() if record.metrics.get(name, value) == value}
    return replace(
        record,
        metrics=found["metrics"] | record.metrics,
        stderr={name: error for name, error in found["stderr"].items() if name in agreeing},
        n={name: count for name, count in found["n"].items() if name in agreeing},
        lower_is_better=found["lower_is_better"] + unread,
        higher_is_better=found["higher_is_better"],
    )


def records_by_folder(results: Path) -> dict[Path, Record]:
    """The base, then by run and step. Those of earlier sweeps, and of checkpoints since deleted, are among them."""
    stated, by_name = read_directions(results), {}
    for folder in sorted(filter(Path.is_dir, results.glob("*"))):
        # A folder that the user has copied or renamed counts only while none has the row's own name.
        if (record := read_record(folder)) and (record.name not in by_name or record.name == folder.name):
            by_name[record.name] = folder, with_directions(record, stated)
    return dict(sorted(by_name.values(), key=lambda pair: _place(pair[1])))


def _place(record: Record) -> tuple[bool, str, int, float, str]:
    return record.name != BASE, record.run or "", record.step, record.scale or 0, record.name


def read_records(results: Path) -> list[Record]:
    return list(records_by_folder(results).values())


def with_directions(record: Record, stated: Directions) -> Record:
    said = {name: lower for name in record.metrics if (lower := stated.is_lower(name)) is not None}
    if not said:
        return record
    known = dict.fromkeys(record.higher_is_better or (), False) | dict.fromkeys(record.lower_is_better, True) | said
    return replace(
        record,
        lower_is_better=[name for name, lower in known.items() if lower],
        higher_is_better=[name for name, lower in known.items() if not lower],
    )
