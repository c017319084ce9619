"""Checks that a full fine-tune was trained at all. Some trainers save the frozen base beside a LoRA."""

from collections.abc import Iterator

from peft_materialize.common.findings import Finding, finding
from peft_materialize.formats.tensors.sources import Source, Stored
from peft_materialize.merge.inputs.base import Base

# Tensors are compared in ranges of so many values.
_FIRST_RANGE = 1 << 12
_LATER_RANGES = 1 << 20


def equals_base(model: Base, base: Base, is_step_zero: bool) -> Iterator[Finding]:
    """Yield a finding if the model has exactly the base's weights.

    A trained model differs in the first few values of some tensor, so only an untrained one is read whole.
    """
    if base.quantization and not model.quantization:
        return
    pairs = _paired_tensors(model, base)
    if pairs is None:
        return
    if not all(_are_same(ours, theirs, 0, min(ours.numel, _FIRST_RANGE)) for ours, theirs in pairs):
        return
    for ours, theirs in pairs:
        for start in range(_FIRST_RANGE, ours.numel, _LATER_RANGES):
            if not _are_same(ours, theirs, start, min(start + _LATER_RANGES, ours.numel)):
                return
    message = f"{model.label} has the weights of {base.label}, so it holds no training"
    yield finding("step-zero" if is_step_zero else "equals-base", message)


def _paired_tensors(model: Base, base: Base) -> list[tuple[Source, Source]] | None:
    """Pair each of the model's tensors with the base's of the same shape, or return None if one has no such match."""
    embeddings = [source for name, source in base.tensors.items() if "embed" in name or "wte" in name]
    pairs = []
    for name, ours in model.tensors.items():
        theirs = base.tensors.get(name)
        if theirs is None and name.endswith("lm_head.weight"):  # the base may store its tied head as the embedding
            theirs = next((embedding for embedding in embeddings if embedding.shape == ours.shape), None)
        if theirs is None or theirs.shape != ours.shape:
            return None
        pairs.append((ours, theirs))
    return pairs


def _are_same(first: Source, second: Source, start: int, stop: int) -> bool:
    """Compare a range of two tensors in the narrower of their dtypes, since a trainer casts the base on loading."""
    if isinstance(first, Stored) and isinstance(second, Stored) and first.dtype == second.dtype:  # this needs no torch
        return first.read_bytes(start, stop) == second.read_bytes(start, stop)
    narrow, wide = sorted((first, second), key=lambda source: source.itemsize)
    values = narrow.read(start, stop)
    return values.equal(wide.read(start, stop).to(values.dtype))
