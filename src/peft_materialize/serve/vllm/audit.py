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
    dtype: str | None = None  # None: the merge's own, or not known yet
    needs_tokenizer: bool = True  # False if vLLM was given another one, or told to do without


def graver_in_vllm(found: Iterable[Finding], facts: ServingFacts) -> list[Finding]:
    """For a folder these are doubts, since transformers may be what loads it."""
    codes = {"head-tied": "head-ignored"}
    if facts.needs_tokenizer:
        codes["no-tokenizer"] = "cannot-tokenize"
    return [finding(codes[one.code], one.message) for one in found if one.code in codes]


def cast_findings(measures: Sequence[Measure], facts: ServingFacts, merges_dtype: str) -> list[Finding]:
    """`measures` are of the changed tensors, each as vLLM rounds it."""
    if not (changed := [measure for measure in measures if measure.delta > 0]):
        return []
    whole = sum(measure.kept for measure in changed) / sum(measure.delta for measure in changed)
    if (kept := min(whole, median(measure.kept / measure.delta for measure in changed))) >= LOST_BELOW:
        return []
    message = f"vLLM serves {facts.dtype}, and rounding to that keeps only {kept:.1%} of the change"
    return [
        finding("serving-cast", message, f"start vLLM with --dtype {merges_dtype}, or merge with --dtype {facts.dtype}")
    ]
