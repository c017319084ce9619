"""Finding a training run's checkpoints, choosing among them, and following a run that is still going."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..adapters.files import CONFIG, find_weights
from ..checkpoints.location import LocalFolder
from ..errors import MaterializeError
from ..progress import Progress
from ..storage.digests import LocalFile
from ..storage.files import list_files
from ..storage.text import read_object
from ..tensors.files import read_tensors

_NAME = re.compile(r"(?:checkpoint-|global_step_)([0-9]{1,18})")
_POLL_SECONDS = 0.5
# How long a checkpoint must stay unchanged: with its trainer's word that it is complete, and without.
_QUIET_SECONDS, _QUIET_UNMARKED_SECONDS = 1.0, 15.0


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    path: Path


def find_checkpoints(run: Path) -> list[Checkpoint]:
    matches = [_NAME.fullmatch(path.name) for path in run.glob("*") if path.is_dir()]
    return sorted(Checkpoint(int(match[1]), run / match[0]) for match in matches if match)


def parse_steps(value: Any, flag: str) -> tuple[range, ...]:
    text, ranges = ",".join(map(str, value)) if isinstance(value, list) else str(value), []
    for part in filter(None, text.replace(" ", "").split(",")):
        if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?::([1-9][0-9]*))?)?", part)):
            raise MaterializeError(f"{flag}: cannot read {part!r}", "write it like 100,200,500-900 or 0-9000:1000")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(ranges)


@dataclass(frozen=True)
class Selection:
    """Applied in this order."""

    steps: tuple[range, ...]
    every: int = 1
    last: int | None = None

    def pick(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        chosen = [one for one in checkpoints if not self.steps or any(one.step in steps for steps in self.steps)]
        return chosen[self.every - 1 :: self.every][-(self.last or 0) :]


def choose(run: Path, selection: Selection) -> list[Checkpoint]:
    if not run.is_dir():
        raise MaterializeError(f"{run}: no such folder", "pass the training run's output folder")
    if not (found := find_checkpoints(run)):
        raise MaterializeError(f"{run} holds no checkpoint-N or global_step_N", "pass the folder that holds them")
    steps = [one.step for one in found]
    absent = [wanted.start for wanted in selection.steps if len(wanted) == 1 and wanted.start not in steps]
    if absent or not (chosen := selection.pick(found)):
        raise MaterializeError(
            f"{run} has no step {absent[0]}" if absent else f"no checkpoint of {run} is selected",
            f"its steps are {', '.join(map(str, steps))}",
        )
    return chosen


def _state(checkpoint: Checkpoint) -> list[tuple[str, int, int]] | None:
    try:
        stats = {name: (checkpoint.path / name).stat() for name in list_files(checkpoint.path)}
    except OSError:
        return None
    return [(name, status.st_size, status.st_mtime_ns) for name, status in stats.items()]


def _finished_json(path: Path) -> dict[str, Any] | None:
    """None while the trainer has not written it, or only in part."""
    try:
        return read_object(path)
    except (FileNotFoundError, MaterializeError):
        return None


def _is_readable(checkpoint: Checkpoint) -> bool:
    try:
        if not (found := find_weights(LocalFolder(checkpoint.path))):
            return False
        read_tensors(LocalFile(checkpoint.path.joinpath(*found)))
    except (OSError, MaterializeError):
        return False
    return _finished_json(checkpoint.path / found[0] / CONFIG) is not None


def _is_marked(checkpoint: Checkpoint) -> bool:
    """Trainer writes trainer_state.json last, and verl then names the step in a file of the run."""
    try:
        return int((checkpoint.path.parent / "latest_checkpointed_iteration.txt").read_text()) >= checkpoint.step
    except (OSError, ValueError):
        return _finished_json(checkpoint.path / "trainer_state.json") is not None


def _ends_training(checkpoint: Checkpoint) -> bool:
    total = (_finished_json(checkpoint.path / "trainer_state.json") or {}).get("max_steps")
    return isinstance(total, int) and 0 < total <= checkpoint.step


def watch(run: Path, selection: Selection, idle_timeout: float | None, progress: Progress) -> Iterator[Checkpoint]:
    """Each checkpoint once it is complete, and again if it is rewritten. Ends after Trainer's last step."""
    seen: set[Checkpoint] = set()
    taken: dict[Checkpoint, object] = {}
    states: dict[Checkpoint, tuple[object, float]] = {}
    marks, last_activity = False, time.monotonic()
    while True:
        progress.advance()
        present = find_checkpoints(run)
        seen |= set(present)
        marks = marks or any(map(_is_marked, present))
        timed_out = idle_timeout is not None and time.monotonic() - last_activity > idle_timeout
        waiting = False
        for checkpoint in [one for one in selection.pick(sorted(seen)) if one in present]:
            if (state := _state(checkpoint)) is None or taken.get(checkpoint) == state:
                continue
            if states.get(checkpoint, (None, 0.0))[0] != state:
                states[checkpoint] = state, (last_activity := time.monotonic())
            quiet = time.monotonic() - states[checkpoint][1]
            readable, followed = _is_readable(checkpoint), checkpoint != present[-1]
            if readable and (_is_marked(checkpoint) or (followed and not marks)):
                ready = quiet >= _QUIET_SECONDS
            else:  # a broken one that nobody is writing any more is taken too, and fails with its cause
                abandoned = followed or _is_marked(checkpoint)
                ready = quiet >= _QUIET_UNMARKED_SECONDS and (abandoned or (readable and not marks))
            if ready or (timed_out and readable and not marks and quiet >= _QUIET_SECONDS):
                taken[checkpoint] = state
                yield checkpoint
                last_activity, timed_out = time.monotonic(), False
            elif timed_out and quiet >= _QUIET_SECONDS:
                progress.on_warning(f"{checkpoint.path} is still incomplete, and was not evaluated")
            else:
                waiting = True
        if not waiting and (timed_out or (present and _ends_training(present[-1]))):
            return
        time.sleep(_POLL_SECONDS)
