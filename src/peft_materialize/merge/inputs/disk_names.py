"""From a model's parameters in memory to its tensors on disk."""

import re

from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.sources import Part, Source, Tensors, same_values, transposed

# What torch.compile, FSDP and activation checkpointing put into a name. DDP puts `module.` before it.
WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_fully_sharded_module")
_WRAPPER = re.compile(rf"^(?:(?:module|{'|'.join(WRAPPERS)})\.)+|(?<=\.)(?:{'|'.join(WRAPPERS)})\.")


def has_wrappers(state: Tensors) -> bool:
    return any(map(_WRAPPER.search, state))


def without_wrappers(state: Tensors) -> Tensors:
    return {_WRAPPER.sub("", name): source for name, source in state.items()}


def part_of(source: Source, placement: Placement, shape: Shape) -> Source:
    """A parameter's values, as they lie in one on-disk tensor."""
    if placement.whole:
        return source
    if placement.transposed:
        return transposed(source)
    return Part(shape, source, ((placement.expert or 0) * source.shape[-2] + placement.row) * shape[-1])


def as_saved(state: Tensors, layout: Layout) -> Tensors:
    """A state dict as `save_pretrained` would write it. `layout` is that of a model with nothing stored yet.

    A name that is no parameter here stays as it is. An older transformers had the on-disk names in memory too.
    """
    state = without_wrappers(state)
    for owner, *others in layout.ties:
        for name in others:
            if name in state and owner in state and same_values(state[owner], state[name]):
                del state[name]
    saved, converted = {}, set()
    for name, placement in layout.published.items():
        source = state.get(placement.parameter)
        if source and (placement.whole or source.shape == layout.shapes[placement.parameter]):
            saved[name] = part_of(source, placement, layout.published_shapes[name])
            converted.add(placement.parameter)
    return saved | {name: source for name, source in state.items() if name not in converted}
