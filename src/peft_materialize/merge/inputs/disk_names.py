"""Converts between a model's parameters in memory and its tensors on disk."""

import re

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.shards.blocks import join_blocks
from peft_materialize.formats.tensors.sources import Part, Source, Tensors, same_values, transposed

# What torch.compile, FSDP and activation checkpointing put into a name. DDP puts `module.` before it.
WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_fully_sharded_module")
_WRAPPER = re.compile(rf"^(?:(?:module|{'|'.join(WRAPPERS)})\.)+|(?<=\.)(?:{'|'.join(WRAPPERS)})\.")


def has_wrappers(state: Tensors) -> bool:
    """Return whether any name has a part that a training wrapper put there."""
    return any(map(_WRAPPER.search, state))


def without_wrappers(state: Tensors) -> Tensors:
    """Return the tensors by the names that the plain model gives them."""
    plain: Tensors = {}
    for name, source in state.items():
        plain_name = _WRAPPER.sub("", name)
        if plain_name in plain and not same_values(plain[plain_name], source):
            raise MaterializeError(
                f"{name} and another tensor are both {plain_name}, with different values",
                "save the model again, with each tensor once",
            )
        plain[plain_name] = source
    return plain


def without_empty_peft_layers(state: Tensors) -> Tensors:
    """Drop PEFT's `base_layer` from the names, unless some wrapped module still has an adapter's tensors."""
    wrapped = tuple({name.partition(".base_layer.")[0] + "." for name in state if ".base_layer." in name})
    if not wrapped or any(name.startswith(wrapped) and ".base_layer." not in name for name in state):
        return state
    return {name.replace(".base_layer.", "."): source for name, source in state.items()}


def part_of(source: Source, placement: Placement, shape: Shape) -> Source:
    """Return the values of a parameter that one tensor on disk holds."""
    if placement.whole:
        return source
    if placement.transposed:
        return transposed(source)
    first_row = (placement.expert or 0) * source.shape[-2] + placement.row
    return Part(shape, source, first_row * shape[-1])


def whole_parameter(name: str, tensors: Tensors, layout: Layout) -> Source:
    """Return a parameter as the model holds it, from the one or several tensors that it is stored as."""
    blocks = {}
    for stored in layout.stored_as[name]:
        placement = layout.placements[stored]
        values = tensors[stored]
        if placement.transposed:
            return transposed(values)
        if placement.whole:
            return values
        if placement.expert is None:
            corner = (placement.row, *[0] * (len(values.shape) - 1))
            blocks[corner] = values
        else:
            blocks[placement.expert, placement.row, 0] = Part((1, *values.shape), values, 0)
    return join_blocks(name, layout.shapes[name], blocks)


def as_saved(state: Tensors, layout: Layout) -> Tensors:
    """Return a state dict as `save_pretrained` would write it. `layout` is that of a model with nothing stored yet.

    A name that is no parameter here stays as it is. An older transformers had the on-disk names in memory too.
    """
    state = without_wrappers(state)
    for owner, *others in layout.ties:
        for name in others:
            if name in state and owner in state and same_values(state[owner], state[name]):
                del state[name]
    saved = {}
    converted = set()
    for name, placement in layout.published.items():
        source = state.get(placement.parameter)
        if source and (placement.whole or source.shape == layout.shapes[placement.parameter]):
            saved[name] = part_of(source, placement, layout.published_shapes[name])
            converted.add(placement.parameter)
    return saved | {name: source for name, source in state.items() if name not in converted}
