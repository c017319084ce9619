"""What a checkpoint's folder holds, and where. Names choose where to look, and tensors decide what is found there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Tensors

from .base import CONFIG, ENTRY_POINTS, holds_model, is_built_with_lora
from .named_adapters import is_policy_name, named_adapters, stated_policy
from .roles import ADAPTER_WEIGHTS, step_of
from .sharded import GatheredState, Shards, ZeroShards, holds_zero, is_adapter_state, refuse_megatron, shards_in
from .trainers import TRAINERS
from .trainers.deepspeed import LATEST, tag_folder
from .trainers.format import Places
from .trainers.peft import ARGUMENTS

ADAPTER_PLACES = {place: sides for trainer in TRAINERS for place, sides in trainer.adapter_places.items()}
MODEL_PLACES = {place: sides for trainer in TRAINERS for place, sides in trainer.model_places.items()}
SHARD_PLACES = {place: sides for trainer in TRAINERS for place, sides in trainer.shard_places.items()}


@dataclass(frozen=True)
class Inventory:
    location: Location
    folder: Subfolder  # holds the weights
    side_folders: list[Subfolder]  # hold the config, the tokenizer and the run's settings. A later one's file wins
    adapter_file: str | None = None  # in `folder`
    shards: Shards | None = None  # with neither, `folder` is a transformers folder
    adapter_name: str | None = None  # where the checkpoint has named adapters


def _places(location: Location, places: Places) -> Iterator[tuple[Subfolder, list[Subfolder]]]:
    """Each folder that may hold weights, with its side folders. `location` may itself be on the way to one."""
    root = Subfolder(location)
    for place, sides in places.items():
        yield root / place, [root / side for side in sides]
    for place, sides in places.items():
        for above in (place[:at] for at, letter in enumerate(place) if letter == "/"):
            if location.label.endswith(f"/{above}"):
                inside = [side for side in sides if f"{side}/".startswith(f"{above}/")]
                yield root / place.removeprefix(above), [root / side.removeprefix(above) for side in inside]


def _adapter_file(folder: Subfolder) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in folder.files), None)


def _chosen_name(location: Location, asked: str | None) -> str | None:
    """None where the checkpoint's one adapter has no name, or lies where a trainer puts it."""
    root = Subfolder(location)
    if asked == "default" or not (names := named_adapters(root)):
        return None
    if asked in names:
        return asked
    policies = [name for name in names if is_policy_name(name) and name not in ADAPTER_PLACES]
    if asked and policies:
        raise MaterializeError(f"{location.label} has no adapter named {asked}", f"choose from {', '.join(names)}")
    if (stated := stated_policy(root)) in names:
        return str(stated)
    is_checkpoint = ARGUMENTS in root.files or step_of(location.label.rpartition("/")[2]) is not None
    if _adapter_file(root) or not (is_checkpoint or holds_model(location) or len(policies) < len(names)):
        return None
    if len(policies) > 1 and not holds_model(location):
        raise MaterializeError(
            f"{location.label} holds the adapters {', '.join(names)}, and does not say which one was trained",
            f"choose one, as with --adapter-name {policies[0]}",
        )
    if len(names) == 1 and ARGUMENTS in root.files and not holds_model(location):
        return names[0]  # whatever its name, as for a reward model
    return policies[0] if len(policies) == 1 else None


def find_adapter_file(location: Location, name: str | None = None) -> Inventory | None:
    """By file names alone."""
    root = Subfolder(location)
    if (chosen := _chosen_name(location, name)) and (name == chosen or chosen not in ADAPTER_PLACES):
        return Inventory(location, root / chosen, [root, root / chosen], _adapter_file(root / chosen), None, chosen)
    for folder, sides in _places(location, ADAPTER_PLACES):
        if found := _adapter_file(folder):
            return Inventory(location, folder, sides, found)
    return None


