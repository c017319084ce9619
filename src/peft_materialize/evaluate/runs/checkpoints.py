"""Finding a training run's checkpoints, and choosing among them. A name gives the step, and the content the rest."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.locations.location import Subfolder, natural_order
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.names import listed as listed_names
from peft_materialize.evaluate.results.names import short_names
from peft_materialize.merge.inputs.inventory import kind_of
from peft_materialize.merge.inputs.sharded import refuse_megatron
from peft_materialize.merge.inputs.trainers import RUN_FOLDERS, STEP_NAMES, listed_steps, step_of

TRAINER_STATE = "trainer_state.json"
_RUN_FOLDERS = ("", *RUN_FOLDERS)
_WILDCARD = re.compile(r"[*?\[]")
_WEIGHTS_FILE = ".safetensors"
_NAMED_STEP = re.compile(r"(?i:step|iter(?:ation)?|ckpt|checkpoint)s?[-_=]?([0-9]{1,18})")
_WHOLE_NUMBER = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]{1,18}(?!\.?[0-9])")  # and so no part of a loss such as 0.52
_UNFINISHED = re.compile(r"^\.|(?<![a-z])te?mp(?![a-z])")
_DEEPSPEED_STATE = re.compile(r"global_step\d+")
_RUN_DEPTH = 2  # ms-swift's default is output/MODEL/vN-DATE


@dataclass(frozen=True, order=True)
class Checkpoint:
    """Where one step of a run is saved."""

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


def _number_in(name: str) -> int | None:
    """Return the step in a name that no trainer is known to give: the number after a word for it, or else the last."""
    numbers = _NAMED_STEP.findall(name) or _WHOLE_NUMBER.findall(name)
    return int(numbers[-1]) if numbers else None


def checkpoint_at(run: Place, relative: str, step: int | None = None) -> Checkpoint:
    """`relative` is its path below the run's folder. `step` is for one whose name has no number."""
    top, patterns = split_glob(run)
    parts = relative.split("/")
    places = [place for place, pattern in enumerate(patterns) if _WILDCARD.search(pattern)] or [len(parts) - 1]
    own = [parts[place] for place in places]
    steps = [found for found in map(step_of, own) if found is not None]
    steps = steps or [found for found in map(_number_in, own) if found is not None] or [step or 0]
    name = "--".join(own).removesuffix(_WEIGHTS_FILE)
    return Checkpoint(steps[-1], name, top / relative, run, "/".join(parts[places[-1] + 1 :]))


def _shape(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _names_of_trainers(root: Subfolder, listed: Collection[str] = ()) -> list[str]:
    """Return the checkpoints that a known trainer has named. The first pattern counts, since an epoch is no step."""
    for holder in _RUN_FOLDERS:
        entries = _entries(root / holder)
        matches = ([name for name in entries if pattern.fullmatch(name)] for pattern in STEP_NAMES)
        names = [name for name in entries if name in listed] or next(filter(None, matches), [])
        if names:
            # A pattern may ask for a number of digits that only some of the steps have.
            shapes = set(map(_shape, names))
            alike = [name for name in set(entries) - set(names) if _shape(name) in shapes]
            names += [name for name in alike if _holds_weights(root / holder / name)]
            return [f"{holder}/{name}".lstrip("/") for name in names]
    return []


def _is_checkpoint(folder: Subfolder) -> bool:
    """Whether a numbered folder holds weights, and is no run. DeepSpeed keeps a global_stepN inside a checkpoint."""
    if any(not _DEEPSPEED_STATE.fullmatch(name) for name in _names_of_trainers(folder)):
        return False
    try:
        refuse_megatron(folder)
    except MaterializeError:
        return False
    return _holds_weights(folder)


def _by_name(run: Place, root: Subfolder) -> list[Checkpoint]:
    """Return those that a known trainer has named, or else every numbered folder that holds weights."""
    listed = listed_steps(root)
    if names := _names_of_trainers(root, listed):
        return [checkpoint_at(run, name, listed.get(name.rpartition("/")[2])) for name in names]
    for holder in _RUN_FOLDERS:
        numbered = [name for name in _entries(root / holder) if _number_in(name) is not None]
        names = [name for name in numbered if not _UNFINISHED.search(name) and not name.endswith(_WEIGHTS_FILE)]
        found = [
            checkpoint_at(run, f"{holder}/{name}".lstrip("/")) for name in names if _is_checkpoint(root / holder / name)
        ]
        if found:
            return _without_links(found)
    return []


def _matches(folder: Subfolder, patterns: list[str]) -> Iterator[Subfolder]:
    if not patterns:
        yield folder
        return
    for name in sorted(_entries(folder), key=natural_order):
        if fnmatch.fnmatchcase(name, patterns[0]) and (name[0] != "." or patterns[0][0] == "."):
            yield from _matches(folder / name, patterns[1:])


def _without_links(found: list[Checkpoint]) -> list[Checkpoint]:
    """Leave out a link, such as LATEST, that stands for another of them."""

    def is_second_name(checkpoint: Checkpoint) -> tuple[bool, bool]:
        return isinstance(checkpoint.folder, Path) and checkpoint.folder.is_symlink(), checkpoint.step < 0

    distinct: dict[str, Checkpoint] = {}
    for checkpoint in sorted(found, key=is_second_name):
        path = checkpoint.path
        distinct.setdefault(os.path.realpath(path) if isinstance(path, Path) else str(path), checkpoint)
    return list(distinct.values())


def _by_glob(run: Place, root: Subfolder, patterns: list[str]) -> list[Checkpoint]:
    """Return the glob's matches. One with no number, such as `final`, comes after the last step."""
    found = []
    for match in _matches(root, patterns):
        checkpoint = checkpoint_at(run, match.name, -1)
        if step_of(checkpoint.folder.name) is not None or _holds_weights(match):
            found.append(checkpoint)
    found = _without_links(found)
    numbered = [checkpoint for checkpoint in found if checkpoint.step >= 0]
    unnumbered = [checkpoint for checkpoint in found if checkpoint.step < 0]
    after = max((checkpoint.step for checkpoint in numbered), default=-1) + 1
    return numbered + [replace(checkpoint, step=step) for step, checkpoint in enumerate(unnumbered, after)]


def find_checkpoints(run: Place, progress: Progress | None = None) -> list[Checkpoint]:
    """`run` is a run's folder, or a glob that names the checkpoints itself."""
    top, patterns = split_glob(run)
    root = Subfolder(folder_at(top, progress or Progress()))
    return sorted(_by_glob(run, root, patterns) if patterns else _by_name(run, root))


def _runs_below(folder: Place, depth: int) -> list[Place]:
    runs = []
    for name in sorted(_entries(Subfolder(folder_at(folder, Progress()))), key=natural_order):
        if (
            name.startswith(".")
            or name.endswith(_WEIGHTS_FILE)
            or (_WILDCARD.search(name) and not isinstance(folder, Path))
        ):
            continue
        if any(
            _holds_weights(Subfolder(folder_at(found.path, Progress()))) for found in find_checkpoints(folder / name)
        ):
            runs.append(folder / name)
        elif depth > 1:
            runs += _runs_below(folder / name, depth - 1)
    return runs


def run_folder(given: Place) -> Place:
    """Return the run that --checkpoints names. For a folder of runs, such as ms-swift's, that is the only one."""
    if split_glob(given)[1] or find_checkpoints(given):
        return given
    runs = _runs_below(given, _RUN_DEPTH)
    if len(runs) > 1:
        names = listed_names([str(run).removeprefix(f"{given}/") for run in runs], 12)
        raise MaterializeError(
            f"{given} holds {len(runs)} runs: {names}",
            f"pass one, as in --checkpoints {runs[-1]}, or repeat that for each",
        )
    return runs[0] if runs else given


def parse_steps(value: Any, flag: str) -> tuple[range, ...]:
    """Parse steps and ranges, such as 100,500-900,0-9000:1000."""
    if isinstance(value, range):
        return (value,)
    text, ranges = ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value), []
    for part in filter(None, text.replace(" ", "").split(",")):
        if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?::([1-9][0-9]*))?)?", part)):
            raise MaterializeError(f"{flag}: cannot read {part!r}", "write it like 100,200,500-900 or 0-9000:1000")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(ranges)


