"""Finds the folders that belong to a checkpoint, beyond the one that holds its weights."""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile, sha256_of
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.merge.inputs.adapters.record import RECORD
from peft_materialize.merge.inputs.base import CONFIG, holds_model
from peft_materialize.merge.inputs.inventory import Inventory
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, TRAINER_ARGUMENTS, Role
from peft_materialize.merge.inputs.trainers import ADAPTER_PLACES, MODEL_PLACES, SHARD_PLACES, TRAINERS, step_of

# A trainer writes one of these into each checkpoint that it saves, and the folder above is then its output folder.
_CHECKPOINT_MARKS = {TRAINER_ARGUMENTS, "trainer_state.json", "args.json"}
_SAME_IN_ONE_RUN = ("peft_type", "r", "lora_alpha", "base_model_name_or_path")
_TRAINERS_CHECKPOINT = re.compile(r"checkpoint-\d+")
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Surroundings:
    """The folders of one checkpoint. The listings of each leave out what --ignore-file matches."""

    root: Subfolder  # the checkpoint's own folder, also where the user named a folder inside it
    weights_folder: Subfolder
    side_folders: tuple[Subfolder, ...]  # hold its tokenizer and settings. A later one's file wins
    outer_folders: tuple[Subfolder, ...]  # more of those, which lie outside the folder that the user named
    above: Subfolder | None  # the folder that holds `root`
    is_step: bool  # whether `root` is named after a step, as checkpoint-500 is
    # Whether a trainer's files show that `above` is this run's output folder, and whether they lie in `above` itself.
    is_in_run: bool
    run_is_marked: bool

    @property
    def run(self) -> Subfolder | None:
        """The run's output folder, if it is known."""
        return self.above if self.is_in_run else None

    @property
    def own_folders(self) -> list[Subfolder]:
        """Each folder of the checkpoint once, with the one whose files win last."""
        folders = [self.root, *self.outer_folders, self.weights_folder, *self.side_folders]
        by_label = {folder.label: folder for folder in reversed(folders)}
        return list(reversed(by_label.values()))


def ignoring(patterns: Sequence[str], location: Location) -> Callable[[str], bool] | None:
    """Return the test for --ignore-file. A pattern matches a bare name, a path in the checkpoint, or a whole path."""
    if not patterns:
        return None
    relative = [pattern.removeprefix("./").rstrip("/") for pattern in patterns]
    whole = [os.path.realpath(pattern) for pattern in patterns if "/" in pattern.rstrip("/")]

    def is_ignored(label: str) -> bool:
        names = (label.rpartition("/")[2], os.path.relpath(f"/{label}", f"/{location.label}"))
        if any(_matches(name, pattern) for name in names for pattern in relative):
            return True
        return any(_matches(label, pattern) for pattern in whole)

    return is_ignored


def _matches(name: str, pattern: str) -> bool:
    """A name that has brackets in it matches itself too."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def surroundings_of(inventory: Inventory, is_ignored: Callable[[str], bool] | None) -> Surroundings:
    """Work out the checkpoint's folders from where its weights were found."""
    root_location, outer_folders = _checkpoint_around(inventory)
    root = Subfolder(root_location, "", is_ignored)
    weights_folder = inventory.folder.hiding(is_ignored)
    parent = root_location.parent()
    above = Subfolder(parent, "", is_ignored) if parent else None
    is_step = step_of(_name_of(root_location)) is not None
    is_in_run = False
    run_is_marked = False
    if above and is_step and not _is_of_another_run(above, weights_folder):
        run_is_marked = _is_marked_as_run(above)
        is_in_run = run_is_marked or bool(_CHECKPOINT_MARKS.intersection(root.files))
    return Surroundings(
        root=root,
        weights_folder=weights_folder,
        side_folders=tuple(folder.hiding(is_ignored) for folder in inventory.side_folders),
        outer_folders=tuple(folder.hiding(is_ignored) for folder in outer_folders),
        above=above,
        is_step=is_step,
        is_in_run=is_in_run,
        run_is_marked=run_is_marked,
    )


def settings_folder_of_run(surroundings: Surroundings) -> Subfolder | None:
    """Return the run's folder, for reading its settings.

    A config.json there is that of the model in training only if the run's adapter config lies beside it. Otherwise it
    may be a merged model's, or the user's own, and is hidden.
    """
    run = surroundings.run
    if run is None or (ADAPTER_CONFIG in run.files and not holds_model(run.location)):
        return run
    is_ignored = run.is_hidden
    return run.hiding(lambda label: label == f"{run.label}/{CONFIG}" or bool(is_ignored and is_ignored(label)))


