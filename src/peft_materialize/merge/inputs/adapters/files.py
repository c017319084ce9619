"""Opening an adapter's files."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.locations.locate import HubId, folder_at, locate, resolve
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.common.locations.side_files import adapter_side_files, holds_weights
from peft_materialize.common.options.places import Place, Url
from peft_materialize.common.options.recipe import Access
from peft_materialize.common.progress import Progress
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Tensors
from peft_materialize.merge.inputs.base import holds_model
from peft_materialize.merge.inputs.borrowed import checkpoint_around
from peft_materialize.merge.inputs.inventory import (
    Inventory,
    find_adapter,
    find_adapter_file,
    find_model,
    refuse_unread_shards,
)
from peft_materialize.merge.inputs.prompt import read_prompt
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_other_adapter_weights, step_of
from peft_materialize.merge.inputs.sharded import Shards
from peft_materialize.merge.inputs.trainers.format import RunFacts
from peft_materialize.merge.inputs.trainers.peft import ARGUMENTS, TRAINED_WEIGHTS
from peft_materialize.merge.inputs.trainers.verl import LORA_META

from .extra_weights import SUFFIXES
from .final_save import checkpoint_of_same_weights
from .record import RECORD
from .run_files import read_run_files

CONFIG, WEIGHTS = ADAPTER_CONFIG, ADAPTER_WEIGHTS
NON_LORA = "non_lora_trainables.bin"
NEW_EMBEDDINGS = "new_embeddings.safetensors"
_EXTRAS = (NON_LORA, NEW_EMBEDDINGS)


@dataclass
class AdapterFiles:
    label: str
    weights: InputFile
    config: InputFile | None = None
    extras: dict[str, InputFile] = field(default_factory=dict)  # NON_LORA and NEW_EMBEDDINGS
    own_side_files: dict[str, InputFile] = field(default_factory=dict)
    inventory: Inventory | None = None  # None for a bare file
    run: RunFacts = field(default_factory=RunFacts)
    # These two take the base to settle. They are in the key as part of the run's settings, and not in `files`.
    borrowed: dict[str, InputFile] = field(default_factory=dict)  # side files from a folder nearby
    extra_weights: list[InputFile] = field(default_factory=list)

    @property
    def location(self) -> Location | None:
        return self.inventory.location if self.inventory else None

    @property
    def commit(self) -> str | None:
        return self.location.commit if self.location else None

    @property
    def shards(self) -> Shards | None:
        """`weights` is then the first of their files."""
        return self.inventory.shards if self.inventory else None

    @property
    def side_files(self) -> dict[str, InputFile]:
        return self.borrowed | self.own_side_files

    @property
    def trained_beside(self) -> list[InputFile]:
        """The files of weights that were trained whole."""
        return [*filter(None, [self.extras.get(NON_LORA)]), *self.extra_weights]

    @property
    def files(self) -> dict[str, InputFile]:
        """By role, so that renaming a bare file keeps its key."""
        weights = self.shards.files if self.shards else {"weights": self.weights}
        return weights | ({CONFIG: self.config} if self.config else {}) | self.extras | self.own_side_files

    def read(self) -> Tensors:
        """As they are stored. Only headers are read here."""
        return self.shards.read() if self.shards else read_tensors(self.weights)


def open_adapter(text: str, access: Access, progress: Progress, name: str | None = None) -> AdapterFiles:
    """`name` chooses among a checkpoint's named adapters."""
    place = resolve(text, access.hub_only)
    if not isinstance(place, HubId) and (file := _open_file(place, progress)):
        return file
    if isinstance(place, HubId) and not access.hub_only and "/" not in text:
        raise MaterializeError(
            f"{Path(text).absolute()}: no such file or folder", "check the path; a Hub id is owner/name"
        )
    location = locate(text, access, progress)
    if not (inventory := find_adapter(location, name)):
        raise _not_an_adapter(location)
    files = _open_inventory(inventory)
    # A name that the files do not give must be in the label, so that the manifest leads to the same adapter again.
    return (
        dataclasses.replace(files, label=inventory.folder.label) if name and name == inventory.adapter_name else files
    )