@dataclass(frozen=True)
class StepSelection:
    """Which of a run's checkpoints are swept. The fields are applied in this order."""

    steps: tuple[range, ...]
    every: int = 1
    last: int | None = None

    def has_step(self, step: int) -> bool:
        """Whether --steps allows this step."""
        return not self.steps or any(step in steps for steps in self.steps)

    def pick(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Return the selected ones of a run's sorted checkpoints."""
        chosen = [checkpoint for checkpoint in checkpoints if self.has_step(checkpoint.step)]
        return chosen[self.every - 1 :: self.every][-(self.last or 0) :]

    def absent_from(self, checkpoints: Iterable[Checkpoint]) -> list[int]:
        """The steps that were named one by one, and that none of them has."""
        steps = {checkpoint.step for checkpoint in checkpoints}
        return [wanted.start for wanted in self.steps if len(wanted) == 1 and wanted.start not in steps]


def _none_found(run: Place) -> MaterializeError:
    top, patterns = split_glob(run)
    root = Subfolder(folder_at(top, Progress()))
    if not (top.is_dir() if isinstance(top, Path) else root.files or root.folders):
        return MaterializeError(f"{top}: no such folder", "pass the training run's output folder")
    if patterns:
        return MaterializeError(f"{run} matches no checkpoint", "check the pattern, and put it in quotes")
    refuse_megatron(root)
    if (inner := run_folder(run)) != run:  # it has appeared since --watch began
        return MaterializeError(f"{run} holds no checkpoint of its own", f"pass the run inside it, {inner}")
    if _holds_weights(root):
        hint = f"pass the folder above it, or name it with a glob, as in --checkpoints '{run}*'"
        return MaterializeError(f"{run} is one checkpoint or model, and not a run", hint)
    if listed := list(listed_steps(root)):
        hint = f"download each into a folder of its name there, as {run}/{listed[-1]}, with tinker checkpoint download"
        return MaterializeError(f"{run} only lists checkpoints that lie with Tinker", hint)
    return MaterializeError(
        f"{run} holds no checkpoint-N, or other numbered folder with weights",
        f"pass the folder that holds them, or name them with a glob, such as '{run}/*/policy'",
    )


def choose(run: Place, selection: StepSelection) -> list[Checkpoint]:
    """Return the selected checkpoints. It is an error if there are none, or if a named step is absent."""
    found = find_checkpoints(run)
    if not found:
        raise _none_found(run)
    steps = [checkpoint.step for checkpoint in found]
    absent = selection.absent_from(found)
    chosen = selection.pick(found)
    if absent or not chosen:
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
