"""A `torch.save` of each rank's sharded state dict, as verl writes them."""

import itertools
from collections.abc import Sequence
from typing import Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.pickles import read_saved
from peft_materialize.formats.tensors.sources import Source, Tensors

from .blocks import joined
from .distributed import AGAIN


def read_rank(file: InputFile) -> dict[str, Any]:
    with library_errors(f"{file.label} is cut short or damaged", AGAIN):
        return dict(read_saved(file, 0, file.size))


def _sharded_axis(placement: Any, name: str) -> int | None:
    if placement.kind == "Replicate":
        return None
    if placement.kind != "Shard":
        raise MaterializeError(
            f"{name} is placed as {placement.kind}, which is not supported",
            "save it with torch.distributed.checkpoint, or as a transformers folder",
        )
    return int(placement["dim"])


def _from_dtensors(name: str, parts: list[Any]) -> Source:
    """Along each axis, the blocks lie in the order of their ranks' coordinates on the device mesh."""
    shape, locals_ = parts[0].arguments[2], [part["_local_tensor"] for part in parts]
    axes = [_sharded_axis(placement, name) for placement in parts[0]["_spec"]["placements"]]
    coordinates = [part["_spec"]["mesh"]["_coordinate_on_dim"] for part in parts]
    corners = []
    for axis in range(len(shape)):
        keys = [tuple(at for at, cut in zip(own, axes, strict=True) if cut == axis) for own in coordinates]
        sizes = {key: local.shape[axis] if local.numel else 0 for key, local in zip(keys, locals_, strict=True)}
        starts = dict(
            zip(sorted(sizes), itertools.accumulate(map(sizes.__getitem__, sorted(sizes)), initial=0), strict=False)
        )
        corners.append([starts[key] for key in keys])
    blocks = {tuple(one[rank] for one in corners): local for rank, local in enumerate(locals_) if local.numel}
    return joined(name, shape, blocks or {(): locals_[0]})


def _from_sharded_tensors(name: str, parts: list[Any]) -> Source:
    """FSDP 1 without a device mesh. The state of each is its shards, and then the whole tensor's description."""
    shards = [shard for part in parts for shard in part.state[0]]
    blocks = {tuple(shard["metadata"]["shard_offsets"]): shard["tensor"] for shard in shards}
    return joined(name, parts[0].state[1]["size"], blocks)


def read_per_rank(files: Sequence[InputFile]) -> Tensors:
    states, tensors = list(map(read_rank, files)), {}
    for file, state in zip(files, states, strict=True):
        if state.keys() != states[0].keys():
            raise MaterializeError(f"{file.label} has other tensors than {files[0].label}", AGAIN)
    for name, first in states[0].items():
        if isinstance(first, Source):  # a buffer, which each rank has whole
            tensors[name] = first
        else:
            join = {"DTensor": _from_dtensors, "ShardedTensor": _from_sharded_tensors}[first.kind]
            tensors[name] = join(name, [state[name] for state in states])
    return tensors
