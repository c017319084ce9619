"""Lining up two model folders that store the same parameters under other names."""

from typing import Any, NamedTuple

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.configs import untied
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import Tensors, same_values
from peft_materialize.merge.inputs.base import Base


class Pair(NamedTuple):
    a: Tensors
    b: Tensors
    config: dict[str, Any]  # for the blend


def with_prefix_of(a: Tensors, b: Tensors) -> Tensors:
    """B under A's names, where one was saved as a backbone alone and the other under its `model.` or `bert.`."""
    namings = [{name: name for name in b}]
    for prefix in sorted({name.partition(".")[0] + "." for name in (*a, *b) if "." in name}):
        namings.append({name: name.removeprefix(prefix) for name in b})
        namings.append({name: name if name in a else prefix + name for name in b})
    best = max(namings, key=lambda naming: len(a.keys() & naming.values()))
    return {best[name] if best[name] in a and best[name] not in b else name: source for name, source in b.items()}


def line_up(first: Base, second: Base) -> Pair:
    """Where one model stores its head and the other ties it, that one's embedding is its head."""
    a, config = first.tensors, first.config
    b = with_prefix_of(a, second.tensors)
    if a.keys() == b.keys() or not a.keys() & b.keys():
        return Pair(a, b, config)
    try:
        ours, theirs = declared_layout(config, None, a, None), declared_layout(second.config, None, b, None)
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
    if ours.unties_by_config and any(not same_values(b[name], b.get(own, a[own])) for name, own in lacking.items()):
        config = untied(config)
    in_a = {name: a[own] for name, own in lacking.items()}
    in_b = {name: b[own] for name, own in _stand_ins(b, theirs, ours).items()}
    return Pair(a | in_a, b | in_b, config)


def _stand_ins(tensors: Tensors, layout: Layout, their_layout: Layout) -> dict[str, str]:
    """Names that only the other model stores -> the tensor that this one has them tied to."""
    return {
        name: own
        for name, placement in their_layout.placements.items()
        if name not in tensors
        for tied in layout.tied_with(placement.parameter)
        for own in layout.stored_as.get(tied, [])
        if tied != placement.parameter
    }
