"""A model folder: its config, its weights files and its side files."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import InputFile, digest_of, sha256_of
from peft_materialize.common.files.disk import is_plain_name, replace_file
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.locations.location import Location
from peft_materialize.common.locations.side_files import base_side_names
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.architecture.quantizable import quantized_parameters
from peft_materialize.formats.quantization.dequantized import Dequantized, Transposed
from peft_materialize.formats.quantization.formats import dequantized
from peft_materialize.formats.quantization.on_load import OnLoad, as_loaded
from peft_materialize.formats.quantization.settings import find_settings, without_settings
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Source, transposed

CONFIG = "config.json"
# In the order in which transformers looks for them.
ENTRY_POINTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip


@dataclass
class Base:
    location: Location
    weights_files: dict[str, InputFile]
    side_files: dict[str, InputFile]
    index: dict[str, InputFile]  # empty, or the one index file
    weight_map: dict[str, str]
    is_moved: bool = False  # the weights are those that a run saved as its base, and lie with its adapter
    on_load: OnLoad | None = None  # how the trainer quantized these floats
    trusts_code: bool = False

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
        return code_folder(self.location) if trusted and "auto_map" in self.config else None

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
        if self.is_moved:  # saved with PEFT's wrappers still in place
            return {name.replace(".base_layer.", "."): one for name, one in tensors.items() if ".lora_" not in name}
        return tensors

    @functools.cached_property
    def tensors(self) -> dict[str, Source]:
        """By on-disk name, as the floats that the trainer saw."""
        floats = dequantized(self.stored_tensors, self.quantization, self.stored_config, self.label)
        return self._as_loaded(dict(floats), self.on_load) if self.on_load else self._with_conv1d_restored(floats)

    @property
    def is_as_stored(self) -> bool:
        """Whether transformers, given the folder, would load these very tensors."""
        return not (self.quantization or self.on_load or self.is_moved)

    def _as_loaded(self, tensors: dict[str, Source], how: OnLoad) -> dict[str, Source]:
        layout = declared_layout(self.config, None, tensors, self.remote_code(self.trusts_code))
        if layout.architecture is None:
            raise MaterializeError(
                f"cannot tell which layers of {self.label} were quantized, as transformers does not know the model",
                "add --trust-remote-code, or pass the quantized model as --base",
            )
        for parameter in quantized_parameters(layout, how.skipped):
            for name in layout.stored_as.get(parameter, []):
                if not layout.placements[name].whole and tensors[name].shape[-1] % 64:
                    raise MaterializeError(
                        f"{self.label}: {name} is rearranged on loading, so its blocks of 64 weights are unknown",
                        "save the quantized model, and pass it as --base",
                    )
                if layout.modules[parameter.removesuffix(".weight")] == "conv1d":
                    tensors[name] = Transposed(as_loaded(transposed(tensors[name]), how.kind))
                elif tensors[name].dtype in FLOATS and len(tensors[name].shape) == 2:
                    tensors[name] = as_loaded(tensors[name], how.kind)
        return tensors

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


def code_folder(location: Location) -> Path:
    """transformers imports a model's own code from a folder on this machine, so a bucket's is copied into the cache."""
    if location.path:
        return location.path
    files = {name: location.open(name) for name in location.names() if name.endswith(".py") or name == CONFIG}
    code = {name: file.read(0, file.size) for name, file in files.items()}
    folder = cache_folder("code-v1") / digest_of({name: sha256_of(data) for name, data in code.items()})[:32]
    folder.mkdir(exist_ok=True)
    for name, data in code.items():
        replace_file(folder / name, data)
    return folder


def is_built_with_lora(config: dict[str, Any]) -> bool:
    """As Phi-4-multimodal is, whose own weights have PEFT's keys. DeepSeek's `q_lora_rank` is another thing."""
    return any(key.endswith("_lora") and isinstance(value, dict) for key, value in config.items())


def holds_model(location: Location) -> bool:
    names = location.names()
    return CONFIG in names and any(name in names for name in ENTRY_POINTS)


def open_base(location: Location) -> Base:
    """Finds the files. No header is read yet, since a cache hit needs none."""
    names = location.names()
    if CONFIG not in names:
        raise MaterializeError(f"{location.label} is not a model: it has no {CONFIG}", "pass the model's own folder")
    side_files = {name: location.open(name) for name in base_side_names(location)}
    named = side_files[CONFIG].read_object().get("transformers_weights")
    weights_files, index, weight_map = open_weights(location, "", named)
    side_files = {name: file for name, file in side_files.items() if name not in weights_files}
    return Base(location, weights_files, side_files, index, weight_map)


def with_moved_weights(base: Base, location: Location, subfolder: str) -> Base:
    weights_files, index, weight_map = open_weights(location, subfolder, None)
    return dataclasses.replace(base, weights_files=weights_files, index=index, weight_map=weight_map, is_moved=True)


def open_weights(
    location: Location, subfolder: str, named: str | None
) -> tuple[dict[str, InputFile], dict[str, InputFile], dict[str, str]]:
    """The weights files, the index and its map."""
    prefix = f"{subfolder}/" if subfolder else ""
    names = location.names(subfolder)
    entry = next((name for name in (named, *ENTRY_POINTS) if f"{prefix}{name}" in names), None)
    if entry is None:
        raise MaterializeError(
            f"{location.label}/{subfolder}".rstrip("/")
            + f" has no weights: none of {', '.join(ENTRY_POINTS)} is there",
            "download the whole model, in transformers' format",
        )
    file = location.open(prefix + entry)
    if not entry.endswith(".json"):
        return {entry: file}, {}, {}
    weight_map = file.read_object(INDEX_LIMIT).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise MaterializeError(f"{file.label} has no valid weight_map", "download the base again")
    shards = {name: prefix + name.removeprefix("./") for name in sorted(set(weight_map.values()))}
    for name, path in shards.items():
        if not is_plain_name(path):
            raise MaterializeError(f"{file.label} names {name!r}, which is outside its folder", "download it again")
        if path not in names and path not in location.names(path.rpartition("/")[0]):
            raise MaterializeError(f"{file.label} names {name}, which is missing", "download that file")
    return {name: location.open(path) for name, path in shards.items()}, {entry: file}, weight_map
