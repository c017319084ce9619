"""Reads the checkpoints of DeepSpeed's ZeRO.

The trained weights are flat fp32 vectors in each rank's `*_optim_states.pt`, beside the optimizer's own state, which
is never read. `*_model_states.pt` lists their names and shapes in order, and holds the frozen weights and the buffers.

Stages 1 and 2 flatten each parameter group into one vector, and give each rank a slice of that.
Stage 3 gives each rank an equal slice of every parameter, padded at the end.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.dtypes import Shape, byte_size, ceil_div
from peft_materialize.formats.tensors.pickles import read_saved
from peft_materialize.formats.tensors.sources import Part, Source, Stored, Tensors

from .blocks import Chained
from .distributed import INCOMPLETE_HINT

State = dict[str, Any]
_CONVERT_HINT = "convert it with DeepSpeed's ds_to_universal.py, or save the gathered model"


@dataclass
class ZeroCheckpoint:
    """A ZeRO checkpoint's tensors, and what must be hashed to identify them without the optimizer's state."""

    tensors: Tensors
    stretches: dict[InputFile, list[range]]  # the byte ranges that hold their values
    arrangement: list[Any]  # everything else that their values depend on, as JSON


def _read(file: InputFile) -> State:
    with library_errors(f"{file.label} is cut short or damaged", INCOMPLETE_HINT):
        return dict(read_saved(file, 0, file.size, any_class=True))


def _chain(parts: Sequence[Source]) -> Source:
    return Chained((sum(part.numel for part in parts),), parts)


def _trained_in_stage_2(
    groups: list[dict[str, Shape]], ranks: list[list[Source]], paddings: list[list[int]] | None
) -> Iterator[tuple[str, Source]]:
    """Yield the trained tensors of stage 1 or 2. `ranks` has each rank's slice of each parameter group."""
    alignment = 2 * len(ranks)  # a group's vector is padded to a multiple of this
    for index, (shapes, *slices) in enumerate(zip(groups, *ranks, strict=True)):
        vector = _chain(slices)
        group_paddings = paddings[index] if paddings else [0] * len(shapes)
        offset = 0
        for (name, shape), padding in zip(shapes.items(), group_paddings, strict=True):
            if offset + math.prod(shape) > vector.numel:
                raise ValueError(f"{name} lies past the end of its group")
            yield name, Part(shape, vector, offset)
            offset += math.prod(shape) + padding
        if ceil_div(offset, alignment) != ceil_div(vector.numel, alignment):
            raise ValueError(f"a group has {vector.numel} values, and its parameters take {offset}")


def _trained_in_stage_3(groups: list[dict[str, Shape]], ranks: list[list[Source]]) -> Iterator[tuple[str, Source]]:
    """Yield the trained tensors of stage 3. `ranks` has each rank's flat vectors."""
    vectors = [_chain(parts) for parts in ranks]
    offset = 0
    for shapes in groups:
        for name, shape in shapes.items():
            slice_size = ceil_div(math.prod(shape), len(ranks))
            yield name, Chained(shape, [Part((slice_size,), vector, offset) for vector in vectors])
            offset += slice_size
    if any(vector.numel != offset for vector in vectors):
        raise ValueError(f"a rank has {vectors[0].numel} values, and its parameters take {offset}")


def _frozen_fragments(models: list[State]) -> dict[str, list[Source]]:
    """Return each rank's slice of each frozen parameter. In stages 1 and 2, one file holds them all whole."""
    names = models[0].get("frozen_param_shapes") or {}
    return {name: [model["frozen_param_fragments"][name] for model in models] for name in names}


def _buffers(model: State, stage: int | None, elsewhere: set[str]) -> Tensors:
    """Return the module's own tensors, apart from those named in `elsewhere`.

    These are the buffers. Stage 1 also leaves its frozen parameters there, which DeepSpeed's converter overlooks.
    """
    stored = {name: values for name, values in model["module"].items() if isinstance(values, Source)}
    wanted = model["buffer_names"] if stage == 3 else stored.keys() - elsewhere
    return {name: values for name, values in stored.items() if name in wanted}


def read_zero(model_files: Sequence[InputFile], optimizer_files: Sequence[InputFile]) -> ZeroCheckpoint:
    """Read a checkpoint's headers, given its two kinds of file in the order of their ranks."""
    models = [_read(file) for file in model_files]
    optimizers = [_read(file)["optimizer_state_dict"] for file in optimizer_files]
    stage = optimizers[0].get("zero_stage")
    if not isinstance(stage, int | None):
        stage = stage.arguments[0]  # the stand-in for a member of an enum
    _require_all_ranks(models, optimizers, stage, model_files[0].label)

    groups = models[0]["param_shapes"]
    paddings = optimizers[0].get("param_alignment_paddings")
    if stage == 3:
        ranks = [optimizer["fp32_flat_groups"] for optimizer in optimizers]
        trained = dict(_trained_in_stage_3(groups, ranks))
    else:
        ranks = [optimizer["single_partition_of_fp32_groups"] for optimizer in optimizers]
        trained = dict(_trained_in_stage_2(groups, ranks, paddings))
    fragments = _frozen_fragments(models)
    frozen = {name: Chained(models[0]["frozen_param_shapes"][name], parts) for name, parts in fragments.items()}
    tied = models[0].get("shared_params") or {}
    buffers = _buffers(models[0], stage, elsewhere={*frozen, *tied, *trained})
    tensors: Tensors = {**buffers, **frozen, **trained}
    tensors |= {name: tensors[owner] for name, owner in tied.items() if owner in tensors}

    stored = list(buffers.values())
    for parts in (*fragments.values(), *ranks):
        stored += parts
    listing = [(name, source.shape, source.dtype) for name, source in tensors.items()]
    return ZeroCheckpoint(tensors, _byte_ranges(stored, model_files, optimizer_files), [stage, listing, paddings, tied])


def _require_all_ranks(models: list[State], optimizers: list[State], stage: int | None, label: str) -> None:
    """Raise unless the files are those of every rank of a run without expert parallelism."""
    partition_count = optimizers[0]["partition_count"]
    rank_counts = set(partition_count) if isinstance(partition_count, list) else {partition_count}
    if len(rank_counts) > 1 or models[0].get("ds_autoep_layers") or models[0].get("autoep_layers"):
        raise MaterializeError(f"{label} is from a run with expert parallelism, which is not supported", _CONVERT_HINT)
    expected_models = len(optimizers) if stage == 3 else 1
    if rank_counts != {len(optimizers)} or len(models) != expected_models:
        found = min(len(optimizers), len(models)) if stage == 3 else len(optimizers)
        raise MaterializeError(
            f"{label} is from a run of {max(rank_counts)} ranks, and has the files of {found}", INCOMPLETE_HINT
        )


def _byte_ranges(
    parts: list[Source], model_files: Sequence[InputFile], optimizer_files: Sequence[InputFile]
) -> dict[InputFile, list[range]]:
    """Return the byte ranges of each file that hold the values of `parts`."""
    ranges: dict[InputFile, list[range]] = {file: [] for file in (*model_files, *optimizer_files)}
    for part in parts:
        if isinstance(part, Stored):
            ranges[part.file].append(range(part.offset, part.offset + byte_size(part.numel, part.dtype)))
        else:  # It is not contiguous. That is rare enough to hash the whole model files.
            ranges |= {file: [range(file.size)] for file in model_files}
    return ranges
