"""DeepSpeed's ZeRO. The trained weights are fp32 vectors in each rank's `*_optim_states.pt`, beside the optimizer's
state, which is never read. `*_model_states.pt` names them in order, and holds the frozen weights and the buffers.

Stages 1 and 2 join a parameter group into one vector, and give each rank a stretch of that.
Stage 3 gives each rank an equal stretch of every parameter, padded at the end.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.dtypes import Shape, byte_size
from peft_materialize.formats.tensors.pickles import read_saved
from peft_materialize.formats.tensors.sources import Part, Source, Stored, Tensors

from .blocks import Chained
from .distributed import AGAIN

State = dict[str, Any]
_UNIVERSAL = "convert it with DeepSpeed's ds_to_universal.py, or save the gathered model"


@dataclass
class Zero:
    tensors: Tensors
    stretches: dict[InputFile, list[range]]  # the bytes that hold their values
    arrangement: list[Any]  # all else that decides them, as JSON


def _read(file: InputFile) -> State:
    with library_errors(f"{file.label} is cut short or damaged", AGAIN):
        return dict(read_saved(file, 0, file.size, any_class=True))


def _chain(parts: Sequence[Source]) -> Source:
    return Chained((sum(part.numel for part in parts),), parts)


def _trained_in_stage_2(
    groups: list[dict[str, Shape]], ranks: list[list[Source]], paddings: list[list[int]] | None
) -> Iterator[tuple[str, Source]]:
    step = 2 * len(ranks)  # a vector is padded to a multiple of this
    for index, (shapes, *parts) in enumerate(zip(groups, *ranks, strict=True)):
        vector, at = _chain(parts), 0
        for (name, shape), padding in zip(
            shapes.items(), paddings[index] if paddings else [0] * len(shapes), strict=True
        ):
            if at + math.prod(shape) > vector.numel:
                raise ValueError(f"{name} lies past the end of its group")
            yield name, Part(shape, vector, at)
            at += math.prod(shape) + padding
        if -(-at // step) != -(-vector.numel // step):
            raise ValueError(f"a group has {vector.numel} values, and its parameters take {at}")


def _trained_in_stage_3(groups: list[dict[str, Shape]], ranks: list[list[Source]]) -> Iterator[tuple[str, Source]]:
    vectors, at = list(map(_chain, ranks)), 0
    for name, shape in (item for shapes in groups for item in shapes.items()):
        share = -(-math.prod(shape) // len(ranks))
        yield name, Chained(shape, [Part((share,), vector, at) for vector in vectors])
        at += share
    if any(vector.numel != at for vector in vectors):
        raise ValueError(f"a rank has {vectors[0].numel} values, and its parameters take {at}")


def _fragments(models: list[State]) -> dict[str, list[Source]]:
    """Of the frozen parameters. Stages 1 and 2 have one file of model states, with each of them whole."""
    names = models[0].get("frozen_param_shapes") or {}
    return {name: [model["frozen_param_fragments"][name] for model in models] for name in names}


def _untrained(model: State, stage: int | None, elsewhere: set[str]) -> Tensors:
    """The buffers. Stage 1 also leaves its frozen parameters there, where DeepSpeed's converter does not look."""
    stored = {name: values for name, values in model["module"].items() if isinstance(values, Source)}
    wanted = model["buffer_names"] if stage == 3 else stored.keys() - elsewhere
    return {name: values for name, values in stored.items() if name in wanted}


def read_zero(model_files: Sequence[InputFile], optimizer_files: Sequence[InputFile]) -> Zero:
    """Both in the order of their ranks. Only headers are read here."""
    models, label = list(map(_read, model_files)), model_files[0].label
    optimizers = [_read(file)["optimizer_state_dict"] for file in optimizer_files]
    first, stage, count = models[0], optimizers[0].get("zero_stage"), optimizers[0]["partition_count"]
    stage = stage if isinstance(stage, int | None) else stage.arguments[0]  # a member of an enum
    counts = set(count) if isinstance(count, list) else {count}
    if len(counts) > 1 or first.get("ds_autoep_layers") or first.get("autoep_layers"):
        raise MaterializeError(f"{label} is from a run with expert parallelism, which is not supported", _UNIVERSAL)
    if counts != {len(optimizers)} or len(models) != (len(optimizers) if stage == 3 else 1):
        found = min(len(optimizers), len(models)) if stage == 3 else len(optimizers)
        raise MaterializeError(f"{label} is from a run of {max(counts)} ranks, and has the files of {found}", AGAIN)
    groups, paddings = first["param_shapes"], optimizers[0].get("param_alignment_paddings")
    ranks = [one["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"] for one in optimizers]
    frozen, frozen_shapes = _fragments(models), first.get("frozen_param_shapes") or {}
    shared = first.get("shared_params") or {}
    buffers = _untrained(first, stage, {*frozen, *shared, *(name for shapes in groups for name in shapes)})
    tensors = buffers | {name: Chained(frozen_shapes[name], parts) for name, parts in frozen.items()}
    tensors |= _trained_in_stage_3(groups, ranks) if stage == 3 else _trained_in_stage_2(groups, ranks, paddings)
    tensors |= {name: tensors[owner] for name, owner in shared.items() if owner in tensors}
    stored = [*buffers.values(), *(part for parts in (*frozen.values(), *ranks) for part in parts)]
    stretches: dict[InputFile, list[range]] = {file: [] for file in (*model_files, *optimizer_files)}
    for part in stored:
        if isinstance(part, Stored):
            stretches[part.file].append(range(part.offset, part.offset + byte_size(part.numel, part.dtype)))
        else:  # not contiguous, which is rare enough to hash the model states whole
            stretches |= {file: [range(file.size)] for file in model_files}
    listed = [(name, source.shape, source.dtype) for name, source in tensors.items()]
    return Zero(tensors, stretches, [stage, listed, paddings, shared])
