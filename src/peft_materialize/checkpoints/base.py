"""A model folder: its config, its weights files and its side files."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..architecture.lookup import declared_layout
from ..errors import MaterializeError
from ..quantization.dequantized import Dequantized, Transposed
from ..quantization.formats import dequantized
from ..quantization.settings import find_settings, without_settings
from ..storage.digests import InputFile
from ..storage.files import is_plain_name
from ..storage.text import INDEX_LIMIT
from ..tensors.files import read_tensors
from ..tensors.sources import Source
from .location import Location
from .side_files import base_side_names

CONFIG = "config.json"
# In the order in which transformers looks for them.
_ENTRY_POINTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip


@dataclass
class Base:
    location: Location
    weights_files: dict[str, InputFile]
    side_files: dict[str, InputFile]
    index: dict[str, InputFile]  # empty, or the one index file
    weight_map: dict[str, str]

    @property
    def label(self) -> str:
        return self.location.label

    @property
    def files(self) -> dict[str, InputFile]:
        return self.weights_files | self.index | self.side_files

    @functools.cached_property
    def stored_config(self) -> dict[str, Any]:
        return self.side_files[CONFIG].read_object()

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The config of the model as floats, in files with the usual names."""
        return without_settings(_without(self.stored_config, ("transformers_weights",)))

    def remote_code(self, trusted: bool) -> Path | None:
        """The folder of the model's own code, if it has some and that may be run."""
        return self.location.path if trusted and "auto_map" in self.config else None

    @functools.cached_property
    def quantization(self) -> Any:
        return find_settings(self.stored_config, self.side_files)

    @functools.cached_property
    def stored_tensors(self) -> dict[str, Source]:
        """As the files have them."""
        by_file = {name: read_tensors(file) for name, file in self.weights_files.items()}
        for tensor, name in self.weight_map.items():
            if tensor not in by_file[name]:
                raise MaterializeError(
                    f"the index of {self.label} places {tensor} in {name}, which does not hold it",
                    "download the base again",
                )
        tensors = {
            tensor: source
            for name, sources in by_file.items()
            for tensor, source in sources.items()
            if self.weight_map.get(tensor, name) == name
        }
        if not tensors:
            raise MaterializeError(f"{self.label} holds no tensors", "download the base again")
        return tensors

    @functools.cached_property
    def tensors(self) -> dict[str, Source]:
        """By on-disk name, with quantized tensors as floats."""
        floats = dequantized(self.stored_tensors, self.quantization, self.stored_config, self.label)
        return self._with_conv1d_restored(floats)

    def _with_conv1d_restored(self, tensors: dict[str, Source]) -> dict[str, Source]:
        """GPT-2's layers hold (in, out). transformers quantizes them as linear ones, and stores (out, in)."""
        linear = {
            name: source for name, source in tensors.items() if isinstance(source, Dequantized) and source.is_linear
        }
        if not linear:
            return tensors
        layout = declared_layout(self.config, None, tensors, None)
        return tensors | {
            name: Transposed(linear[name])
            for name in linear.keys() & layout.placements.keys()
            if layout.modules[layout.placements[name].parameter.rpartition(".")[0]] == "conv1d"
        }


def _without(config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {
        key: _without(value, keys) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in keys or value is None
    }


def holds_model(location: Location) -> bool:
    names = location.names()
    return CONFIG in names and any(name in names for name in _ENTRY_POINTS)


def open_base(location: Location) -> Base:
    """Finds the files. No header is read yet, since a cache hit needs none."""
    names = location.names()
    if CONFIG not in names:
        raise MaterializeError(f"{location.label} is not a model: it has no {CONFIG}", "pass the model's own folder")
    side_files = {name: location.open(name) for name in base_side_names(location)}
    named = side_files[CONFIG].read_object().get("transformers_weights")
    entry = next((name for name in (named, *_ENTRY_POINTS) if name in names), None)
    if entry is None:
        raise MaterializeError(
            f"{location.label} has no weights: none of {', '.join(_ENTRY_POINTS)} is there",
            "download the whole model, in transformers' format",
        )
    file = location.open(entry)
    if not entry.endswith(".json"):
        return Base(location, {entry: file}, side_files, {}, {})
    weight_map = file.read_object(INDEX_LIMIT).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise MaterializeError(f"{file.label} has no valid weight_map", "download the base again")
    shards = sorted(set(weight_map.values()))
    for name in shards:
        if not is_plain_name(name.removeprefix("./")):
            raise MaterializeError(f"{file.label} names {name!r}, which is outside its folder", "download it again")
        if (plain := name.removeprefix("./")) not in names and plain not in location.names(plain.rpartition("/")[0]):
            raise MaterializeError(f"{file.label} names {name}, which is missing", "download that file")
    weights_files = {name: location.open(name.removeprefix("./")) for name in shards}
    side_files = {name: file for name, file in side_files.items() if name not in weights_files}
    return Base(location, weights_files, side_files, {entry: file}, weight_map)
