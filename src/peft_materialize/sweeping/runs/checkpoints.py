"""Finding a training run's checkpoints, and choosing among them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import MaterializeError

TRAINER_STATE = "trainer_state.json"
# A run's checkpoints are those of the first pattern that it has, since an epoch is no step.
_NAMES = (
    re.compile(r"(?:checkpoint-|global_step_)([0-9]{1,18})"),  # Trainer, verl
    re.compile(r"step_([0-9]{1,18})"),  # torchtune
    re.compile(r"epoch_([0-9]{1,18})"),
    re.compile(r"([0-9]{1,18})_adapters\.safetensors"),  # MLX-LM
)


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    path: Path  # a folder, or MLX-LM's file

    @property
    def name(self) -> str:
        return self.path.stem


def find_checkpoints(run: Path) -> list[Checkpoint]:
    paths = [path for path in run.glob("*") if path.suffix or path.is_dir()]
    for pattern in _NAMES:
        if found := [Checkpoint(int(match[1]), path) for path in paths if (match := pattern.fullmatch(path.name))]:
            return sorted(found)
    return []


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

    def absent_from(self, checkpoints: Iterable[Checkpoint]) -> list[int]:
        """The steps that were named one by one, and that none of them has."""
        steps = {one.step for one in checkpoints}
        return [wanted.start for wanted in self.steps if len(wanted) == 1 and wanted.start not in steps]


def choose(run: Path, selection: Selection) -> list[Checkpoint]:
    if not run.is_dir():
        raise MaterializeError(f"{run}: no such folder", "pass the training run's output folder")
    if not (found := find_checkpoints(run)):
        raise MaterializeError(
            f"{run} holds no checkpoint-N, global_step_N, step_N, epoch_N or N_adapters.safetensors",
            "pass the folder that holds them",
        )
    steps, absent = [one.step for one in found], selection.absent_from(found)
    if absent or not (chosen := selection.pick(found)):
        raise MaterializeError(
            f"{run} has no step {absent[0]}" if absent else f"no checkpoint of {run} is selected",
            f"its steps are {', '.join(map(str, steps))}",
        )
    return chosen