def _find_zero(location: Location) -> Inventory | None:
    root = Subfolder(location)
    if holds_zero(root):  # the tag's folder, whose other files lie one up
        above = [Subfolder(parent)] if (parent := location.parent()) and LATEST in parent.names() else []
        return Inventory(location, root, [*above, root], shards=ZeroShards(root))
    tag = tag_folder(root)
    return Inventory(location, tag, [root], shards=ZeroShards(tag)) if tag and holds_zero(tag) else None


def _find_shards(location: Location) -> Inventory | None:
    if zero := _find_zero(location):
        return zero
    for folder, sides in _places(location, SHARD_PLACES):
        if shards := shards_in(folder):
            return Inventory(location, folder, sides, shards=shards)
    return None


def _find_gathered(location: Location) -> Inventory | None:
    places = _places(location, MODEL_PLACES)
    return next((Inventory(location, one, sides) for one, sides in places if {*ENTRY_POINTS} & {*one.files}), None)


def _entry_point(folder: Subfolder) -> str:
    return next(name for name in ENTRY_POINTS if name in folder.files)


def _has_peft_keys(folder: Subfolder) -> bool:
    if not (file := folder.peek(name := _entry_point(folder))):
        return False
    names = file.read_object(INDEX_LIMIT).get("weight_map") if name.endswith(".json") else read_tensors(file)
    if not (isinstance(names, dict) and is_adapter_state(names)):
        return False
    return not (CONFIG in folder.files and is_built_with_lora(folder.open(CONFIG).read_object()))


def _is_ungathered(tensors: Tensors) -> bool:
    """ZeRO-3 leaves tensors of size 0 in the model that PEFT or transformers saves."""
    return not tensors or any(source.shape == (0,) for source in tensors.values())


def _has_zero_beside(location: Location) -> bool:
    return bool((tag := tag_folder(Subfolder(location))) and holds_zero(tag))


def find_adapter(location: Location, name: str | None = None) -> Inventory | None:
    """An adapter's own file, or else a state dict that has PEFT's keys."""
    if found := find_adapter_file(location, name):
        file = str(found.adapter_file)
        if _has_zero_beside(location) and _is_ungathered(read_tensors(found.folder.open(file))):
            zero = _find_zero(location)
            return zero and Inventory(location, found.folder, found.side_folders, None, zero.shards, found.adapter_name)
        return found
    gathered = _find_gathered(location)
    try:
        if (found := _find_shards(location)) and found.shards and found.shards.holds_adapter():
            return found
    except MaterializeError as error:
        if not gathered or isinstance(error, Cancelled | EnvironmentFailure):  # a gathered copy needs no whole shards
            raise
    if gathered and _has_peft_keys(gathered.folder):
        above = [Subfolder(location, gathered.folder.name.rpartition("/")[0])] if gathered.folder.name else []
        return Inventory(location, gathered.folder, above + gathered.side_folders, None, GatheredState(gathered.folder))
    return None


def find_model(location: Location) -> Inventory | None:
    """A transformers folder, or else shards. Whether they have PEFT's keys shows when they are read."""
    gathered = _find_gathered(location)
    if gathered and _has_zero_beside(location) and _is_ungathered(GatheredState(gathered.folder).read()):
        return _find_zero(location)
    return gathered or _find_shards(location)


def kind_of(location: Location, adapter_name: str | None = None) -> Literal["adapter", "model"] | None:
    """An adapter comes first, since a model beside one is the frozen base or a merged copy."""
    return "adapter" if find_adapter(location, adapter_name) else "model" if find_model(location) else None


def is_adapter_alone(location: Location) -> bool:
    """For a hint, where a model was expected."""
    root = Subfolder(location)
    return not holds_model(location) and bool(named_adapters(root) or find_adapter_file(location))


def refuse_unread_shards(location: Location) -> None:
    """For a folder in which nothing was found."""
    for folder, _ in _places(location, SHARD_PLACES):
        refuse_megatron(folder)
