"""Whether a later adapter already holds an earlier one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.files import WEIGHTS, AdapterFiles
from peft_materialize.merge.inputs.adapters.lora import Lora
from peft_materialize.merge.inputs.adapters.record import read_trainer_record

_SAMPLED = 8  # modules


def repeated_stages(bindings: Sequence[Binding], scales: Sequence[float]) -> Iterator[Finding]:
    """Scales that add up to 1 or less are an average or a difference, which is meant."""
    for (first, first_scale), (later, scale) in itertools.combinations(zip(bindings, scales, strict=True), 2):
        if min(first_scale, scale) > 0 and first_scale + scale > 1 and _holds(later, first):
            if _trained_on_top(later.adapter.files, first.adapter.files):
                continue
            yield finding(
                "applied-twice",
                f"{later.adapter.files.label} already holds {first.adapter.files.label}, as when training continued "
                "from it, so that change is applied twice",
                "give the later adapter alone, unless it was a new one on the merged first",
            )


def _trained_on_top(later: AdapterFiles, first: AdapterFiles) -> bool:
    """Whether the records show that the later run, with its adapter off, had the first run's model."""
    if not (later.run.record and first.run.record):
        return False
    trained, plain = _recorded(first.run.record, "on"), _recorded(first.run.record, "off")
    start = _recorded(later.run.record, "off")
    shared = start.keys() & trained.keys()
    return sum(abs(start[at] - trained[at]) for at in shared) < sum(abs(start[at] - plain[at]) for at in shared)


def _recorded(record: InputFile, which: Literal["on", "off"]) -> dict[tuple[Any, ...], float]:
    """Log-probabilities by prompt, position and token."""
    return {
        (tuple(sample.tokens), position, token): value
        for sample in read_trainer_record(record).samples
        for position, (ids, values) in enumerate(zip(sample.ids, getattr(sample, which), strict=False))
        for token, value in zip(ids, values, strict=False)
    }


def _holds(later: Binding, first: Binding) -> bool:
    """A continued LoRA keeps most of its A, and of its change. Two runs with one seed share only the first."""
    shared = [
        (first.loras[name], later.loras[name])
        for name in first.loras
        if name in later.loras and first.loras[name].a.shape == later.loras[name].a.shape
    ]
    if not shared:
        return _is_same_method_continued(later, first)
    kept = whole = likeness = 0.0
    sample = shared[:: max(1, len(shared) // _SAMPLED)]
    for old, new in sample:
        (old_a, old_b), (new_a, new_b) = _factors(old), _factors(new)
        # ⟨B₁A₁, B₂A₂⟩ = Σ (B₁ᵀB₂) ∘ (A₁A₂ᵀ), which needs no matrix of the layer's size
        kept += float(((old_b.T @ new_b) * (old_a @ new_a.T)).sum())
        whole += float(((old_b.T @ old_b) * (old_a @ old_a.T)).sum())
        likeness += float((old_a * new_a).sum() / (old_a.norm() * new_a.norm())) / len(sample)
    return whole > 0 and kept > 0.7 * whole and likeness > 0.5


def _factors(lora: Lora) -> tuple[Any, Any]:
    """A and the scaled B, of the first expert if there are several."""
    a = lora.a.read(0, lora.a.numel // lora.experts).view(lora.rank, -1)
    return a.double(), lora.b.load().flatten(1)[:, :: lora.experts].double() * lora.scale


def _is_same_method_continued(later: Binding, first: Binding) -> bool:
    """Other methods' tensors cannot be compared as changes. TRL's copy of its starting point tells all the same."""
    location = later.adapter.files.location
    if location is None or (name := f"ref/{WEIGHTS[0]}") not in location.names("ref"):
        return False
    copy, weights = location.open(name), first.adapter.files.weights
    return copy.size == weights.size and copy.hash() == (weights.sha256 or weights.hash())
