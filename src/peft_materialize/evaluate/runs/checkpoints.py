"""Finding a training run's checkpoints, and choosing among them. A name gives the step, and the content the rest."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.locations.location import Subfolder, natural_order
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.names import short_names
from peft_materialize.merge.inputs.inventory import kind_of
from peft_materialize.merge.inputs.sharded import refuse_megatron
from peft_materialize.merge.inputs.trainers import STEP_NAMES, TRAINERS, listed_steps, step_of

TRAINER_STATE = "trainer_state.json"
_RUN_FOLDERS = ("", *(name for trainer in TRAINERS for name in trainer.run_folders))
_WILDCARD = re.compile(r"[*?\[]")
_WEIGHTS_FILE = ".safetensors"


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    name: str
    path: Place  # a folder, or MLX-LM's file
    run: Place = field(compare=False)  # as --checkpoints names it
    inside: str = field(default="", compare=False)  # the end of `path` that a glob names below the step's own folder

    @property
    def folder(self) -> Place:
        """The step's own, which its trainer writes and deletes as one."""
        folder = self.path
        for _ in filter(None, self.inside.split("/")):
            folder = folder.parent
        return folder


def split_glob(run: Place) -> tuple[Place, list[str]]:
    """The folder before the first wildcard, and the parts from there on. A folder that exists is no glob."""
    parts: list[str] = []
    while _WILDCARD.search(str(run)) and run.parent != run and not (isinstance(run, Path) and run.exists()):
        run, parts = run.parent, [run.name, *parts]
    return run, parts


def _entries(folder: Subfolder) -> list[str]:
    try:
        return [*folder.folders, *(name for name in folder.files if name.endswith(_WEIGHTS_FILE))]
    except (FileNotFoundError, PermissionError):  # it is being deleted, or is not ours
        return []


def _holds_weights(folder: Subfolder) -> bool:
    """One that cannot be read counts, and its row then names the cause."""
    try:
        return folder.name.endswith(_WEIGHTS_FILE) or kind_of(folder.as_location()) is not None
    except (Cancelled, EnvironmentFailure):
        raise
    except (OSError, MaterializeError):
        return True


def checkpoint_at(run: Place, relative: str, step: int | None = None) -> Checkpoint:
    """`relative` is its path below the run's folder. `step` is for one whose name has no number."""
    top, patterns = split_glob(run)
    parts = relative.split("/")
    chosen = [at for at, pattern in enumerate(patterns) if _WILDCARD.search(pattern)] or [len(parts) - 1]
    own = [parts[at] for at in chosen]
    steps = [found for part in own if (found := step_of(part)) is not None]
    steps = steps or [int(digits) for part in own for digits in re.findall(r"[0-9]{1,18}", part)] or [step or 0]
    name = "--".join(own).removesuffix(_WEIGHTS_FILE)
    return Checkpoint(steps[-1], name, top / relative, run, "/".join(parts[chosen[-1] + 1 :]))


def _by_name(run: Place, root: Subfolder) -> list[Checkpoint]:
    """Those of the first pattern that the run has, since an epoch is no step."""
    listed = listed_steps(root)
    for holder in _RUN_FOLDERS:
        entries = _entries(root / holder)
        matches = ([name for name in entries if pattern.fullmatch(name)] for pattern in STEP_NAMES)
        if names := [name for name in entries if name in listed] or next(filter(None, matches), []):
            return [checkpoint_at(run, f"{holder}/{name}".lstrip("/"), listed.get(name)) for name in names]
    return []


def _matches(folder: Subfolder, patterns: list[str]) -> Iterator[Subfolder]:
    if not patterns:
        yield folder
        return
    for name in sorted(_entries(folder), key=natural_order):
        if fnmatch.fnmatchcase(name, patterns[0]) and (name[0] != "." or patterns[0][0] == "."):
            yield from _matches(folder / name, patterns[1:])


def _without_links(found: list[Checkpoint]) -> list[Checkpoint]:
    """Such as LATEST, which stands for another of them."""
    distinct: dict[str, Checkpoint] = {}
    for one in sorted(found, key=lambda one: (isinstance(one.folder, Path) and one.folder.is_symlink(), one.step < 0)):
        distinct.setdefault(os.path.realpath(one.path) if isinstance(one.path, Path) else str(one.path), one)
    return list(distinct.values())


