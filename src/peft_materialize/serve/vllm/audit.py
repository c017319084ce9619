"""What is wrong with a merge once vLLM is to serve it, though its folder may be right."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.compute.kernels.thresholds import LOST_BELOW

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure


@dataclass(frozen=True)
class ServingFacts:
    """What the findings need to know of a server."""

    dtype: str | None = None  # None if it is the merge's own, or is not known yet
    needs_tokenizer: bool = True  # False if vLLM was given another one, or told to do without


def graver_in_vllm(found: Iterable[Finding], facts: ServingFacts) -> list[Finding]:
    """Return a refusal for a missing tokenizer, which is only a doubt for a folder that transformers may be loading."""
    if not facts.needs_tokenizer:
        return []
    return [finding("cannot-tokenize", doubt.message) for doubt in found if doubt.code == "no-tokenizer"]


def cast_findings(measures: Sequence[Measure], facts: ServingFacts, merges_dtype: str) -> list[Finding]:
    """Return a finding if vLLM's dtype loses the change. `measures` are of the changed tensors, as vLLM rounds them."""
    changed = [measure for measure in measures if measure.delta > 0]
    if not changed:
        return []
    kept_overall = sum(measure.kept for measure in changed) / sum(measure.delta for measure in changed)
    kept_by_median = median(measure.kept / measure.delta for measure in changed)
    kept = min(kept_overall, kept_by_median)
    if kept >= LOST_BELOW:
        return []
    message = f"vLLM serves {facts.dtype}, and rounding to that keeps only {kept:.1%} of the change"
    return [
        finding("serving-cast", message, f"start vLLM with --dtype {merges_dtype}, or merge with --dtype {facts.dtype}")
    ]
