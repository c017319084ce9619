"""Finding an adapter's files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ..checkpoints.base import holds_model
from ..checkpoints.sharded import SHARD_HOMES, Shards, find_shards
from ..errors import MaterializeError
from ..findings import Finding, finding
from ..options.recipe import Recipe
from ..progress import Progress
from ..sources.hub import locate
from ..sources.location import LocalFolder, Location, Subfolder
from ..sources.side_files import adapter_side_files, holds_weights
from ..storage.digests import InputFile, LocalFile
from .final_save import record_of_same_weights
from .run_files import read_run_files
from .trainers import TRAINERS
from .trainers.format import RunFacts
from .trainers.peft import ARGUMENTS
from .trainers.verl import LORA_META

CONFIG = "adapter_config.json"
WEIGHTS = tuple(name for trainer in TRAINERS for name in trainer.weights)
_OTHER_WEIGHTS = re.compile("|".join(filter(None, (trainer.other_weights for trainer in TRAINERS))))
NON_LORA = "non_lora_trainables.bin"
NEW_EMBEDDINGS = "new_embeddings.safetensors"
_EXTRAS = (NON_LORA, NEW_EMBEDDINGS)
# Trained weights that other trainers leave beside an adapter, in formats that we cannot prove.
_UNKNOWN_EXTRAS = (
    "mm_projector.bin", "trainable_params.bin", "vit.safetensors", "new_embeddings.bin", "embedding_weights.pt",
    "extra_states.safetensors", "extra_states.bin",
)  # fmt: skip
_HOMES = {home: folders for trainer in TRAINERS for home, folders in trainer.homes.items()}


@dataclass
class AdapterFiles:
    label: str
    weights: InputFile
    config: InputFile | None = None
    extras: dict[str, InputFile] = field(default_factory=dict)
    side_files: dict[str, InputFile] = field(default_factory=dict)
    commit: str | None = None
    location: Location | None = None  # None for a bare file
    run: RunFacts = field(default_factory=RunFacts)
    shards: Shards | None = None  # `weights` is then the first of their files

    @property
    def files(self) -> dict[str, InputFile]:
        """By role, so that renaming a bare file keeps its key."""
        weights = self.shards.files if self.shards else {"weights": self.weights}
        return weights | ({CONFIG: self.config} if self.config else {}) | self.extras | self.side_files


def find_weights(location: Location, prefix: str = "") -> tuple[str, str] | None:
    """The subfolder and the name of the adapter's weights."""
    for home in _HOMES if prefix else chain(_HOMES, _named_adapter(location)):
        folder = "/".join(filter(None, (prefix, home)))
        names = {name.rpartition("/")[2] for name in location.names(folder)}
        if name := next((name for name in WEIGHTS if name in names), None):
            return home, name
    return None


def _saved_by_trainer(location: Location) -> bool:
    if found := ARGUMENTS in location.names():
        location.open(ARGUMENTS)  # fetches it from the Hub, so that an offline run sees it too
    return found


def _named_adapter(location: Location) -> Iterator[str]:
    """PEFT saves an adapter that has a name in a subfolder of the checkpoint. Empty unless there is exactly one."""
    if not _saved_by_trainer(location):
        return
    inside = {name: location.names(name) for name in location.subfolders()}
    adapters = [name for name, files in inside.items() if f"{name}/{CONFIG}" in files]
    is_run = any(f"{name}/{ARGUMENTS}" in inside[name] or re.search(r"[-_]\d+$", name) for name in adapters)
    if len(adapters) == 1 and not is_run:
        yield adapters[0]