def _by_glob(run: Place, root: Subfolder, patterns: list[str]) -> list[Checkpoint]:
    """One with no number, such as `final`, comes after the last step."""
    found = []
    for match in _matches(root, patterns):
        one = checkpoint_at(run, match.name, -1)
        if step_of(one.folder.name) is not None or _holds_weights(match):
            found.append(one)
    found = _without_links(found)
    after = max((one.step for one in found), default=-1) + 1
    unnumbered = enumerate((one for one in found if one.step < 0), after)
    return [one for one in found if one.step >= 0] + [replace(one, step=step) for step, one in unnumbered]


def find_checkpoints(run: Place, progress: Progress | None = None) -> list[Checkpoint]:
    """`run` is a run's folder, or a glob that names the checkpoints itself."""
    top, patterns = split_glob(run)
    root = Subfolder(folder_at(top, progress or Progress()))
    return sorted(_by_glob(run, root, patterns) if patterns else _by_name(run, root))


def run_folder(run: Place) -> Place:
    return run


def parse_steps(value: Any, flag: str) -> tuple[range, ...]:
    if isinstance(value, range):
        return (value,)
    text, ranges = ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value), []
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


def _none_found(run: Place) -> MaterializeError:
    top, patterns = split_glob(run)
    root = Subfolder(folder_at(top, Progress()))
    if not (top.is_dir() if isinstance(top, Path) else root.files or root.folders):
        return MaterializeError(f"{top}: no such folder", "pass the training run's output folder")
    if patterns:
        return MaterializeError(f"{run} matches no checkpoint", "check the pattern, and put it in quotes")
    refuse_megatron(root)
    if listed := list(listed_steps(root)):
        hint = f"download each into a folder of its name there, as {run}/{listed[-1]}, with tinker checkpoint download"
        return MaterializeError(f"{run} only lists checkpoints that lie with Tinker", hint)
    return MaterializeError(
        f"{run} holds no checkpoint-N, global_step_N, step_N, epoch_N or the like",
        f"pass the folder that holds them, or name them with a glob, such as '{run}/*/policy'",
    )


def choose(run: Place, selection: Selection) -> list[Checkpoint]:
    if not (found := find_checkpoints(run)):
        raise _none_found(run)
    steps, absent = [one.step for one in found], selection.absent_from(found)
    if absent or not (chosen := selection.pick(found)):
        raise MaterializeError(
            f"{run} has no step {absent[0]}" if absent else f"no checkpoint of {run} is selected",
            f"its steps are {', '.join(map(str, steps))}",
        )
    return chosen


def local_folders(runs: Iterable[Place]) -> list[Path]:
    """Of each run on this machine, the folder that holds all its checkpoints."""
    return [top for run in runs if isinstance(top := split_glob(run)[0], Path)]


def belongs_to(path: Place, run: Place) -> bool:
    """Whether a checkpoint at this path would be one of the run's. It need not exist."""
    top, patterns = split_glob(run)
    if not patterns:
        return any(path.parent == run / holder for holder in _RUN_FOLDERS)
    parts = str(path).removeprefix(f"{top}/").split("/")
    return len(parts) == len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))


def checkpoint_of(run: Place, path: Place) -> Checkpoint:
    """The one at a path that `belongs_to` the run."""
    return checkpoint_at(run, str(path).removeprefix(f"{split_glob(run)[0]}/"))


def run_names(runs: Sequence[Place]) -> dict[Place, str]:
    """For the names of rows. A glob is named after the folder that it starts in."""
    as_paths = {run: Path("/", str(split_glob(run)[0]).rpartition("://")[2]) for run in runs}
    if len(set(as_paths.values())) < len(as_paths):  # two globs in one folder
        as_paths = {run: Path("/", _WILDCARD.sub("", str(run)).rpartition("://")[2]) for run in runs}
    names = short_names(list(as_paths.values()))
    return {run: names[path] for run, path in as_paths.items()}
