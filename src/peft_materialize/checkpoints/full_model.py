"""Finding the files of a full fine-tune: a transformers folder, or FSDP's shards."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from ..architecture.lookup import declared_layout
from ..errors import MaterializeError
from ..sources.location import LocalFolder, Location
from ..sources.side_files import base_side_names
from ..storage.digests import InputFile
from ..tensors.sources import Tensors
from .base import CONFIG, ENTRY_POINTS, Base, open_weights
from .disk_names import as_saved
from .sharded import SHARD_HOMES, Shards, find_shards, is_adapter_state

# Where verl saves a gathered copy, if it is asked to.
_FOLDERS = ("", "huggingface", "model/huggingface", "actor/huggingface", "actor/model/huggingface")
_NOT_THE_MODELS = ("fsdp_config.json",)


@dataclass(kw_only=True)
class FullModel(Base):
    """`side_files` are its own. They may lack a config, until `with_config` gives it the base's."""

    shards: Shards | None
    configured_by: Location  # whose config.json it has, and so whose code

    def with_config(self, base: Base | None) -> "FullModel":
        if CONFIG in self.side_files:
            return self
        if base is None:
            raise MaterializeError(f"{self.label} has no {CONFIG}", "pass the model that it started from as --base")
        side_files = self.side_files | {CONFIG: base.side_files[CONFIG]}
        return dataclasses.replace(self, side_files=side_files, configured_by=base.location)

    @property
    def is_as_stored(self) -> bool:
        return False

    def remote_code(self, trusted: bool) -> Path | None:
        return self.configured_by.path if trusted and "auto_map" in self.config else None

    @functools.cached_property
    def stored_tensors(self) -> Tensors:
        if not self.shards:
            return Base.stored_tensors.func(self)  # type: ignore[attr-defined, no-any-return]
        if is_adapter_state(state := self.shards.read()):
            raise MaterializeError(f"{self.shards.label} holds an adapter, not a full model", "pass it as --adapter")
        layout = declared_layout(self.config, None, {}, self.remote_code(self.trusts_code))
        return as_saved(state, layout)


def _inside(location: Location, name: str) -> Location | None:
    """A Hub repo is taken only as a plain transformers folder."""
    if not name:
        return location
    return LocalFolder(location.path / name) if isinstance(location, LocalFolder) and location.names(name) else None


def _gathered(location: Location) -> Location | None:
    folders = filter(None, (_inside(location, name) for name in _FOLDERS))
    return next((folder for folder in folders if {*ENTRY_POINTS} & {*folder.names()}), None)


def holds_full_model(location: Location) -> bool:
    return bool(_gathered(location) or ((shards := find_shards(location)) and not shards.holds_adapter()))


def find_model_files(location: Location, trusts_code: bool) -> FullModel | None:
    """No header is read yet, since a cache hit needs none."""
    gathered = _gathered(location)
    shards = None if gathered else find_shards(location)
    if not (gathered or shards):
        return None
    folders = [_inside(location, name) for name in SHARD_HOMES[shards.home]] if shards else [gathered]
    side_files: dict[str, InputFile] = {}
    configured_by = location
    for folder in filter(None, folders):
        names = [name for name in base_side_names(folder) if name not in _NOT_THE_MODELS]
        side_files |= {name: folder.open(name) for name in names}
        configured_by = folder if CONFIG in names else configured_by
    named = side_files[CONFIG].read_object().get("transformers_weights") if CONFIG in side_files else None
    weights, index, weight_map = (shards.files, {}, {}) if shards else open_weights(gathered or location, "", named)
    side_files = {name: file for name, file in side_files.items() if name not in weights}
    return FullModel(
        location,
        weights,
        side_files,
        index,
        weight_map,
        trusts_code=trusts_code,
        shards=shards,
        configured_by=configured_by,
    )
