"""Scans the checkpoint that --adapter names."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.locate import HubId, folder_at, locate, resolve
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.common.locations.side_files import holds_weights
from peft_materialize.common.options.places import Place, Url
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.adapters.extra_weights import TENSOR_SUFFIXES
from peft_materialize.merge.inputs.adapters.files import WEIGHTS_ROLE, AdapterFiles
from peft_materialize.merge.inputs.adapters.record import RECORD, UNSAVED_WEIGHTS
from peft_materialize.merge.inputs.base import holds_model
from peft_materialize.merge.inputs.inventory import (
    Inventory,
    find_adapter,
    find_adapter_file,
    find_model,
    refuse_unread_shards,
)
from peft_materialize.merge.inputs.model_files import MODULES, open_saved_settings, open_sentence_layers
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, NEW_EMBEDDINGS, TRAINER_ARGUMENTS, Role, ScannedFile
from peft_materialize.merge.inputs.trainers import ADAPTER_WEIGHTS, step_of
from peft_materialize.merge.inputs.trainers.trainer import RunFacts, Trainer

from .listing import Entry, Verdict, chosen_files, list_entries, make_entry
from .run_facts import detect_trainers, last_file_named, read_run_facts
from .surroundings import Surroundings, checkpoint_with_same_weights, ignoring, refuse_ignored_weights, surroundings_of


@dataclass(frozen=True)
class Checkpoint:
    """A scanned checkpoint of an adapter."""

    adapter: AdapterFiles  # all that the planner gets
    entries: tuple[Entry, ...]  # each file, with its role
    run: RunFacts = field(default_factory=RunFacts)
    findings: tuple[Finding, ...] = ()
    inventory: Inventory | None = None  # None for a bare weights file
    surroundings: Surroundings | None = None

    @property
    def label(self) -> str:
        return self.adapter.label

    @property
    def location(self) -> Location | None:
        """The folder that the user named. None for a bare weights file."""
        return self.inventory.location if self.inventory else None

    @property
    def commit(self) -> str | None:
        """The commit of a checkpoint on the Hub."""
        return self.location.commit if self.location else None

    @property
    def files(self) -> list[ScannedFile]:
        return [entry.file for entry in self.entries]


def scan_adapter(text: str, recipe: Recipe, progress: Progress) -> Checkpoint:
    """Find the adapter that a path, a Hub id or a URL names, and give each file around it a role."""
    place = resolve(text, recipe.hub_only)
    if not isinstance(place, HubId) and _is_file(place):
        return _scan_file(place, recipe, progress)
    if isinstance(place, HubId) and not recipe.hub_only and "/" not in text:
        raise MaterializeError(
            f"{Path(text).absolute()}: no such file or folder", "check the path; a Hub id is owner/name"
        )
    return _scan_folder(locate(text, recipe, progress), recipe)


def _is_file(place: Place) -> bool:
    if isinstance(place, Url):
        return place.name.endswith((*TENSOR_SUFFIXES, ADAPTER_CONFIG))
    return place.is_file()


def _scan_file(place: Place, recipe: Recipe, progress: Progress) -> Checkpoint:
    """A file stands for its folder if it has a trainer's name for it. Any other is a bare weights file."""
    # Only the folder is resolved, so that a link in the Hub's cache keeps its name.
    parent = place.parent if isinstance(place, Url) else place.parent.resolve()
    folder = Subfolder(folder_at(parent, progress))
    if place.name == ADAPTER_CONFIG:
        return _scan_folder(folder.location, recipe)
    is_numbered = step_of(place.name) is not None and ADAPTER_CONFIG in folder.files
    if place.name in ADAPTER_WEIGHTS or is_numbered:
        return _scan_inventory(Inventory(folder.location, folder, [folder], place.name), recipe)
    file = folder.open(place.name)
    entry = make_entry(f"{folder.label}/{place.name}", folder.label, (Role.WEIGHTS, "--adapter names it"), folder)
    return Checkpoint(AdapterFiles(label=file.label, weights_files={WEIGHTS_ROLE: file}), (entry,))


def _scan_folder(location: Location, recipe: Recipe) -> Checkpoint:
    inventory = find_adapter(location, recipe.adapter_name)
    if inventory is None:
        raise _not_an_adapter(location)
    return _scan_inventory(inventory, recipe)


