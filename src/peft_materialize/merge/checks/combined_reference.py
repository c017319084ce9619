"""The reference of `--combine`: PEFT merges each adapter on its own, and PEFT's functions join the changes."""

from typing import Any

import torch
from torch import Tensor

from peft_materialize.common.options.recipe import WhatToMerge
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.merge.compute.kernels.combining import dare_mask
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.live import attach
from peft_materialize.merge.inputs.base import Base

from .reference import Loader, plain_base


def _changes(base: Base, binding: Binding, load: Loader, before: dict[str, Tensor]) -> dict[str, Tensor]:
    model = plain_base(base, [binding], load)
    if (live := attach(model, binding)) is not model:
        live.merge_and_unload()
    after = model.state_dict()
    return {
        name: after[name] - old
        for name, old in before.items()
        if old.is_floating_point() and not after[name].equal(old)
    }


def _matrices(values: Tensor, parameter: str, base: Base, layout: Layout, seed: str) -> list[tuple[Tensor, str, int]]:
    """Views of a parameter, cut as it is stored. Each comes with its tensor's seed, and its offset in that tensor."""
    pieces = [(values, seed)]
    if names := [name for name in layout.stored_as.get(parameter, []) if not layout.placements[name].whole]:
        pieces = []
        for name in names:
            place = layout.placements[name]
            holder = values if place.expert is None else values[place.expert]
            rows = slice(place.row, place.row + base.tensors[name].shape[0])
            pieces.append((values.mT if place.transposed else holder[rows], name))
    return [
        (matrix, name, index * matrix.numel())
        for piece, name in pieces
        for index, matrix in enumerate(piece if piece.ndim == 3 else [piece])
    ]


def _joined(changes: list[Tensor], seed: str, start: int, recipe: WhatToMerge) -> Tensor:
    from peft.utils import merge_utils

    weights, density = torch.tensor(recipe.scale), recipe.density or 1.0
    if recipe.combine == "ties":
        return merge_utils.ties([change.contiguous() for change in changes], weights, density)  # type: ignore[no-any-return]
    if recipe.combine == "dare":  # the random choice is all that is shared with the merge
        masks = [
            dare_mask(seed, index, start, one.numel(), density).view(one.shape) for index, one in enumerate(changes)
        ]
        changes = [change * mask / density for change, mask in zip(changes, masks, strict=True)]
    return merge_utils.task_arithmetic(changes, weights / len(changes))  # type: ignore[no-any-return]


def combined_model(base: Base, bindings: list[Binding], recipe: WhatToMerge, plan: Plan, load: Loader) -> Any:
    model, layout = plain_base(base, bindings[-1:], load), bindings[-1].layout
    before = model.state_dict()
    found = [_changes(base, binding, load, before) for binding in bindings]
    for parameter in sorted({name for changes in found for name in changes}):
        changes = [one.pop(parameter, torch.zeros_like(before[parameter])) for one in found]
        total = torch.stack(changes).mean(0)  # which stays in the rows that the base lacks
        old = slice(bindings[-1].resized[parameter]) if parameter in bindings[-1].resized else ...
        seed = _seed(parameter, layout, plan)
        cut = [_matrices(one[old], parameter, base, layout, seed) for one in (total, *changes)]
        for (target, name, start), *parts in zip(*cut, strict=True):
            if target.numel():
                target.copy_(_joined([part[0] for part in parts], name, start, recipe))
        module, _, leaf = parameter.rpartition(".")
        values = before[parameter] + total  # a new tensor, so that tied parameters can part
        is_parameter = isinstance(getattr(model.get_submodule(module), leaf), torch.nn.Parameter)
        setattr(model.get_submodule(module), leaf, torch.nn.Parameter(values, False) if is_parameter else values)
    return model


def _seed(parameter: str, layout: Layout, plan: Plan) -> str:
    """Of the output tensor that holds the parameter, or one that it is tied to."""
    tensors = (plan.as_floats or plan).tensors
    names = {place.parameter: name for name, place in (layout.published | layout.placements).items() if name in tensors}
    name = next((names[one] for one in (parameter, *layout.tied_with(parameter)) if one in names), parameter)
    return tensors[name].seed or name if name in tensors else name
