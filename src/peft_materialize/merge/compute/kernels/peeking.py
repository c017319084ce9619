"""Computes a few unrounded values of a planned tensor, to compare with the fingerprints in a trainer's record.

For a plain LoRA, this needs no torch and reads only those values of the base.
"""

from collections.abc import Sequence
from typing import Any

import numpy

from peft_materialize.formats.tensors.dtypes import DTYPES, ceil_div
from peft_materialize.formats.tensors.sources import Source, Stored
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import PlannedTensor


def values_at(tensor: PlannedTensor, starts: Sequence[int], length: int) -> Any:
    """Return runs of `length` merged values, as a numpy array of fp32 with one row for each run.

    `starts` has each run's offset in the flattened tensor. A run must lie within one row.
    """
    _, rows, columns = tensor.grid
    edits = [(edit, change.strength) for change in tensor.changes for edit in change.edits]
    loras = [(edit, strength) for edit, strength in edits if isinstance(edit, LowRank)]
    if len(loras) < len(edits):
        return _by_torch(tensor, starts, length)
    values = numpy.stack([_unedited(tensor.source, start, length) for start in starts])
    for matrix in {start // (rows * columns) for start in starts}:
        for edit, strength in loras:
            left, right = edit.factors(matrix, rows, lambda source, start, stop: source.floats(start, stop))
            for run, start in zip(values, starts, strict=True):
                row, column = divmod(start - matrix * rows * columns, columns)
                if 0 <= row < rows:
                    run += strength * edit.scale * (left[row] @ right[:, column : column + length])
    return values


def _unedited(source: Source, start: int, length: int) -> Any:
    if not isinstance(source, Stored):
        return source.floats(start, start + length)
    data = source.read_bytes(start, start + length)  # `floats` would fetch a whole block of a remote file
    if source.dtype == "BF16":
        return (numpy.frombuffer(data, "uint16").astype("uint32") << 16).view("float32")
    return numpy.frombuffer(data, DTYPES[source.dtype][0]).astype("float32")


def _by_torch(tensor: PlannedTensor, starts: Sequence[int], length: int) -> Any:
    import torch

    from .precision import exact_arithmetic
    from .tiles import TorchWriter

    _, rows, columns = tensor.grid
    runs = []
    with exact_arithmetic():
        renderer = TorchWriter(tensor, torch.device("cpu"))
        for start in starts:
            row_in_stack, column = divmod(start, columns)
            matrix, row = divmod(row_in_stack, rows)
            _, after = renderer.edited_rows(matrix, row, ceil_div(length, columns))
            runs.append(after.reshape(-1)[column : column + length].float().numpy().copy())
    return numpy.stack(runs)
