"""Finds where a checkpoint's weights are. Names choose where to look, and tensors decide what is found there."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Tensors

from .base import CONFIG, ENTRY_POINTS, holds_model, is_built_with_lora
from .named_adapters import choose_adapter, named_adapters
from .sharded import (
    LATEST,
    GatheredState,
    Shards,
    ZeroShards,
    holds_zero,
    is_adapter_state,
    refuse_megatron,
    shards_in,
    zero_folder,
)
from .trainers import ADAPTER_PLACES, ADAPTER_WEIGHTS, MODEL_PLACES, SHARD_PLACES
from .trainers.trainer import Places


@dataclass(frozen=True)
class Inventory:
    """Where a checkpoint keeps its weights and its other files."""

    location: Location  # the folder that the user named
    folder: Subfolder  # holds the weights
    side_folders: list[Subfolder]  # hold the config, the tokenizer and the run's settings. A later one's file wins
    adapter_file: str | None = None  # in `folder`
    shards: Shards | None = None  # with neither of these two, `folder` is a transformers folder
    adapter_name: str | None = None  # where the checkpoint has named adapters


def kind_of(location: Location, adapter_name: str | None = None) -> Literal["adapter", "model"] | None:
    """Say what a folder holds. An adapter comes first, since a model beside one is the frozen base or a merged copy."""
    if find_adapter(location, adapter_name):
        return "adapter"
    return "model" if find_model(location) else None


def find_adapter(location: Location, name: str | None = None) -> Inventory | None:
    """Find an adapter's own file, or else a state dict that has PEFT's keys. `name` is --adapter-name."""
    found = find_adapter_file(location, name)
    if found:
        return _from_zero_if_empty(found)
    gathered = _find_gathered(location)
    try:
        sharded = _find_shards(location)
        if sharded and sharded.shards and sharded.shards.holds_adapter():
            return sharded
    except MaterializeError as error:
        if not gathered or isinstance(error, Cancelled | EnvironmentFailure):  # a gathered copy needs no whole shards
            raise
    if not gathered or not _has_peft_keys(gathered.folder):
        return None
    side_folders = gathered.side_folders
    if gathered.folder.name:
        side_folders = [Subfolder(location, gathered.folder.name.rpartition("/")[0]), *side_folders]
    return Inventory(location, gathered.folder, side_folders, shards=GatheredState(gathered.folder))


def find_adapter_file(location: Location, name: str | None = None) -> Inventory | None:
    """Find an adapter's own weights file, by file names alone."""
    chosen = choose_adapter(location, name)
    if chosen and (chosen == name or chosen not in ADAPTER_PLACES):
        root = Subfolder(location)
        folder = root / chosen
        return Inventory(location, folder, [root, folder], _adapter_file(folder), adapter_name=chosen)
    for folder, side_folders in _places(location, ADAPTER_PLACES):
        file = _adapter_file(folder)
        if file:
            return Inventory(location, folder, side_folders, file)
    return None


def find_model(location: Location) -> Inventory | None:
    """Find a transformers folder, or else shards. Whether they have PEFT's keys shows when they are read."""
    gathered = _find_gathered(location)
    if gathered and zero_folder(Subfolder(location)) and _is_ungathered(GatheredState(gathered.folder).read()):
        return _find_zero(location)
    return gathered or _find_shards(location)


def is_adapter_alone(location: Location) -> bool:
    """Return whether a folder holds an adapter and no model. This gives a hint where a model was expected."""
    if holds_model(location):
        return False
    return bool(named_adapters(Subfolder(location)) or find_adapter_file(location))


def refuse_unread_shards(location: Location) -> None:
    """Name shards of a kind that we cannot read, for a folder in which nothing else was found."""
    for folder, _ in _places(location, SHARD_PLACES):
        refuse_megatron(folder)


def _places(location: Location, places: Places) -> Iterator[tuple[Subfolder, list[Subfolder]]]:
    """Yield each folder that may hold weights, with its side folders. `location` may itself be on the way to one."""
    root = Subfolder(location)
    for place, sides in places.items():
        yield root / place, [root / side for side in sides]
    for place, sides in places.items():
        parts = place.split("/")
        for count in range(1, len(parts)):
            start = "/".join(parts[:count])
            if location.label.endswith(f"/{start}"):
                inside = [side for side in sides if f"{side}/".startswith(f"{start}/")]
                yield root / place.removeprefix(start), [root / side.removeprefix(start) for side in inside]


def _adapter_file(folder: Subfolder) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in folder.files), None)


def _from_zero_if_empty(found: Inventory) -> Inventory:
    """ZeRO-3 leaves the adapter's file empty. Its values are then in DeepSpeed's shards beside it."""
    tag = zero_folder(Subfolder(found.location))
    if tag and _is_ungathered(read_tensors(found.folder.open(str(found.adapter_file)))):
        return dataclasses.replace(found, adapter_file=None, shards=ZeroShards(tag))
    return found


def _find_zero(location: Location) -> Inventory | None:
    root = Subfolder(location)
    if holds_zero(root):  # the user named the tag's folder, whose other files lie one up
        parent = location.parent()
        side_folders = [Subfolder(parent), root] if parent and LATEST in parent.names() else [root]
        return Inventory(location, root, side_folders, shards=ZeroShards(root))
    tag = zero_folder(root)
    return Inventory(location, tag, [root], shards=ZeroShards(tag)) if tag else None


def _find_shards(location: Location) -> Inventory | None:
    zero = _find_zero(location)
    if zero:
        return zero
    for folder, side_folders in _places(location, SHARD_PLACES):
        shards = shards_in(folder)
        if shards:
            return Inventory(location, folder, side_folders, shards=shards)
    return None


def _find_gathered(location: Location) -> Inventory | None:
    for folder, side_folders in _places(location, MODEL_PLACES):
        if any(name in folder.files for name in ENTRY_POINTS):
            return Inventory(location, folder, side_folders)
    return None


def _has_peft_keys(folder: Subfolder) -> bool:
    """Return whether a transformers folder holds a model that was saved with PEFT's wrappers in place."""
    entry_point = next(name for name in ENTRY_POINTS if name in folder.files)
    file = folder.peek(entry_point)
    if file is None:
        return False
    names = file.read_object(INDEX_LIMIT).get("weight_map") if entry_point.endswith(".json") else read_tensors(file)
    if not isinstance(names, dict) or not is_adapter_state(names):
        return False
    return CONFIG not in folder.files or not is_built_with_lora(folder.open(CONFIG).read_object())


def _is_ungathered(tensors: Tensors) -> bool:
    """ZeRO-3 leaves tensors of size 0 in the model that PEFT or transformers saves."""
    return not tensors or any(source.shape == (0,) for source in tensors.values())
