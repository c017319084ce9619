"""A model folder: its config, its weights files and its side files."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.contents import inline, unhashed
from peft_materialize.common.files.digests import InputFile, digest_of, sha256_of
from peft_materialize.common.files.disk import is_plain_name, replace_file
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.quantization.dequantized import Dequantized, Transposed
from peft_materialize.formats.quantization.formats import dequantized
from peft_materialize.formats.quantization.on_load import OnLoad
from peft_materialize.formats.quantization.settings import find_settings, without_settings
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.sources import Tensors

from .disk_names import has_wrappers, without_empty_peft_layers, without_wrappers
from .model_files import open_side_files
from .quantized_on_load import quantized_on_load

CONFIG = "config.json"
# In the order in which transformers looks for them.
ENTRY_POINTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_DOWNLOAD_AGAIN = "download the base again"


@dataclass(kw_only=True)
class Base:
    """The files of a model that a loader reads. Headers and configs are parsed when they are first asked for."""

    location: Location = unhashed()
    weights_files: dict[str, InputFile] = inline()
    side_files: dict[str, InputFile] = inline()
    index: dict[str, InputFile] = inline()  # empty, or the one index file
    weight_map: dict[str, str] = unhashed()  # parsed from the index
    is_moved: bool = False  # whether the weights are those that a run saved as its base, beside its adapter
    on_load: OnLoad | None = None  # how the trainer quantized these floats
    trusts_code: bool = False

    @property
    def label(self) -> str:
        return self.location.label

    @property
    def files(self) -> dict[str, InputFile]:
        """All its files, by name."""
        return self.weights_files | self.index | self.side_files

    @functools.cached_property
    def stored_config(self) -> dict[str, Any]:
        """config.json, as the file has it."""
        return self.side_files[CONFIG].read_object()

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The config of the same model as floats, in files with the usual names."""
        return without_settings(_without_key(self.stored_config, "transformers_weights"))

    def remote_code(self, trusted: bool) -> Path | None:
        """Return the folder of the model's own code, if it has some and that may be run."""
        if trusted and "auto_map" in self.config:
            return code_folder(self.location)
        return None

    @property
    def hint_for_unknown_model(self) -> str:
        """What the user can do if transformers does not know the model's type."""
        return (
            "add --trust-remote-code" if "auto_map" in self.config and not self.trusts_code else "upgrade transformers"
        )

    @functools.cached_property
    def quantization(self) -> Any:
        """The settings with which its files are quantized. Falsy if they hold floats."""
        return find_settings(self.stored_config, self.side_files)

    @functools.cached_property
    def stored_tensors(self) -> Tensors:
        """The tensors as the files have them, without the names of any wrappers that the model was saved in."""
        tensors = self._as_in_files
        if has_wrappers(tensors):
            tensors = without_wrappers(tensors)
        return without_empty_peft_layers(tensors)

    @functools.cached_property
    def _as_in_files(self) -> Tensors:
        return self.read_weights_files()

    def mended_names(self) -> list[Finding]:
        """Note the tensors that `stored_tensors` has renamed."""
        renamed = [name for name in self._as_in_files if name not in self.stored_tensors]
        if not renamed:
            return []
        message = f"{self.label} has a wrapper in the names of {counted(len(renamed), 'tensor')}, such as {renamed[0]}"
        return [finding("names-mended", f"{message}. The output has the plain names")]

    def read_weights_files(self) -> Tensors:
        """Read the headers. A tensor that is in two files is taken from the one that the index names."""
        by_file = {name: read_tensors(file) for name, file in self.weights_files.items()}
        for tensor, name in self.weight_map.items():
            if tensor not in by_file[name]:
                message = f"the index of {self.label} places {tensor} in {name}, which does not hold it"
                raise MaterializeError(message, _DOWNLOAD_AGAIN)
        tensors = {
            tensor: source
            for name, sources in by_file.items()
            for tensor, source in sources.items()
            if self.weight_map.get(tensor, name) == name
        }
        if not tensors:
            raise MaterializeError(f"{self.label} holds no tensors", _DOWNLOAD_AGAIN)
        if self.is_moved:  # it was saved with PEFT's wrappers still in place
            frozen = {name: source for name, source in tensors.items() if ".lora_" not in name}
            return {name.replace(".base_layer.", "."): source for name, source in frozen.items()}
        return tensors

    @functools.cached_property
    def tensors(self) -> Tensors:
        """The tensors by their on-disk names, as the floats that the trainer saw."""
        floats = dequantized(self.stored_tensors, self.quantization, self.stored_config, self.label)
        if self.on_load:
            return self._quantized_on_load(floats, self.on_load)
        return self._with_conv1d_restored(floats)

    @property
    def is_as_stored(self) -> bool:
        """Whether transformers, given the folder, would load these very tensors."""
        return not (self.quantization or self.on_load or self.is_moved or self.mended_names())

    def _quantized_on_load(self, floats: Tensors, how: OnLoad) -> Tensors:
        layout = declared_layout(self.config, None, floats, self.remote_code(self.trusts_code))
        if layout.architecture is None:
            raise MaterializeError(
                f"cannot tell which layers of {self.label} were quantized, as transformers does not know the model",
                f"{self.hint_for_unknown_model}, or pass the quantized model as --base",
            )
        return quantized_on_load(floats, layout, how, self.label)

    def _with_conv1d_restored(self, tensors: Tensors) -> Tensors:
        """GPT-2's layers hold (in, out). transformers quantizes them as linear ones, and stores (out, in)."""
        linear = {
            name: source for name, source in tensors.items() if isinstance(source, Dequantized) and source.is_linear
        }
        if not linear:
            return tensors
        layout = declared_layout(self.config, None, tensors, None)
        restored = dict(tensors)
        for name in linear.keys() & layout.placements.keys():
            module = layout.placements[name].parameter.rpartition(".")[0]
            if layout.modules[module] == "conv1d":
                restored[name] = Transposed(linear[name])
        return restored


