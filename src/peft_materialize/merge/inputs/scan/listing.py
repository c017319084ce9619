"""The rules that give each file of a checkpoint its role. They go by names and by trainers' markers alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.hub import HubFolder
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.common.locations.side_files import holds_weights, is_card_or_licence, is_usual_model_file
from peft_materialize.merge.inputs.adapters.record import PENDING, RECORD, UNSAVED_WEIGHTS
from peft_materialize.merge.inputs.base import CONFIG, holds_model
from peft_materialize.merge.inputs.model_files import listed
from peft_materialize.merge.inputs.roles import ADAPTER_CONFIG, Role, ScannedFile
from peft_materialize.merge.inputs.trainers import ADAPTER_WEIGHTS
from peft_materialize.merge.inputs.trainers.trainer import Trainer

from .surroundings import Surroundings, settings_folder_of_run

# A role and the reason for it.
Verdict = tuple[Role, str]

TOKENIZER_FOLDERS = ("tokenizer", "processor")
# Trainer saves a model's whole state dict under one of these names. Only its tensors tell what that model was.
STATE_DICT_NAME = re.compile(r"((ft-|hf_)?model|pytorch_model)\.(safetensors|bin)")
_SHARD_OF_COPY = re.compile(r"((ft-|hf_)?model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# Words, pictures, logs, data, scripts and scores.
_NO_LOADER_READS = re.compile(
    r"\..*|(?i:readme|licen[sc]e|notice|thumbs\.db|desktop\.ini).*|events\.out\..*|__pycache__/|merge_manifest\.json"
    r"|.*\.(md|txt|pdf|html|ipynb|png|jpe?g|svg|gif|log|out|err|csv|tsv|jsonl|parquet|ya?ml|toml|sh|lock|gguf|env)"
    r"|(?!modeling_).*\.py|.*(result|metric|eval|score|log|history|summary|predictions).*\.json"
)
_OUR_OUTPUTS = {MANIFEST, "sweep.json"}  # they mark a merge, and a sweep's results


@dataclass(frozen=True)
class Entry:
    """A scanned file or subfolder, and where it lies."""

    file: ScannedFile
    label: str  # a subfolder's ends in a slash
    folder: Subfolder | None = None  # None for a file that lies outside the checkpoint's folders

    @property
    def leaf(self) -> str:
        """Its bare name. A subfolder's ends in a slash."""
        return self.label[self.label.rstrip("/").rfind("/") + 1 :]

    def peek(self) -> InputFile | None:
        """Open the file for a look at its header. Return None if it is out of reach."""
        return self.folder.peek(self.leaf) if self.folder else None

    def open(self) -> InputFile:
        """Open a file that lies in one of the checkpoint's folders."""
        assert self.folder is not None
        return self.folder.open(self.leaf)

    def with_role(self, role: Role, reason: str) -> "Entry":
        """Return the same entry with another role."""
        return Entry(ScannedFile(self.file.name, role, reason), self.label, self.folder)


def make_entry(label: str, named: str, verdict: Verdict, folder: Subfolder | None = None) -> Entry:
    """Make the entry for a file. `named` is the label of the folder that the user named."""
    name = os.path.relpath(f"/{label}", f"/{named}")
    if label.endswith("/"):
        name += "/"
    return Entry(ScannedFile(name, *verdict), label, folder)


def listed_label(file: InputFile, location: Location | None) -> str:
    """Return the label of an opened file's entry. That of a file from the Hub is not its path in the Hub's cache."""
    if isinstance(location, HubFolder):
        _, in_cache, name = file.label.partition(f"/snapshots/{location.commit}/")
        if in_cache:
            return f"{location.repo}/{name}"
    return file.label


def chosen_files(location: Location, files: Iterable[InputFile], role: Role, reason: str) -> dict[str, Verdict]:
    """Give opened files a role, by their labels, as `list_entries` takes them."""
    return {listed_label(file, location): (role, reason) for file in files}


def unused_files(entries: list[Entry]) -> list[Finding]:
    """Return one doubt for each folder, which names those of the entries that lie in it."""
    by_folder = defaultdict(list)
    for entry in entries:
        by_folder[entry.label.removesuffix(entry.leaf).rstrip("/")].append(entry.leaf)
    return [
        finding("unused-files", f"{folder} also holds {listed(names)}, which the merge does not use")
        for folder, names in by_folder.items()
    ]


