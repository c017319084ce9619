"""Planning a blend: each tensor between its value in A and its value in B."""

import re

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import finding
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Tensors, same_values
from peft_materialize.merge.compute.edits import Interpolate
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor, output_dtype

_SCALES = re.compile(r"(?P<holder>.+?)[._](\w*scale\w*|\w*absmax|\w*quant_map|SCB|biases)")


def plan_blend(a: Tensors, b: Tensors, alpha: float, spherical: bool, wanted_dtype: str) -> Plan:
    if not a.keys() & b.keys():
        raise MaterializeError(
            f"the two models have no tensor in common: one starts with {min(a, default='nothing')}, "
            f"the other with {min(b, default='nothing')}",
            "blend two checkpoints of one architecture",
        )
    if all(a[name].shape != b[name].shape for name in a.keys() & b.keys()):
        name = min(a.keys() & b.keys())
        raise MaterializeError(
            f"every shape differs between the two models: {name} is {list(a[name].shape)} in A "
            f"and {list(b[name].shape)} in B",
            "blend two checkpoints of one architecture and size",
        )
    planned, findings = {}, []
    packed = {
        holder
        for tensors in (a, b)
        for name, source in tensors.items()
        if source.dtype not in FLOATS and len(source.shape) > 1
        for holder in (name, name.rpartition(".")[0])
    }
    for name, source in (a | {name: source for name, source in b.items() if name not in a}).items():
        dtype, other, changes = output_dtype(source, wanted_dtype), b.get(name, source), None
        if other is source:
            pass
        elif other.shape != source.shape:
            message = f"{name} is {list(source.shape)} in A and {list(other.shape)} in B: A's is kept"
            findings.append(finding("blend-keeps-a", message))
        elif source.dtype not in FLOATS or other.dtype not in FLOATS:
            if not same_values(source, other):
                findings.append(finding("blend-keeps-a", f"{name} is not a float tensor: A's is kept"))
        elif (match := _SCALES.fullmatch(name)) and match["holder"] in packed:
            if alpha != 0 and not same_values(source, other):
                findings.append(finding("blend-of-quantized", f"{name} belongs to a quantized tensor: A's is kept"))
        elif alpha == 1:
            source = other
        elif alpha != 0:
            changes = (Change((Interpolate(other, alpha, spherical),)),)
        planned[name] = PlannedTensor(name, source, dtype, changes or (), flat=True)
    return Plan(planned, {}, findings=tuple(findings))
