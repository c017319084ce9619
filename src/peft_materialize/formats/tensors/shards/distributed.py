"""torch.distributed.checkpoint: `.metadata` says where each block lies in the `.distcp` files."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.pickles import read_pickle, read_saved
from peft_materialize.formats.tensors.sources import Source, Tensors

from .blocks import joined

if TYPE_CHECKING:
    import torch

METADATA = ".metadata"
AGAIN = "copy every rank's files into the folder, or use another checkpoint"


class _Block(Source):
    """Each is a `torch.save` of its own, which is opened only when it is read: there can be a million."""

    def __init__(self, shape: Shape, dtype: str, file: InputFile, start: int, size: int) -> None:
        super().__init__(shape, dtype)
        self._file, self._start, self._size = file, start, size

    @functools.cached_property
    def _saved(self) -> Source:
        with library_errors(f"{self._file.label} is damaged", AGAIN):
            saved: Source = read_saved(self._file, self._start, self._size)
            if (saved.shape, saved.dtype) != (self.shape, self.dtype):
                raise ValueError(f"a block is not what {METADATA} says")
        return saved

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._saved.read(start, stop)


def _model_names(metadata: Any) -> dict[str, str]:
    """Stored key -> name in the model. A trainer nests the state dict under "model", perhaps beside an optimizer's."""
    keys = [key for key, entry in metadata["state_dict_metadata"].items() if entry.kind == "TensorStorageMetadata"]
    paths = {key: (metadata["planner_data"] or {}).get(key, (key,)) for key in keys}
    nested = {key: path[-1] for key, path in paths.items() if path[-2:-1] == ("model",)}
    return nested or {key: key for key, path in paths.items() if len(path) == 1}


def model_stretches(metadata_file: InputFile) -> dict[str, list[range]] | None:
    """Where the model's blocks lie in each file. None if there are no others, such as an optimizer's."""
    metadata, stretches = read_pickle(metadata_file), defaultdict(list)
    if (keys := _model_names(metadata).keys()) == metadata["state_dict_metadata"].keys():
        return None
    for index, place in metadata["storage_data"].items():
        if index["fqn"] in keys:
            stretches[place["relative_path"]].append(range(place["offset"], place["offset"] + place["length"]))
    return stretches


def read_distributed(files: Mapping[str, InputFile]) -> Tensors:
    metadata, label = read_pickle(files[METADATA]), files[METADATA].label
    places: dict[str, dict[Shape, Any]] = defaultdict(dict)
    for index, place in metadata["storage_data"].items():
        places[index["fqn"]][index.state.get("offset")] = place

    def block(shape: Shape, dtype: str, place: Any) -> Source:
        if (file := files.get(place["relative_path"])) is None:
            raise MaterializeError(f"{label} names {place['relative_path']}, which is not beside it", AGAIN)
        if (end := place["offset"] + place["length"]) > file.size:
            raise MaterializeError(f"{file.label} is cut short: it has {file.size} bytes and needs {end}", AGAIN)
        if place.state.get("transform_descriptors"):
            raise MaterializeError(f"{file.label} is compressed or encrypted", "save it without extensions")
        return _Block(shape, dtype, file, place["offset"], place["length"])

    tensors = {}
    for key, name in _model_names(metadata).items():
        entry = metadata["state_dict_metadata"][key]
        dtype = entry["properties"].state[0]
        blocks = {one["offsets"]: block(one["sizes"], dtype, places[key][one["offsets"]]) for one in entry["chunks"]}
        tensors[name] = joined(name, entry["size"], blocks)
    return tensors
