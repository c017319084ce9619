"""Lines up two models for a blend, where they store the same parameters under different names."""

from typing import Any, NamedTuple

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.configs import untied
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import Tensors, same_values
from peft_materialize.merge.inputs.base import Base


class Pair(NamedTuple):
    """The tensors of the two models under the same names, and the config for their blend."""

    a: Tensors
    b: Tensors
    config: dict[str, Any]


def with_prefix_of(a: Tensors, b: Tensors) -> Tensors:
    """Rename B's tensors to A's names, if one is a bare backbone and the other has a prefix such as `model.`."""
    namings = [{name: name for name in b}]
    for prefix in sorted({name.partition(".")[0] + "." for name in (*a, *b) if "." in name}):
        namings.append({name: name.removeprefix(prefix) for name in b})
        namings.append({name: name if name in a else prefix + name for name in b})
    best = max(namings, key=lambda naming: len(a.keys() & naming.values()))
    return {best[name] if best[name] in a and best[name] not in b else name: source for name, source in b.items()}


def line_up(first: Base, second: Base) -> Pair:
    """Match the tensors of two models. If only one stores its head, the other's tied embedding stands in for that."""
    a = first.tensors
    config = first.config
    b = with_prefix_of(a, second.tensors)
    if a.keys() == b.keys() or not a.keys() & b.keys():
        return Pair(a, b, config)
    try:
        ours = declared_layout(config, None, a, None)
        theirs = declared_layout(second.config, None, b, None)
    except MaterializeError:  # a blend needs no more than names
        return Pair(a, b, config)
    for parameter in sorted(ours.stored_as.keys() & theirs.stored_as.keys()):
        if set(ours.stored_as[parameter]).isdisjoint(theirs.stored_as[parameter]):
            raise MaterializeError(
                f"{first.label} stores {parameter} as {ours.stored_as[parameter][0]}, "
                f"and {second.label} as {theirs.stored_as[parameter][0]}",
                "load both with transformers and save them again, so that they have one layout",
            )
    lacking = _stand_ins(a, ours, theirs)
    # If B's head differs from its embedding, the blend's will too, and so cannot be tied as A's is.
    if ours.unties_by_config and any(not same_values(b[name], b.get(own, a[own])) for name, own in lacking.items()):
        config = untied(config)
    in_a = {name: a[own] for name, own in lacking.items()}
    in_b = {name: b[own] for name, own in _stand_ins(b, theirs, ours).items()}
    return Pair(a | in_a, b | in_b, config)


def _stand_ins(tensors: Tensors, layout: Layout, their_layout: Layout) -> dict[str, str]:
    """Map each name that only the other model stores to the tensor that this model has tied it to."""
    return {
        name: own
        for name, placement in their_layout.placements.items()
        if name not in tensors
        for tied in layout.tied_with(placement.parameter)
        for own in layout.stored_as.get(tied, [])
        if tied != placement.parameter
    }