def _name_of(location: Location) -> str:
    return location.label.rpartition("/")[2]


def _checkpoint_around(inventory: Inventory) -> tuple[Location, list[Subfolder]]:
    """Return the checkpoint's own folder and its side folders, for a user who named a folder inside it."""
    if inventory.shards:
        places = SHARD_PLACES
    elif inventory.adapter_file:
        places = ADAPTER_PLACES
    else:
        places = MODEL_PLACES
    depth_inside = len([part for part in inventory.folder.name.split("/") if part])
    for place in sorted(filter(None, places), key=len, reverse=True):
        levels = place.count("/") + 1 - depth_inside
        if levels <= 0 or not inventory.folder.label.endswith(f"/{place}"):
            continue
        root = _ancestor(inventory.location, levels)
        # A place such as "model" could be any folder of the user's, so it counts only inside a step's folder.
        if root and ("/" in place or "lora" in place or step_of(_name_of(root)) is not None):
            return root, [Subfolder(root, side) for side in places[place]]
    location = inventory.location
    if step_of(_name_of(location)) is None and not _CHECKPOINT_MARKS.intersection(location.names()):
        parent = location.parent()
        if parent and step_of(_name_of(parent)) is not None:
            return parent, [Subfolder(parent)]
    return location, []


def _ancestor(location: Location | None, levels: int) -> Location | None:
    for _ in range(levels):
        location = location and location.parent()
    return location


def _is_marked_as_run(folder: Subfolder) -> bool:
    """Return whether a trainer has written its state, its adapter's config or its own settings into the folder."""
    if ADAPTER_CONFIG in folder.files or _CHECKPOINT_MARKS.intersection(folder.files):
        return True
    for trainer in TRAINERS:
        settings = [name for name in folder.files if name != CONFIG and trainer.role_of(name) == Role.RUN_SETTINGS]
        if settings and trainer.detect(folder):
            return True
    return False


def _is_of_another_run(run: Subfolder, checkpoint: Subfolder) -> bool:
    """An output folder may have been used again. Its adapter config then contradicts the checkpoint's."""
    theirs = _adapter_config_in(run)
    ours = _adapter_config_in(checkpoint) if theirs else {}
    return any(ours.get(name) and theirs.get(name) and ours[name] != theirs[name] for name in _SAME_IN_ONE_RUN)


def _adapter_config_in(folder: Subfolder) -> dict[str, Any]:
    with suppress(OSError, MaterializeError):
        if ADAPTER_CONFIG in folder.files:
            return folder.open(ADAPTER_CONFIG).read_object()
    return {}


def checkpoint_with_same_weights(inventory: Inventory) -> Subfolder | None:
    """Find the record of a folder that `Trainer.save_model` wrote. No callback is told of that save.

    Return a checkpoint with a record, inside the folder or beside it, that holds the very same weights file.
    """
    location = inventory.location
    if inventory.adapter_file is None or _TRAINERS_CHECKPOINT.fullmatch(_name_of(location)):
        return None
    for run in filter(None, (location, location.parent())):
        for name in filter(_TRAINERS_CHECKPOINT.fullmatch, reversed(run.subfolders())):
            checkpoint = Subfolder(run, name)
            with suppress(OSError, MaterializeError):  # it is being deleted, or is not ours to read
                if RECORD not in checkpoint.files:
                    continue
                theirs = (checkpoint / inventory.folder.name).peek(inventory.adapter_file)
                if theirs and are_same_file(inventory.folder.open(inventory.adapter_file), theirs):
                    return checkpoint
    return None


def are_same_file(first: InputFile, second: InputFile | None) -> bool:
    """Return whether two files have the same bytes. A look at their ends usually spares hashing them."""
    if second is None or first.size != second.size:
        return False
    count = min(first.size, _SAMPLE_BYTES)
    if first.read(first.size - count, count) != second.read(second.size - count, count):
        return False
    first.recall_digest()
    second.recall_digest()
    return sha256_of(first) == sha256_of(second)


def refuse_ignored_weights(weights_files: dict[str, InputFile], surroundings: Surroundings) -> None:
    """Refuse an --ignore-file that matches the very weights which are to be merged."""
    is_ignored = surroundings.root.is_hidden
    for file in weights_files.values():
        if is_ignored and is_ignored(file.label):
            raise MaterializeError(f"--ignore-file matches {file.label}, which holds the weights", "narrow the pattern")
