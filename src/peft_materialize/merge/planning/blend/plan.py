"""Plans a blend, in which each tensor lies between its value in model A and its value in model B."""

import re

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Source, Tensors, same_values
from peft_materialize.merge.compute.edits import Interpolate
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor, output_dtype

# The names of the scales and tables of a quantized tensor. `holder` is that tensor or its module.
_SCALES = re.compile(r"(?P<holder>.+?)[._](\w*scale\w*|\w*absmax|\w*quant_map|SCB|biases)")


def plan_blend(a: Tensors, b: Tensors, alpha: float, spherical: bool, wanted_dtype: str) -> Plan:
    """Plan the blend that is A at `alpha` 0 and B at 1. A tensor that only one model has is copied.

    A tensor that cannot be blended keeps A's values, with a finding unless B's are the same.
    """
    _require_same_architecture(a, b)
    quantized = _quantized_holders(a) | _quantized_holders(b)
    only_in_b = {name: source for name, source in b.items() if name not in a}
    planned = {}
    findings: list[Finding] = []
    for name, source in (a | only_in_b).items():
        dtype = output_dtype(source, wanted_dtype)
        other = b.get(name, source)
        changes: tuple[Change, ...] = ()
        if other is source:
            pass
        elif other.shape != source.shape:
            message = f"{name} is {list(source.shape)} in A and {list(other.shape)} in B: A's is kept"
            findings.append(finding("blend-keeps-a", message))
        elif source.dtype not in FLOATS or other.dtype not in FLOATS:
            if not same_values(source, other):
                findings.append(finding("blend-keeps-a", f"{name} is not a float tensor: A's is kept"))
        elif _is_scale_of(name, quantized):
            if alpha != 0 and not same_values(source, other):
                findings.append(finding("blend-of-quantized", f"{name} belongs to a quantized tensor: A's is kept"))
        elif alpha == 1:
            source = other
        elif alpha != 0:
            changes = (Change((Interpolate(other, alpha, spherical),)),)
        planned[name] = PlannedTensor(name, source, dtype, changes, flat=True)
    return Plan(planned, {}, findings=tuple(findings))


def _require_same_architecture(a: Tensors, b: Tensors) -> None:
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


def _quantized_holders(tensors: Tensors) -> set[str]:
    """Return the names of the matrices of codes, and of their modules."""

    def is_matrix_of_codes(source: Source) -> bool:
        return source.dtype not in FLOATS and len(source.shape) > 1

    names = {name for name, source in tensors.items() if is_matrix_of_codes(source)}
    return names | {name.rpartition(".")[0] for name in names}


def _is_scale_of(name: str, holders: set[str]) -> bool:
    match = _SCALES.fullmatch(name)
    return match is not None and match["holder"] in holders
