"""A few values of a planned tensor, unrounded. The usual cases need no torch, and read only those values."""

from collections.abc import Sequence
from typing import Any

import numpy

from peft_materialize.formats.tensors.dtypes import DTYPES
from peft_materialize.formats.tensors.sources import Source, Stored
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import PlannedTensor


def values_at(tensor: PlannedTensor, starts: Sequence[int], length: int) -> Any:
    """(runs, length) in fp32. Each run starts at an offset in the flattened tensor, and stays inside one row."""
    _, rows, columns = tensor.grid
    edits = [(edit, change.strength) for change in tensor.changes for edit in change.edits]
    products = [(edit, strength) for edit, strength in edits if isinstance(edit, LowRank)]
    if len(products) < len(edits):
        return _by_torch(tensor, starts, length)
    values = numpy.stack([_unedited(tensor.source, start, length) for start in starts])
    for matrix in {start // (rows * columns) for start in starts}:
        for edit, strength in products:
            left, right = edit.factors(matrix, rows, lambda source, start, stop: source.floats(start, stop))
            for run, start in zip(values, starts, strict=True):
                row, column = divmod(start - matrix * rows * columns, columns)
                if 0 <= row < rows:
                    run += strength * edit.scale * (left[row] @ right[:, column : column + length])
    return values


def _unedited(source: Source, start: int, length: int) -> Any:
    if not isinstance(source, Stored):
        return source.floats(start, start + length)
    data = source.file.read(source.offset + start * source.itemsize, length * source.itemsize)  # no whole block
    if source.dtype == "BF16":
        return (numpy.frombuffer(data, "uint16").astype("uint32") << 16).view("float32")
    return numpy.frombuffer(data, DTYPES[source.dtype][0]).astype("float32")


def _by_torch(tensor: PlannedTensor, starts: Sequence[int], length: int) -> Any:
    import torch

    from .precision import exact_arithmetic
    from .tiles import Renderer

    (_, rows, columns), runs = tensor.grid, []
    with exact_arithmetic():
        renderer = Renderer(tensor, torch.device("cpu"))
        for start in starts:
            row, column = divmod(start, columns)
            _, after = renderer.edited_rows(*divmod(row, rows), -(-length // columns))
            runs.append(after.reshape(-1)[column : column + length].float().numpy().copy())
    return numpy.stack(runs)
