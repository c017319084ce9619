"""Rounds a base's layers as bitsandbytes did when the trainer loaded them."""

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.architecture.quantizable import quantized_parameters
from peft_materialize.formats.quantization.dequantized import Transposed, View
from peft_materialize.formats.quantization.on_load import OnLoad, as_loaded
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Part, Tensors, transposed

from .disk_names import part_of, whole_parameter

_BLOCK = 64


def quantized_on_load(floats: Tensors, layout: Layout, how: OnLoad, label: str) -> Tensors:
    """Return the base's tensors with the values that the trainer had in memory."""
    tensors = dict(floats)
    for parameter in quantized_parameters(layout, how.skipped):
        for name in layout.stored_as.get(parameter, []):
            source = tensors[name]
            if not layout.placements[name].whole and source.shape[-1] % _BLOCK:
                raise _blocks_unknown(name, label)
            if layout.modules[parameter.removesuffix(".weight")] == "conv1d":
                tensors[name] = Transposed(as_loaded(transposed(source), how.kind))
            elif source.dtype in FLOATS and len(source.shape) == 2:
                tensors[name] = as_loaded(source, how.kind)
    if how.experts:
        for parameter, shape in layout.shapes.items():
            if len(shape) == 3 and "expert" in parameter.lower():
                tensors |= _quantized_experts(parameter, floats, layout, how.experts, label)
    return tensors


def _quantized_experts(parameter: str, floats: Tensors, layout: Layout, kind: str, label: str) -> Tensors:
    """A layer's experts are quantized as one fused parameter, though the files may hold a tensor for each."""
    if parameter in layout.rearranged_on_load:
        raise _blocks_unknown(parameter, label)
    fused = whole_parameter(parameter, floats, layout)
    experts, rows, columns = fused.shape
    as_matrix = as_loaded(Part((experts * rows, columns), fused, 0), kind)
    quantized = Part(fused.shape, as_matrix, 0)
    return {
        name: View(part_of(quantized, layout.placements[name], floats[name].shape), as_matrix.stated_dtype)
        for name in layout.stored_as[parameter]
    }


def _blocks_unknown(name: str, label: str) -> MaterializeError:
    return MaterializeError(
        f"{label}: {name} is rearranged on loading, so its blocks of {_BLOCK} weights are unknown",
        "save the quantized model, and pass it as --base",
    )