def open_adapter(text: str, recipe: Recipe, progress: Progress) -> AdapterFiles:
    path = Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111 (a snapshot's link keeps its name)
    if not recipe.hub_only and path.is_file():
        is_weights = path.name in WEIGHTS or (_OTHER_WEIGHTS.fullmatch(path.name) and (path.parent / CONFIG).exists())
        if not is_weights and path.name != CONFIG:
            bare = path.parent.resolve() / path.name
            return AdapterFiles(str(bare), LocalFile(bare))
        chosen = ("", path.name) if is_weights else None
        return _open_folder(LocalFolder(path.parent.resolve()), chosen)
    if not recipe.hub_only and "/" not in text and not path.exists():
        raise MaterializeError(f"{path}: no such file or folder", "check the path; a Hub id is owner/name")
    return _open_folder(locate(text, recipe, progress), None)


def _open_folder(location: Location, chosen: tuple[str, str] | None) -> AdapterFiles:
    if not (found := chosen or find_weights(location)):
        if holds_model(location) or not (shards := find_shards(location)):
            raise _not_an_adapter(location)
        return _open_shards(location, shards)
    home, weights = found
    here = {name.rpartition("/")[2]: name for name in location.names(home)}
    if unknown := [name for name in _UNKNOWN_EXTRAS if name in here]:
        raise MaterializeError(
            f"{location.label} also holds {unknown[0]}: trained weights in a format that is not supported",
            "save those modules with PEFT's modules_to_save, or move the file away to merge without it",
        )
    folders = [Subfolder(location, name) for name in _HOMES.get(home, ("", home))]
    above, doubts = ([], []) if home or adapter_side_files(location, "") else _checkpoint_above(location)
    side_files: dict[str, InputFile] = {}
    for folder in above + folders:
        side_files |= adapter_side_files(folder.location, folder.name)
    record = None if above else record_of_same_weights(location, here[weights])
    run = read_run_files(above + folders, (*WEIGHTS, CONFIG, *_EXTRAS), record)
    run.findings += doubts
    if above:  # the user has chosen among that checkpoint's adapters
        run.unused = [one for one in run.unused if CONFIG not in (above[0] / one[1].rstrip("/")).files]
    return AdapterFiles(
        location.label if weights in WEIGHTS else f"{location.label}/{weights}",
        location.open(here[weights]),
        location.open(here[CONFIG]) if CONFIG in here else None,
        {name: location.open(here[name]) for name in _EXTRAS if name in here},
        side_files,
        location.commit,
        location,
        run,
    )


def _open_shards(location: Location, shards: Shards) -> AdapterFiles:
    folders = [Subfolder(location, name) for name in SHARD_HOMES[shards.home]]
    configs = [folder.open(name) for name in (CONFIG, LORA_META) for folder in folders if name in folder.files]
    side_files = {name: file for one in folders for name, file in adapter_side_files(location, one.name).items()}
    run = read_run_files(folders, (*shards.files, CONFIG))
    weights, config = next(iter(shards.files.values())), next(iter(configs), None)
    return AdapterFiles(location.label, weights, config, {}, side_files, location.commit, location, run, shards)


def _checkpoint_above(location: Location) -> tuple[list[Subfolder], list[Finding]]:
    """A named adapter's other files lie one folder up. Only Trainer's mark shows that they belong to it.

    Returns that folder, or else a doubt if it has a tokenizer.
    """
    if (above := location.parent()) is None or holds_model(above):
        return [], []
    if _saved_by_trainer(above) and not _saved_by_trainer(location):
        return [Subfolder(above)], []
    doubt = finding(
        "tokenizer-above", f"{location.label} has no tokenizer, so the base's is used. {above.label} has one"
    )
    return [], [doubt] if "tokenizer_config.json" in above.names() else []


def _not_an_adapter(location: Location) -> MaterializeError:
    if inside := [name for name in location.subfolders() if find_weights(location, name)]:
        shown = ", ".join(inside if len(inside) <= 12 else [*inside[:6], "...", *inside[-6:]])
        return MaterializeError(
            f"{location.label} is a run folder, not a checkpoint. It holds: {shown}",
            f"pass one of them, as --adapter {location.label}/{inside[-1]}, or evaluate all with materialize sweep",
        )
    if holds_model(location):
        return MaterializeError(
            f"{location.label} is a whole model, not an adapter",
            "pass it as --model, or check that --base and --adapter are not swapped",
        )
    others = [name for name in location.names() if holds_weights(name) and name not in (CONFIG, ARGUMENTS)]
    return MaterializeError(
        f"{location.label} holds no adapter: {WEIGHTS[0]} is missing",
        f"if {others[0]} is a bare LoRA file, pass that file" if others else "pass the folder that PEFT saved",
    )