def _open_file(place: Place, progress: Progress) -> AdapterFiles | None:
    """None if it is no file. A snapshot's link keeps its name."""
    if not (place.name.endswith((*SUFFIXES, CONFIG)) if isinstance(place, Url) else place.is_file()):
        return None
    folder = Subfolder(folder_at(place.parent if isinstance(place, Url) else place.parent.resolve(), progress))
    if place.name in WEIGHTS or (is_other_adapter_weights(place.name) and CONFIG in folder.files):
        return _open_inventory(Inventory(folder.location, folder, [folder], place.name))
    if place.name != CONFIG:
        return AdapterFiles((file := folder.open(place.name)).label, file)
    if not (inventory := find_adapter(folder.location)):
        raise _not_an_adapter(folder.location)
    return _open_inventory(inventory)


def _open_inventory(inventory: Inventory) -> AdapterFiles:
    location, folder, name, shards = inventory.location, inventory.folder, inventory.adapter_file, inventory.shards
    above = [] if folder.name or adapter_side_files(location, "") else _trainers_checkpoint_above(location)
    inventory = dataclasses.replace(inventory, side_folders=above + inventory.side_folders)
    folders = inventory.side_folders
    holders = folders if shards else [folder]
    configs = [
        one.open(config)
        for config in (CONFIG, LORA_META)[: 2 if shards else 1]
        for one in holders
        if config in one.files
    ]
    files = AdapterFiles(
        location.label if shards or name in WEIGHTS else f"{location.label}/{name}",
        next(iter(shards.files.values())) if shards else folder.open(str(name)),
        next(iter(configs), None),
        {} if shards else {extra: folder.open(extra) for extra in _EXTRAS if extra in folder.files},
        {name: file for one in folders for name, file in adapter_side_files(one.location, one.name).items()},
        inventory,
    )
    twin = None if above or shards else checkpoint_of_same_weights(location, f"{folder.name}/{name}".lstrip("/"))
    used = (*WEIGHTS, CONFIG, *files.extras, *(shards.files if shards else ()))
    run = files.run = read_run_files(folders, used, files.read, twin.open(RECORD) if twin else None)
    if twin and not any(TRAINED_WEIGHTS in one.files for one in folders):
        saved = [one for one in (twin / folder.name, twin) if TRAINED_WEIGHTS in one.files]
        run.extra_weights += [(one, TRAINED_WEIGHTS) for one in saved[:1]]
    run.prompt = read_prompt([Subfolder(checkpoint_around(inventory)[0]), *folders])
    if above or inventory.adapter_name:  # one of that checkpoint's adapters was chosen
        run.unused = [one for one in run.unused if CONFIG not in (folders[0] / one[1].rstrip("/")).files]
    return files


def _trainers_checkpoint_above(location: Location) -> list[Subfolder]:
    """A named adapter's other files lie one folder up. Trainer's mark shows that they belong to it."""
    if (above := location.parent()) is None or holds_model(above):
        return []
    return [Subfolder(above)] if ARGUMENTS in above.names() and ARGUMENTS not in location.names() else []


def _not_an_adapter(location: Location) -> MaterializeError:
    if (model := find_model(location)) and model.shards:
        return MaterializeError(f"{model.shards.label} holds a full model, not an adapter", "pass it as --model")
    refuse_unread_shards(location)
    folders = location.subfolders()
    if inside := [name for name in folders if step_of(name) is not None or find_adapter_file(location.child(name))]:
        shown = ", ".join(inside if len(inside) <= 12 else [*inside[:6], "...", *inside[-6:]])
        return MaterializeError(
            f"{location.label} is a run folder, not a checkpoint. It holds: {shown}",
            f"pass one of them, as --adapter {location.label}/{inside[-1]}, or evaluate all with materialize sweep",
        )
    if model:
        return MaterializeError(
            f"{location.label} is a whole model, not an adapter",
            "pass it as --model, or check that --base and --adapter are not swapped",
        )
    others = [name for name in location.names() if holds_weights(name) and name not in (CONFIG, ARGUMENTS)]
    return MaterializeError(
        f"{location.label} holds no adapter: {WEIGHTS[0]} is missing",
        f"if {others[0]} is a bare LoRA file, pass that file" if others else "pass the folder that PEFT saved",
    )
