"""Planning a blend: each tensor between its value in A and its value in B."""

import math
import re
from dataclasses import dataclass

from ..errors import MaterializeError
from ..plan.edits import Edit, Matrix, Step
from ..plan.plan import Change, Plan, PlannedTensor, output_dtype
from ..tensors.sources import FLOATS, Source

# Below this sin θ, SLERP's weights are LERP's to 1e-6, or, for opposite vectors, above a thousand.
_LEAST_SINE = 1e-3
_SCALES = re.compile(r"(?P<holder>.+?)[._](\w*scale\w*|\w*absmax|\w*quant_map|SCB|biases)")


@dataclass(frozen=True)
class Interpolate(Edit):
    """LERP: (1 − α)·a + α·b. SLERP: sin((1 − α)θ)/sin θ · a + sin(αθ)/sin θ · b, with θ the angle between them."""

    other: Source
    alpha: float
    spherical: bool

    def start(self, matrix: Matrix) -> Step:
        own, others = 1 - self.alpha, self.alpha
        if self.spherical and math.sin(angle := self._angle(matrix)) > _LEAST_SINE:
            own, others = (math.sin(share * angle) / math.sin(angle) for share in (own, others))
        return Step(lambda tile, row: tile.mul_(own).add_(matrix.rows_of(self.other, row, tile), alpha=others), True)

    def _angle(self, matrix: Matrix) -> float:
        """0 if it has none. Sums in fp64 give θ to about 1e-8, where fp32 cannot tell close checkpoints apart."""
        aa = ab = bb = 0.0
        for tile, row in matrix.scan():
            a, b = tile.view(-1).double(), matrix.rows_of(self.other, row, tile).view(-1).double()
            aa, ab, bb = aa + float(a.dot(a)), ab + float(a.dot(b)), bb + float(b.dot(b))
        lengths = math.sqrt(aa) * math.sqrt(bb)
        return math.acos(max(-1.0, min(1.0, ab / lengths))) if 0 < lengths < math.inf else 0.0


def plan_blend(a: dict[str, Source], b: dict[str, Source], alpha: float, method: str) -> Plan:
    if not a.keys() & b.keys():
        raise MaterializeError(
            f"the two models have no tensor in common: one starts with {min(a, default='nothing')}, "
            f"the other with {min(b, default='nothing')}",
            "blend two checkpoints of one architecture",
        )
    plan = Plan({}, {})
    packed = {
        holder
        for tensors in (a, b)
        for name, source in tensors.items()
        if source.dtype not in FLOATS and len(source.shape) > 1
        for holder in (name, name.rpartition(".")[0])
    }
    for name, source in (a | {name: source for name, source in b.items() if name not in a}).items():
        dtype, other, changes = output_dtype(source, "auto"), b.get(name, source), None
        if other is source:
            pass
        elif other.shape != source.shape:
            plan.warnings.append(f"{name} is {list(source.shape)} in A and {list(other.shape)} in B: A's is kept")
        elif source.dtype not in FLOATS or other.dtype not in FLOATS:
            plan.warnings.append(f"{name} is not a float tensor: A's is kept")
        elif (match := _SCALES.fullmatch(name)) and match["holder"] in packed:
            plan.warnings.append(f"{name} belongs to a quantized tensor: A's is kept")
        elif alpha == 1:
            source = other
        elif alpha != 0:
            changes = (Change((Interpolate(other, alpha, method == "slerp"),)),)
        plan.tensors[name] = PlannedTensor(name, source, dtype, changes or (), flat=True)
    plan.facts = {"only_in_a": sorted(a.keys() - b.keys()), "only_in_b": sorted(b.keys() - a.keys())}
    return plan