def list_entries(
    surroundings: Surroundings, named: str, trainers: list[Trainer], chosen: Mapping[str, Verdict]
) -> list[Entry]:
    """Give a role to all that lies in the checkpoint's folders, and to the settings in its run's folder.

    `named` is the label of the folder that the user named. `chosen` has the files that the caller has opened
    already, such as the weights, by their labels.
    """
    folders = surroundings.own_folders
    inner_labels = [*chosen, *(f"{folder.label}/" for folder in folders)]
    entries = {}
    for folder in folders:
        for leaf in _leaves(folder.hiding(None)):
            label = f"{folder.label}/{leaf}"
            is_opened_up = leaf.endswith("/") and any(inner.startswith(label) for inner in inner_labels)
            if label in chosen or not is_opened_up:
                verdict = chosen.get(label) or _role_of(folder, leaf, trainers)
                entries[label] = make_entry(label, named, verdict, folder)
    folder_labels = {folder.label for folder in folders}
    for label, verdict in chosen.items():
        if label not in entries and label not in folder_labels:
            entries[label] = make_entry(label, named, verdict)
    return [*entries.values(), *_settings_of_run(surroundings, named, trainers)]


def _leaves(folder: Subfolder) -> list[str]:
    return [*folder.files, *(f"{name}/" for name in folder.folders)]


def _settings_of_run(surroundings: Surroundings, named: str, trainers: list[Trainer]) -> Iterator[Entry]:
    run = settings_folder_of_run(surroundings)
    if run is None:
        return
    for trainer in trainers:
        for leaf in run.files:
            if trainer.role_of(leaf) == Role.RUN_SETTINGS and trainer.detect(run):
                verdict = (Role.RUN_SETTINGS, f"{trainer.name} saves it for the whole run")
                yield make_entry(f"{run.label}/{leaf}", named, verdict, run)


def _role_of(folder: Subfolder, leaf: str, trainers: list[Trainer]) -> Verdict:
    """The first rule that matches decides."""
    if folder.is_hidden and folder.is_hidden(f"{folder.label}/{leaf.rstrip('/')}"):
        return Role.IGNORED, "--ignore-file matches it"
    if leaf == RECORD:
        return Role.RECORD, "RecordCallback saves it"
    if leaf == UNSAVED_WEIGHTS:
        return Role.EXTRA_WEIGHTS, "RecordCallback saves it"
    if leaf == PENDING:
        return Role.TRAINING_STATE, "RecordCallback saves it"
    for trainer in trainers:
        role = trainer.role_of(leaf)
        if role == Role.ADAPTER_CONFIG:
            return Role.COPY, "another config of the adapter is used"
        if role:
            return role, f"{trainer.name} saves it"
    if leaf in (*ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        return Role.OTHER_ADAPTER, "it is not the one that is merged"
    if leaf.endswith("/"):
        return _role_of_folder(folder / leaf.rstrip("/"))
    if is_usual_model_file(leaf) and leaf != CONFIG:
        return Role.UNRELATED, "the model takes no settings from it"
    if _SHARD_OF_COPY.fullmatch(leaf) and not STATE_DICT_NAME.fullmatch(leaf):
        return Role.COPY, "it is part of a copy of the model"
    if is_card_or_licence(leaf) or _NO_LOADER_READS.fullmatch(leaf):
        return Role.UNRELATED, "no loader reads such a file"
    return Role.UNKNOWN, "no trainer that was found here saves it"


def _role_of_folder(folder: Subfolder) -> Verdict:
    name = folder.name.rpartition("/")[2]
    if _NO_LOADER_READS.fullmatch(f"{name}/"):
        return Role.UNRELATED, "no loader reads such a folder"
    try:
        files = folder.files
    except PermissionError:
        return Role.UNKNOWN, "it cannot be read"
    if _OUR_OUTPUTS.intersection(files):
        return Role.UNRELATED, "materialize wrote it"
    if holds_model(folder.as_location()):
        return Role.COPY, "it holds a whole model"
    if name in TOKENIZER_FOLDERS:
        files = [file for file in files if not is_usual_model_file(file)]
    if all(_NO_LOADER_READS.fullmatch(file) and not holds_weights(file) for file in files):
        return Role.UNRELATED, "the model needs nothing in it"
    return Role.UNKNOWN, "no trainer that was found here saves it"
