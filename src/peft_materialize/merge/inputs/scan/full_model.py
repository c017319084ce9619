"""Scans the checkpoint that --model names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Location
from peft_materialize.common.locations.side_files import holds_weights, is_card_or_licence
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.merge.inputs.adapters.record import RECORD
from peft_materialize.merge.inputs.base import CONFIG, Base, open_weights
from peft_materialize.merge.inputs.full_model import FullModel
from peft_materialize.merge.inputs.inventory import (
    Inventory,
    find_adapter_file,
    find_model,
    is_adapter_alone,
    refuse_unread_shards,
)
from peft_materialize.merge.inputs.model_files import is_copy_or_state, left_behind, open_side_files
from peft_materialize.merge.inputs.roles import Role, ScannedFile
from peft_materialize.merge.inputs.trainers.trainer import RunFacts

from .listing import Entry, chosen_files, list_entries, unused_files
from .run_facts import detect_trainers, last_file_named, read_run_facts
from .surroundings import Surroundings, ignoring, refuse_ignored_weights, surroundings_of
from .tokenizers import complete_side_files, with_side_files_listed

# A full model has its own config and all its weights, so these roles matter only beside an adapter.
_ONLY_FOR_ADAPTERS = (Role.EXTRA_WEIGHTS, Role.BASE_WEIGHTS, Role.VALUE_HEAD)


@dataclass(frozen=True)
class ModelCheckpoint:
    """A scanned checkpoint of a full fine-tune."""

    model: FullModel  # all that the planner gets
    entries: tuple[Entry, ...]  # each file, with its role
    run: RunFacts
    findings: tuple[Finding, ...]
    surroundings: Surroundings

    @property
    def files(self) -> list[ScannedFile]:
        return [entry.file for entry in self.entries]


def scan_full_model(location: Location, recipe: Recipe) -> ModelCheckpoint:
    """Find the model in a folder, and give each file around it a role. No header is read, since a hit needs none."""
    inventory = find_model(location)
    if inventory is None:
        raise _not_a_model(location)
    surroundings = surroundings_of(inventory, ignoring(recipe.ignore_file, location))
    trainers = detect_trainers(surroundings)
    model = _open_model(inventory, surroundings)
    refuse_ignored_weights(model.weights_files, surroundings)
    side_folders = list(surroundings.side_folders)
    run = read_run_facts(surroundings, trainers, last_file_named(side_folders, RECORD))

    chosen = chosen_files(location, model.side_files.values(), Role.SIDE_FILE, "a loader reads it")
    chosen |= chosen_files(location, (model.weights_files | model.index).values(), Role.WEIGHTS, "it holds the model")
    for folder in side_folders:
        cards = filter(is_card_or_licence, folder.files)
        chosen |= {f"{folder.label}/{name}": (Role.CARD, "it travels with the model") for name in cards}
    entries = [_for_full_model(entry) for entry in list_entries(surroundings, location.label, trainers, chosen)]

    findings = [*location.findings, *_unused_weights(entries, inventory)]
    expected = [entry.leaf for entry in entries if entry.file.role in (Role.TRAINING_STATE, Role.RECORD, Role.IGNORED)]
    for folder in side_folders:
        findings += left_behind(folder, {*model.files, *expected})
    return ModelCheckpoint(model, tuple(entries), run, tuple(findings), surroundings)


def settle_full_model(
    checkpoint: ModelCheckpoint, base: Base | None, tokenizer: Mapping[str, InputFile] | None
) -> ModelCheckpoint:
    """Add the config and the tokenizer that the checkpoint lacks. `tokenizer` has the files of --tokenizer."""
    model = checkpoint.model.with_config(base)
    side_files, findings = complete_side_files(
        model.label, model.side_files, checkpoint.surroundings, base.side_files if base else {}, tokenizer
    )
    entries = with_side_files_listed(
        list(checkpoint.entries), side_files, model.location, is_given=tokenizer is not None
    )
    return dataclasses.replace(
        checkpoint,
        model=dataclasses.replace(model, side_files=side_files),
        entries=tuple(entries),
        findings=(*checkpoint.findings, *findings),
    )


def _open_model(inventory: Inventory, surroundings: Surroundings) -> FullModel:
    side_files: dict[str, InputFile] = {}
    configured_by = inventory.location
    for folder in surroundings.side_folders:
        side_files |= open_side_files(folder)
        if CONFIG in folder.files:
            configured_by = folder.as_location()
    if inventory.shards:
        weights_files, index, weight_map = inventory.shards.files, dict[str, InputFile](), dict[str, str]()
    else:
        entry_point = side_files[CONFIG].read_object().get("transformers_weights") if CONFIG in side_files else None
        weights_files, index, weight_map = open_weights(inventory.folder, entry_point)
    return FullModel(
        location=inventory.location,
        weights_files=weights_files,
        side_files={name: file for name, file in side_files.items() if name not in weights_files | index},
        index=index,
        weight_map=weight_map,
        shards=inventory.shards,
        weights_label=inventory.folder.label,
        configured_by=configured_by,
    )


def _for_full_model(entry: Entry) -> Entry:
    if entry.file.role not in _ONLY_FOR_ADAPTERS:
        return entry
    return entry.with_role(Role.UNKNOWN, "a full model has no use for it")


def _unused_weights(entries: list[Entry], inventory: Inventory) -> list[Finding]:
    """Name the files of weights beside the model, and an adapter that its weights may lack."""
    location = inventory.location
    unknown = [entry for entry in entries if entry.file.role == Role.UNKNOWN and "/" not in entry.file.name]
    weights = [entry for entry in unknown if holds_weights(entry.leaf) and not is_copy_or_state(entry.leaf)]
    findings = unused_files(weights)
    adapter = None if inventory.shards else find_adapter_file(location)
    if adapter is None:
        return findings
    name = f"{adapter.folder.name}/{adapter.adapter_file}".lstrip("/")
    ignored = [entry.file.name for entry in entries if entry.file.role == Role.IGNORED]
    if not any(name == other or (other.endswith("/") and name.startswith(other)) for other in ignored):
        message = f"{location.label} also holds {name}, which the merge does not use"
        hint = "unless its weights have that adapter in them already, pass the folder as --adapter"
        findings.append(finding("unused-files", message, hint))
    return findings


def _not_a_model(location: Location) -> MaterializeError:
    if is_adapter_alone(location):
        return MaterializeError(f"--model {location.label} is an adapter, not a full model", "pass it as --adapter")
    refuse_unread_shards(location)
    return MaterializeError(
        f"{location.label} holds no model: neither transformers' weights, nor FSDP's or DeepSpeed's shards",
        "pass one checkpoint's folder, or evaluate a run's checkpoints with materialize sweep",
    )
