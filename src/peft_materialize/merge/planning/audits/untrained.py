"""Whether a full fine-tune was trained at all. Some trainers save the frozen base beside a LoRA."""

from collections.abc import Iterator

from peft_materialize.common.findings import Finding, finding
from peft_materialize.formats.tensors.dtypes import byte_size
from peft_materialize.formats.tensors.sources import Source, Stored
from peft_materialize.merge.inputs.base import Base

_FIRST_LOOK, _STEP = 1 << 12, 1 << 20  # values


def _are_same(first: Source, second: Source, start: int, stop: int) -> bool:
    """In the narrower of their dtypes, since a trainer casts the base on loading."""
    if isinstance(first, Stored) and isinstance(second, Stored) and first.dtype == second.dtype:  # this needs no torch
        ours, theirs = (
            one.file.read(one.offset + byte_size(start, one.dtype), byte_size(stop - start, one.dtype))
            for one in (first, second)
        )
        return ours == theirs
    narrow, wide = sorted((first, second), key=lambda source: source.itemsize)
    values = narrow.read(start, stop)
    return values.equal(wide.read(start, stop).to(values.dtype))


def equals_base(model: Base, base: Base, is_step_zero: bool) -> Iterator[Finding]:
    """A trained model differs in the first values of some tensor, so only an untrained one is read whole."""
    if base.quantization and not model.quantization:
        return
    # A tied head may be stored by one of them alone.
    names = [name for name in model.tensors if name in base.tensors or not name.endswith("lm_head.weight")]
    if any(name not in base.tensors or base.tensors[name].shape != model.tensors[name].shape for name in names):
        return
    pairs = [(model.tensors[name], base.tensors[name]) for name in names]
    embeddings = [one for name, one in base.tensors.items() if "embed" in name or "wte" in name]
    for head in (model.tensors[name] for name in model.tensors.keys() - {*names}):
        if not (tied := next((one for one in embeddings if one.shape == head.shape), None)):
            return
        pairs.append((head, tied))
    if not all(_are_same(ours, theirs, 0, min(ours.numel, _FIRST_LOOK)) for ours, theirs in pairs):
        return
    ranges = ((*pair, start) for pair in pairs for start in range(_FIRST_LOOK, pair[0].numel, _STEP))
    if all(_are_same(ours, theirs, start, min(start + _STEP, ours.numel)) for ours, theirs, start in ranges):
        message = f"{model.label} has the weights of {base.label}, so it holds no training"
        yield finding("step-zero" if is_step_zero else "equals-base", message)