def _scan_inventory(inventory: Inventory, recipe: Recipe) -> Checkpoint:
    above = _trainers_checkpoint_above(inventory)
    if above:
        inventory = dataclasses.replace(inventory, side_folders=[above, *inventory.side_folders])
    surroundings = surroundings_of(inventory, ignoring(recipe.ignore_file, inventory.location))
    trainers = detect_trainers(surroundings)
    adapter = _open_adapter(inventory, surroundings, trainers, recipe)

    twin = None if above else checkpoint_with_same_weights(inventory)
    twin_folders = [twin.hiding(surroundings.root.is_hidden)] if twin else []
    record = last_file_named([*twin_folders, *surroundings.side_folders], RECORD)
    run = read_run_facts(surroundings, trainers, record)

    chosen = _roles_of_opened(adapter, inventory.location)
    if above or inventory.adapter_name:
        chosen |= _other_named_adapters(surroundings)
    entries = list_entries(surroundings, inventory.location.label, trainers, chosen)
    entries += _from_twin(twin_folders, inventory, entries)
    extra_weights, findings = _open_extra_weights(entries, adapter, chosen)
    adapter = dataclasses.replace(adapter, extra_weights=extra_weights)
    findings = [*run.findings, *inventory.location.findings, *findings]
    return Checkpoint(adapter, tuple(entries), run, tuple(findings), inventory, surroundings)


def _trainers_checkpoint_above(inventory: Inventory) -> Subfolder | None:
    """A named adapter's other files lie one folder up. Trainer's arguments there show that they belong to it."""
    location = inventory.location
    if inventory.folder.name or TRAINER_ARGUMENTS in location.names() or open_saved_settings(Subfolder(location)):
        return None
    parent = location.parent()
    if parent is None or holds_model(parent) or TRAINER_ARGUMENTS not in parent.names():
        return None
    return Subfolder(parent)


def _open_adapter(
    inventory: Inventory, surroundings: Surroundings, trainers: list[Trainer], recipe: Recipe
) -> AdapterFiles:
    """Open the weights, the config, the side files and the files that --extra-weights names."""
    folder = surroundings.weights_folder
    if inventory.shards:
        weights_files = inventory.shards.files
    else:
        weights_files = {WEIGHTS_ROLE: folder.open(str(inventory.adapter_file))}
    refuse_ignored_weights(weights_files, surroundings)
    companions = {}
    config = _open_config(inventory, surroundings, trainers)
    if config:
        companions[ADAPTER_CONFIG] = config
    if NEW_EMBEDDINGS in folder.files:
        companions[NEW_EMBEDDINGS] = folder.open(NEW_EMBEDDINGS)
    side_files: dict[str, InputFile] = {}
    layers: dict[str, InputFile] = {}
    for side_folder in surroundings.side_folders:
        side_files |= open_saved_settings(side_folder)
        if MODULES in side_folder.files:
            layers |= open_sentence_layers(side_folder)
    return AdapterFiles(
        label=_label_of(inventory, recipe),
        weights_files=weights_files,
        shards=inventory.shards,
        companions=companions,
        side_files=side_files,
        extra_weights=_named_extra_weights(recipe, inventory),
        layers=layers,
        adapter_name=(inventory.adapter_name or recipe.adapter_name) if inventory.shards else None,
    )


def _label_of(inventory: Inventory, recipe: Recipe) -> str:
    """Name the adapter so that the manifest leads to the same one again."""
    if recipe.adapter_name and recipe.adapter_name == inventory.adapter_name:
        return inventory.folder.label
    if inventory.shards or inventory.adapter_file in ADAPTER_WEIGHTS:
        return inventory.location.label
    return f"{inventory.location.label}/{inventory.adapter_file}"


def _open_config(inventory: Inventory, surroundings: Surroundings, trainers: list[Trainer]) -> InputFile | None:
    """A weights file has its config beside it. Shards may have it in any side folder, or in a trainer's own file."""
    if not inventory.shards:
        return last_file_named([surroundings.weights_folder], ADAPTER_CONFIG)
    folders = list(surroundings.side_folders)
    config = last_file_named(folders, ADAPTER_CONFIG)
    if config:
        return config
    for folder in folders:
        for name in folder.files:
            if any(trainer.role_of(name) == Role.ADAPTER_CONFIG for trainer in trainers):
                return folder.open(name)
    return None


def _named_extra_weights(recipe: Recipe, inventory: Inventory) -> dict[str, InputFile]:
    """Open those files of --extra-weights that lie in this checkpoint, by the text that names each."""
    files = {}
    for text in recipe.extra_weights:
        relative = text.removeprefix(f"{inventory.location.label}/").removeprefix("./")
        if relative.startswith("/"):
            continue
        holder, _, leaf = relative.rpartition("/")
        for start in (Subfolder(inventory.location), inventory.folder):
            if leaf in (start / holder).files:
                files[relative] = (start / holder).open(leaf)
                break
    return files


