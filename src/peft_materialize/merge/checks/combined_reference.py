"""The reference of `--combine`: PEFT merges each adapter on its own, and PEFT's functions join the changes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from peft_materialize.common.options.recipe import WhatToMerge
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.merge.compute.kernels.combining import dare_mask
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.base import Base

from .reference import Loader, merge_with_peft, plain_base


class _Matrix(NamedTuple):
    """A view of a parameter. TIES trims each matrix by itself, and DARE's mask depends on where it is stored."""

    values: Tensor
    seed: str  # of the stored tensor that holds it
    offset: int  # in that tensor


def combined_model(base: Base, bindings: list[Binding], recipe: WhatToMerge, plan: Plan, load: Loader) -> Any:
    """Load the base, and add the adapters' changes to it, joined as `recipe.combine` says."""
    last = bindings[-1]
    model = plain_base(base, [last], load)
    before = model.state_dict()
    changes_by_adapter = [_changes_of(base, binding, load, before) for binding in bindings]
    for parameter in sorted(set[str]().union(*changes_by_adapter)):
        no_change = torch.zeros_like(before[parameter], device="cpu")
        changes = [by_name.pop(parameter, no_change) for by_name in changes_by_adapter]
        total = torch.stack(changes).mean(0)  # the mean stays in the rows that the base lacks
        old_rows = slice(last.resized[parameter]) if parameter in last.resized else ...
        seed = _seed_of(parameter, last.layout, plan)
        targets = _stored_matrices(total[old_rows], parameter, base, last.layout, seed)
        parts = [_stored_matrices(change[old_rows], parameter, base, last.layout, seed) for change in changes]
        for target, *matrices in zip(targets, *parts, strict=True):
            if target.values.numel():
                target.values.copy_(_join(matrices, recipe))
        _set_tensor(model, parameter, before[parameter] + total.to(before[parameter].device))
    return model


def _changes_of(base: Base, binding: Binding, load: Loader, before: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return what one adapter adds to each tensor that it changes, on the CPU."""
    model = plain_base(base, [binding], load)
    merge_with_peft(model, binding)
    after = model.state_dict()
    changes = {}
    for name, old in before.items():
        if not old.is_floating_point():
            continue
        new = after[name].to(old.device)  # a device map may place a second model otherwise
        if not new.equal(old):
            changes[name] = (new - old).cpu()
    return changes


def _stored_matrices(values: Tensor, parameter: str, base: Base, layout: Layout, seed: str) -> list[_Matrix]:
    """Cut a parameter into the matrices that it is stored as, such as one for each expert."""
    pieces = {}
    for name in layout.stored_as.get(parameter, []):
        placement = layout.placements[name]
        if placement.whole:
            continue
        if placement.transposed:
            pieces[name] = values.mT
        else:
            holder = values if placement.expert is None else values[placement.expert]
            pieces[name] = holder[placement.row : placement.row + base.tensors[name].shape[0]]
    matrices = []
    for name, piece in (pieces or {seed: values}).items():
        stack = piece if piece.ndim == 3 else [piece]
        for index, matrix in enumerate(stack):
            matrices.append(_Matrix(matrix, name, index * matrix.numel()))
    return matrices


def _join(matrices: list[_Matrix], recipe: WhatToMerge) -> Any:
    """Join the adapters' changes to one matrix."""
    from peft.utils import merge_utils

    weights = torch.tensor(recipe.scale)
    density = recipe.density or 1.0
    changes = [matrix.values for matrix in matrices]
    if recipe.combine == "ties":
        return merge_utils.ties([change.contiguous() for change in changes], weights, density)
    if recipe.combine == "dare":  # the random choice is all that is shared with the merge
        for index, (change, seed, offset) in enumerate(matrices):
            mask = dare_mask(seed, index, offset, change.numel(), density).view(change.shape)
            changes[index] = change * mask / density
    return merge_utils.task_arithmetic(changes, weights / len(changes))


def _seed_of(parameter: str, layout: Layout, plan: Plan) -> str:
    """Return the seed of the output tensor that holds the parameter, or one that it is tied to."""
    tensors = (plan.as_floats or plan).tensors
    placements = layout.published | layout.placements
    stored_names = {placement.parameter: name for name, placement in placements.items() if name in tensors}
    name = parameter
    for candidate in (parameter, *layout.tied_with(parameter)):
        if candidate in stored_names:
            name = stored_names[candidate]
            break
    if name in tensors:
        return tensors[name].seed or name
    return name


def _set_tensor(model: Any, name: str, values: Tensor) -> None:
    """Put a new tensor in the place of the old one, so that tied parameters can part."""
    module_name, _, leaf = name.rpartition(".")
    module = model.get_submodule(module_name)
    if isinstance(getattr(module, leaf), torch.nn.Parameter):
        values = torch.nn.Parameter(values, requires_grad=False)
    setattr(module, leaf, values)