def _without_key(config: dict[str, Any], unwanted: str) -> dict[str, Any]:
    """Drop a key from a config and from its parts, unless its value is None."""
    kept = {}
    for key, value in config.items():
        if key != unwanted or value is None:
            kept[key] = _without_key(value, unwanted) if isinstance(value, dict) else value
    return kept


def code_folder(location: Location) -> Path:
    """Return a folder on this machine from which transformers can import a model's code. A bucket's is copied."""
    if location.path:
        return location.path
    files = open_side_files(Subfolder(location))
    code = {name: file.read(0, file.size) for name, file in files.items() if name.endswith(".py") or name == CONFIG}
    folder = cache_folder("code-v1") / digest_of({name: sha256_of(data) for name, data in code.items()})[:32]
    for name, data in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, data)
    return folder


def is_built_with_lora(config: dict[str, Any]) -> bool:
    """Return whether a model's own weights have PEFT's keys, as those of Phi-4-multimodal do.

    DeepSeek's `q_lora_rank` is another thing.
    """
    return any(key.endswith("_lora") and isinstance(value, dict) for key, value in config.items())


def holds_model(location: Location) -> bool:
    """Return whether a folder has a config and weights, in transformers' format."""
    names = location.names()
    return CONFIG in names and any(name in names for name in ENTRY_POINTS)


def open_base(location: Location) -> Base:
    """Find a model's files. No header is read yet, since a cache hit needs none."""
    folder = Subfolder(location)
    if CONFIG not in folder.files:
        raise MaterializeError(f"{location.label} is not a model: it has no {CONFIG}", "pass the model's own folder")
    side_files = open_side_files(folder)
    entry_point = side_files[CONFIG].read_object().get("transformers_weights")
    weights_files, index, weight_map = open_weights(folder, entry_point)
    return Base(
        location=location,
        weights_files=weights_files,
        side_files={name: file for name, file in side_files.items() if name not in weights_files | index},
        index=index,
        weight_map=weight_map,
    )


def with_weights_from(base: Base, folder: Subfolder) -> Base:
    """Return the base with the weights that a run saved in their place."""
    weights_files, index, weight_map = open_weights(folder, None)
    return dataclasses.replace(base, weights_files=weights_files, index=index, weight_map=weight_map, is_moved=True)


def open_weights(
    folder: Subfolder, entry_point: str | None
) -> tuple[dict[str, InputFile], dict[str, InputFile], dict[str, str]]:
    """Return the weights files, the index and its map. `entry_point` is a file that the config names, if it does."""
    found = [name for name in (entry_point, *ENTRY_POINTS) if name and name in folder.files]
    if not found:
        raise MaterializeError(
            f"{folder.label} has no weights: none of {', '.join(ENTRY_POINTS)} is there",
            "download the whole model, in transformers' format",
        )
    entry = found[0]
    file = folder.open(entry)
    if not entry.endswith(".json"):
        return {entry: file}, {}, {}
    weight_map = file.read_object(INDEX_LIMIT).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise MaterializeError(f"{file.label} has no valid weight_map", _DOWNLOAD_AGAIN)
    paths = {name: _shard_path(folder, name, file.label) for name in sorted(set(weight_map.values()))}
    shards = folder.location.open_all(paths.values())
    return {name: shards[path] for name, path in paths.items()}, {entry: file}, weight_map


def _shard_path(folder: Subfolder, name: str, index_label: str) -> str:
    """Return the path of a shard within its location, once it is known to be there."""
    relative = name.removeprefix("./")
    if not is_plain_name(relative):
        raise MaterializeError(f"{index_label} names {name!r}, which is outside its folder", "download it again")
    holder, _, leaf = relative.rpartition("/")
    if leaf not in (folder / holder if holder else folder).files:
        raise MaterializeError(f"{index_label} names {name}, which is missing", "download that file")
    return f"{folder.name}/{relative}".lstrip("/")