def _roles_of_opened(adapter: AdapterFiles, location: Location) -> dict[str, Verdict]:
    groups = [
        (adapter.side_files.values(), Role.SIDE_FILE, "it replaces the base's"),
        (adapter.layers.values(), Role.SIDE_FILE, "sentence-transformers loads it"),
        (adapter.extra_weights.values(), Role.EXTRA_WEIGHTS, "--extra-weights names it"),
        (filter(None, [adapter.new_embeddings]), Role.EXTRA_WEIGHTS, "it has the rows of the added tokens"),
        (filter(None, [adapter.config]), Role.ADAPTER_CONFIG, "it describes the adapter"),
        (adapter.weights_files.values(), Role.WEIGHTS, "it holds the adapter"),
    ]
    chosen: dict[str, Verdict] = {}
    for files, role, reason in groups:
        chosen |= chosen_files(location, files, role, reason)
    return chosen


def _other_named_adapters(surroundings: Surroundings) -> dict[str, Verdict]:
    holder = surroundings.side_folders[0]
    names = [name for name in holder.folders if ADAPTER_CONFIG in (holder / name).files]
    labels = [(holder / name).label for name in names]
    verdict = (Role.OTHER_ADAPTER, "it is not the one that is merged")
    return {f"{label}/": verdict for label in labels if label != surroundings.weights_folder.label}


def _from_twin(twin_folders: list[Subfolder], inventory: Inventory, own: list[Entry]) -> list[Entry]:
    """List the record and the extra weights that a final save takes from the checkpoint with the same weights."""
    entries = []
    for twin in twin_folders:
        for leaf, role in ((RECORD, Role.RECORD), (UNSAVED_WEIGHTS, Role.EXTRA_WEIGHTS)):
            holders = [folder for folder in (twin / inventory.folder.name, twin) if leaf in folder.files]
            if holders and all(entry.leaf != leaf for entry in own):
                label = f"{holders[0].label}/{leaf}"
                verdict = (role, "that checkpoint has the same weights")
                entries.append(make_entry(label, inventory.location.label, verdict, holders[0]))
    return entries


def _open_extra_weights(
    entries: list[Entry], adapter: AdapterFiles, opened: Container[str]
) -> tuple[dict[str, InputFile], list[Finding]]:
    """Add the files that a trainer saves its other trained weights in to those that --extra-weights names."""
    files = dict(adapter.extra_weights)
    findings = []
    for entry in entries:
        if entry.file.role != Role.EXTRA_WEIGHTS or entry.label in opened:
            continue
        if entry.peek() is None:
            findings.append(
                finding("download-incomplete", f"{entry.label} has trained weights, and was never downloaded")
            )
        elif entry.leaf != NEW_EMBEDDINGS:
            name = entry.file.name if entry.leaf in files else entry.leaf
            files[name] = entry.open()
    return files, findings


def _not_an_adapter(location: Location) -> MaterializeError:
    """Say what the folder holds in place of an adapter."""
    model = find_model(location)
    if model and model.shards:
        return MaterializeError(f"{model.shards.label} holds a full model, not an adapter", "pass it as --model")
    refuse_unread_shards(location)
    inside = [
        name for name in location.subfolders() if step_of(name) is not None or find_adapter_file(location.child(name))
    ]
    if inside:
        shown = inside if len(inside) <= 12 else [*inside[:6], "...", *inside[-6:]]
        return MaterializeError(
            f"{location.label} is a run folder, not a checkpoint. It holds: {', '.join(shown)}",
            f"pass one of them, as --adapter {location.label}/{inside[-1]}, or evaluate all with materialize sweep",
        )
    if model:
        return MaterializeError(
            f"{location.label} is a whole model, not an adapter",
            "pass it as --model, or check that --base and --adapter are not swapped",
        )
    others = [name for name in location.names() if holds_weights(name)]
    others = [name for name in others if name not in (ADAPTER_CONFIG, TRAINER_ARGUMENTS)]
    return MaterializeError(
        f"{location.label} holds no adapter: {ADAPTER_WEIGHTS[0]} is missing",
        f"if {others[0]} is a bare LoRA file, pass that file" if others else "pass the folder that PEFT saved",
    )
