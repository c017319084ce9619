"""Opening the files of a full fine-tune: a transformers folder, or a trainer's shards."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.locations.location import Location
from peft_materialize.common.locations.side_files import base_side_names
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import Tensors

from .base import CONFIG, Base, code_folder, is_built_with_lora, open_weights
from .disk_names import as_saved, has_wrappers
from .inventory import Inventory
from .roles import is_shard_metadata
from .sharded import Shards, is_adapter_state


@dataclass(kw_only=True)
class FullModel(Base):
    """`side_files` may lack a config, until `with_config` gives it the base's."""

    inventory: Inventory
    configured_by: Location  # whose config.json it has, and so whose code

    @property
    def shards(self) -> Shards | None:
        return self.inventory.shards

    def with_config(self, base: Base | None) -> "FullModel":
        if CONFIG in self.side_files:
            return self
        if base is None:
            raise MaterializeError(f"{self.label} has no {CONFIG}", "pass the model that it started from as --base")
        side_files = self.side_files | {CONFIG: base.side_files[CONFIG]}
        return dataclasses.replace(self, side_files=side_files, configured_by=base.location)

    def rebuilt(self, config: dict[str, Any], tensors: Tensors) -> "FullModel":
        """The same files, standing for another config and other floats."""
        other = dataclasses.replace(self)
        other.config, other.tensors = config, tensors
        return other

    @property
    def is_as_stored(self) -> bool:
        return False

    def remote_code(self, trusted: bool) -> Path | None:
        return code_folder(self.configured_by) if trusted and "auto_map" in self.config else None

    @functools.cached_property
    def state(self) -> Tensors:
        """By the names that the files have."""
        state: Tensors = self.shards.read() if self.shards else Base.stored_tensors.func(self)  # type: ignore[attr-defined]
        if is_adapter_state(state) and (self.shards or not is_built_with_lora(self.stored_config)):
            label = self.inventory.folder.label
            raise MaterializeError(
                f"{label} holds an adapter, not a full model", "it is unmerged: pass it as --adapter"
            )
        return state

    @functools.cached_property
    def stored_tensors(self) -> Tensors:
        if not self.shards and not has_wrappers(self.state):
            return self.state
        return as_saved(self.state, declared_layout(self.config, None, {}, self.remote_code(self.trusts_code)))


def open_full_model(inventory: Inventory, trusts_code: bool) -> FullModel:
    """No header is read yet, since a cache hit needs none."""
    side_files: dict[str, InputFile] = {}
    configured_by = inventory.location
    for folder in (one.as_location() for one in inventory.side_folders):
        names = [name for name in base_side_names(folder) if not is_shard_metadata(name)]
        side_files |= {name: folder.open(name) for name in names}
        configured_by = folder if CONFIG in names else configured_by
    if inventory.shards:
        weights, index, weight_map = inventory.shards.files, dict[str, InputFile](), dict[str, str]()
    else:
        named = side_files[CONFIG].read_object().get("transformers_weights") if CONFIG in side_files else None
        weights, index, weight_map = open_weights(inventory.folder.as_location(), "", named)
    side_files = {name: file for name, file in side_files.items() if name not in weights}
    return FullModel(
        inventory.location,
        weights,
        side_files,
        index,
        weight_map,
        trusts_code=trusts_code,
        inventory=inventory,
        configured_by=configured_by,
    )
