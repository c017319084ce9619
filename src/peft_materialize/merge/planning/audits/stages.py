"""Whether a later adapter already holds an earlier one, as when its training continued from it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.adapters.record import read_trainer_record
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint
from peft_materialize.merge.inputs.scan.surroundings import are_same_file
from peft_materialize.merge.inputs.trainers import ADAPTER_WEIGHTS

if TYPE_CHECKING:
    from peft_materialize.merge.inputs.adapters.binding import Binding
    from peft_materialize.merge.inputs.adapters.lora import Lora

_SAMPLED_MODULES = 8
_LEAST_KEPT = 0.7  # of the earlier change
_LEAST_LIKENESS = 0.5  # the cosine between the two As


def repeated_stages(
    checkpoints: Sequence[Checkpoint], bindings: Sequence[Binding], scales: Sequence[float]
) -> Iterator[Finding]:
    """Name each pair of stages whose change would be applied twice."""
    for first, later in itertools.combinations(range(len(checkpoints)), 2):
        # Scales that add up to 1 or less give an average or a difference, which is meant.
        if min(scales[first], scales[later]) <= 0 or scales[first] + scales[later] <= 1:
            continue
        holds_it = _has_its_loras(bindings[later], bindings[first])
        if holds_it is None:  # other methods' tensors cannot be compared as changes
            holds_it = are_same_file(checkpoints[first].adapter.weights, reference_copy(checkpoints[later]))
        if holds_it and not _trained_on_top(checkpoints[later], checkpoints[first]):
            yield finding(
                "applied-twice",
                f"{checkpoints[later].label} already holds {checkpoints[first].label}, as when training continued "
                "from it, so that change is applied twice",
                "give the later adapter alone, unless it was a new one on the merged first",
            )


def reference_copy(checkpoint: Checkpoint) -> InputFile | None:
    """Open the copy that TRL's DPO and GRPO keep of the adapter that they started from, if there is one."""
    if checkpoint.location is None:
        return None
    folder = Subfolder(checkpoint.location, "ref")
    return folder.open(ADAPTER_WEIGHTS[0]) if ADAPTER_WEIGHTS[0] in folder.files else None


def _trained_on_top(later: Checkpoint, first: Checkpoint) -> bool:
    """Return whether the records show that the later run, with its adapter off, had the first run's model."""
    if not (later.run.record and first.run.record):
        return False
    trained = _recorded(first.run.record, "on")
    plain = _recorded(first.run.record, "off")
    start = _recorded(later.run.record, "off")
    shared = start.keys() & trained.keys()
    from_trained = sum(abs(start[place] - trained[place]) for place in shared)
    from_plain = sum(abs(start[place] - plain[place]) for place in shared)
    return from_trained < from_plain


def _recorded(record: InputFile, which: Literal["on", "off"]) -> dict[tuple[Any, ...], float]:
    """Return the log-probabilities with the adapter on or off, by prompt, position and token."""
    return {
        (tuple(sample.tokens), position, token): value
        for sample in read_trainer_record(record).samples
        for position, (ids, values) in enumerate(zip(sample.ids, getattr(sample, which), strict=False))
        for token, value in zip(ids, values, strict=False)
    }


def _has_its_loras(later: Binding, first: Binding) -> bool | None:
    """Return whether `later` continues the LoRAs of `first`, or None if they have none in common.

    A continued LoRA keeps most of its A, and of its change. Two runs with one seed share only the A.
    """
    shared = [
        (lora, later.loras[name])
        for name, lora in first.loras.items()
        if name in later.loras and lora.a.shape == later.loras[name].a.shape
    ]
    if not shared:
        return None
    sample = shared[:: max(1, len(shared) // _SAMPLED_MODULES)]
    kept = 0.0
    whole = 0.0
    likeness = 0.0
    for old, new in sample:
        old_a, old_b = _factors(old)
        new_a, new_b = _factors(new)
        # ⟨B₁A₁, B₂A₂⟩ = Σ (B₁ᵀB₂) ∘ (A₁A₂ᵀ), which needs no matrix of the layer's size
        kept += float(((old_b.T @ new_b) * (old_a @ new_a.T)).sum())
        whole += float(((old_b.T @ old_b) * (old_a @ old_a.T)).sum())
        likeness += float((old_a * new_a).sum() / (old_a.norm() * new_a.norm())) / len(sample)
    return whole > 0 and kept > _LEAST_KEPT * whole and likeness > _LEAST_LIKENESS


def _factors(lora: Lora) -> tuple[Any, Any]:
    """Return A and the scaled B, of the first expert if there are several."""
    a = lora.a.read(0, lora.a.numel // lora.experts).view(lora.rank, -1)
    b = lora.b.load().flatten(1)[:, :: lora.experts]
    return a.double(), b.double() * lora.scale
