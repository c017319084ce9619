"""Reads the format of `torch.distributed.checkpoint`, whose `.metadata` locates each block in the `.distcp` files."""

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

from .blocks import join_blocks

if TYPE_CHECKING:
    import torch

METADATA = ".metadata"
# The hint for a sharded checkpoint that is incomplete or damaged.
INCOMPLETE_HINT = "copy every rank's files into the folder, or use another checkpoint"


class _Block(Source):
    """One block, stored as a `torch.save` of its own. It is parsed only when read, since there can be a million."""

    def __init__(self, shape: Shape, dtype: str, file: InputFile, start: int, size: int) -> None:
        super().__init__(shape, dtype)
        self._file = file
        self._start = start
        self._size = size

    @functools.cached_property
    def _saved(self) -> Source:
        with library_errors(f"{self._file.label} is damaged", INCOMPLETE_HINT):
            saved: Source = read_saved(self._file, self._start, self._size)
            if (saved.shape, saved.dtype) != (self.shape, self.dtype):
                raise ValueError(f"a block is not what {METADATA} says")
        return saved

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._saved.read(start, stop)


def _model_names(metadata: Any) -> dict[str, str]:
    """Map the stored key of each of the model's tensors to its name in the model.

    A trainer usually nests the state dict under "model", perhaps beside the optimizer's state.
    """
    keys = [key for key, entry in metadata["state_dict_metadata"].items() if entry.kind == "TensorStorageMetadata"]
    paths = {key: (metadata["planner_data"] or {}).get(key, (key,)) for key in keys}
    nested = {key: path[-1] for key, path in paths.items() if path[-2:-1] == ("model",)}
    return nested or {key: key for key, path in paths.items() if len(path) == 1}


def model_stretches(metadata_file: InputFile) -> dict[str, list[range]] | None:
    """Return the byte ranges that hold the model in each file, or None if the files hold nothing but the model."""
    metadata = read_pickle(metadata_file)
    model_keys = _model_names(metadata).keys()
    if model_keys == metadata["state_dict_metadata"].keys():
        return None
    stretches = defaultdict(list)
    for index, place in metadata["storage_data"].items():
        if index["fqn"] in model_keys:
            stretches[place["relative_path"]].append(range(place["offset"], place["offset"] + place["length"]))
    return stretches


def read_distributed(files: Mapping[str, InputFile]) -> Tensors:
    """Return the model's tensors, given the checkpoint's files by name."""
    metadata = read_pickle(files[METADATA])
    label = files[METADATA].label
    places: dict[str, dict[Shape, Any]] = defaultdict(dict)
    for index, place in metadata["storage_data"].items():
        places[index["fqn"]][index.state.get("offset")] = place

    def open_block(shape: Shape, dtype: str, place: Any) -> Source:
        file = files.get(place["relative_path"])
        if file is None:
            raise MaterializeError(f"{label} names {place['relative_path']}, which is not beside it", INCOMPLETE_HINT)
        end = place["offset"] + place["length"]
        if end > file.size:
            raise MaterializeError(
                f"{file.label} is cut short: it has {file.size} bytes and needs {end}", INCOMPLETE_HINT
            )
        if place.state.get("transform_descriptors"):
            raise MaterializeError(f"{file.label} is compressed or encrypted", "save it without extensions")
        return _Block(shape, dtype, file, place["offset"], place["length"])

    tensors = {}
    for key, name in _model_names(metadata).items():
        entry = metadata["state_dict_metadata"][key]
        dtype = entry["properties"].state[0]
        blocks = {}
        for chunk in entry["chunks"]:
            corner = chunk["offsets"]
            blocks[corner] = open_block(chunk["sizes"], dtype, places[key][corner])
        tensors[name] = join_blocks(name, entry["size"], blocks)
    return tensors
