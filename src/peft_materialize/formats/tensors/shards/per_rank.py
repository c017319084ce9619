"""Reads a checkpoint in which each rank saved its sharded state dict with `torch.save`, as verl does."""

from collections.abc import Sequence
from typing import Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.pickles import read_saved
from peft_materialize.formats.tensors.sources import Source, Tensors

from .blocks import join_blocks
from .distributed import INCOMPLETE_HINT


def read_rank(file: InputFile) -> dict[str, Any]:
    """Return one rank's state dict. A sharded tensor in it is a `StandIn`, and a plain one a `Source`."""
    with library_errors(f"{file.label} is cut short or damaged", INCOMPLETE_HINT):
        return dict(read_saved(file, 0, file.size))


def _sharded_axis(placement: Any, name: str) -> int | None:
    """Return the tensor's axis that one dimension of the device mesh cuts, or None if it replicates the tensor."""
    if placement.kind == "Replicate":
        return None
    if placement.kind != "Shard":
        raise MaterializeError(
            f"{name} is placed as {placement.kind}, which is not supported",
            "save it with torch.distributed.checkpoint, or as a transformers folder",
        )
    return int(placement["dim"])


def _from_dtensors(name: str, parts: list[Any]) -> Source:
    """Join each rank's DTensor into the whole tensor."""
    shape = parts[0].arguments[2]
    shards = [part["_local_tensor"] for part in parts]
    sharded_axes = [_sharded_axis(placement, name) for placement in parts[0]["_spec"]["placements"]]
    coordinates = [part["_spec"]["mesh"]["_coordinate_on_dim"] for part in parts]
    offsets_by_axis = []
    for axis in range(len(shape)):
        mesh_dimensions = [dimension for dimension, sharded in enumerate(sharded_axes) if sharded == axis]
        positions = [tuple(coordinate[dimension] for dimension in mesh_dimensions) for coordinate in coordinates]
        offsets_by_axis.append(_offsets_along(axis, shards, positions))
    blocks = {}
    for rank, shard in enumerate(shards):
        if shard.numel:
            corner = tuple(offsets[rank] for offsets in offsets_by_axis)
            blocks[corner] = shard
    return join_blocks(name, shape, blocks or {(): shards[0]})


def _offsets_along(axis: int, shards: list[Source], positions: list[tuple[int, ...]]) -> list[int]:
    """Return where each rank's shard starts along one axis of the tensor.

    The shards lie in the order of `positions`: their ranks' coordinates on the mesh dimensions that cut this axis.
    """
    sizes = {}
    for position, shard in zip(positions, shards, strict=True):
        sizes[position] = shard.shape[axis] if shard.numel else 0
    offsets = {}
    offset = 0
    for position in sorted(sizes):
        offsets[position] = offset
        offset += sizes[position]
    return [offsets[position] for position in positions]


def _from_sharded_tensors(name: str, parts: list[Any]) -> Source:
    """Join each rank's ShardedTensor, which FSDP 1 saves when it has no device mesh.

    The pickled state of each starts with its local shards and the metadata of the whole tensor.
    """
    shards = [shard for part in parts for shard in part.state[0]]
    blocks = {tuple(shard["metadata"]["shard_offsets"]): shard["tensor"] for shard in shards}
    return join_blocks(name, parts[0].state[1]["size"], blocks)


def read_per_rank(files: Sequence[InputFile]) -> Tensors:
    """Return the model's tensors, given every rank's file."""
    states = [read_rank(file) for file in files]
    for file, state in zip(files, states, strict=True):
        if state.keys() != states[0].keys():
            raise MaterializeError(f"{file.label} has other tensors than {files[0].label}", INCOMPLETE_HINT)
    tensors = {}
    for name, first in states[0].items():
        if isinstance(first, Source):  # a buffer, which each rank has whole
            tensors[name] = first
        else:
            join = {"DTensor": _from_dtensors, "ShardedTensor": _from_sharded_tensors}[first.kind]
            tensors[name] = join(name, [state[name] for state in states])
    return tensors
