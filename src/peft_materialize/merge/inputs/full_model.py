"""The files of a full fine-tune: a transformers folder, or a trainer's shards."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.contents import unhashed
from peft_materialize.common.locations.location import Location
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import Tensors

from .base import CONFIG, Base, code_folder, is_built_with_lora
from .disk_names import as_saved, has_wrappers
from .sharded import Shards, is_adapter_state


@dataclass(kw_only=True)
class FullModel(Base):
    """A full fine-tune. Its `side_files` may lack a config, until `with_config` gives it the base's."""

    shards: Shards | None = unhashed()  # reads `weights_files`, if they are a trainer's shards
    weights_label: str = unhashed()
    configured_by: Location = unhashed()  # the folder of its config.json, and so of its code

    def with_config(self, base: Base | None) -> "FullModel":
        """Return the model with the base's config, if it has none of its own."""
        if CONFIG in self.side_files:
            return self
        if base is None:
            raise MaterializeError(f"{self.label} has no {CONFIG}", "pass the model that it started from as --base")
        side_files = self.side_files | {CONFIG: base.side_files[CONFIG]}
        return dataclasses.replace(self, side_files=side_files, configured_by=base.location)

    def rebuilt(self, config: dict[str, Any], tensors: Tensors) -> "FullModel":
        """Return a model with the same files, which stands for another config and other tensors."""
        other = dataclasses.replace(self)
        other.config = config
        other.tensors = tensors
        return other

    @property
    def is_as_stored(self) -> bool:
        return False

    def remote_code(self, trusted: bool) -> Path | None:
        if trusted and "auto_map" in self.config:
            return code_folder(self.configured_by)
        return None

    def read_state(self) -> Tensors:
        """Read the headers, and return the tensors by the names that the files have. Refuse an unmerged adapter."""
        state = self.shards.read() if self.shards else self.read_weights_files()
        if is_adapter_state(state) and (self.shards or not is_built_with_lora(self.stored_config)):
            raise MaterializeError(
                f"{self.weights_label} holds an adapter, not a full model", "it is unmerged: pass it as --adapter"
            )
        return state

    @functools.cached_property
    def state(self) -> Tensors:
        """The result of `read_state`."""
        return self.read_state()

    @functools.cached_property
    def stored_tensors(self) -> Tensors:
        """The tensors by the names that `save_pretrained` would give them."""
        if not self.shards and not has_wrappers(self.state):
            return self.state
        layout = declared_layout(self.config, None, {}, self.remote_code(self.trusts_code))
        return as_saved(self.state, layout)
