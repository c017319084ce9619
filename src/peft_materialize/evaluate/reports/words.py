"""A result in one line."""

from collections.abc import Iterable

from peft_materialize.common.findings import Finding
from peft_materialize.common.units import counted, format_size
from peft_materialize.merge.checks.verification import describe_logits
from peft_materialize.merge.manifest import LogitReport
from peft_materialize.merge.pipeline import Result

SWAMPED = "the change is swamped by FP8's rounding noise"


def is_swamped(findings: Iterable[Finding]) -> bool:
    """Whether the share of the change that was kept means nothing, and so is not to be shown."""
    return any(finding.code == "rounding-noise" for finding in findings)


def summary(result: Result, seconds: float) -> str:
    """Return the line that a merge ends with."""
    facts = result.plan or result.manifest
    if result.plan:
        size = facts["size"]
        shards = facts["shards"]
        verb = "would merge"
    else:
        size = sum(entry["size"] for entry in facts["files"].values())
        shards = [name for name in facts["files"] if name.endswith(".safetensors")]
        verb = "merged"
    if result.cached:
        verb = "already merged"
    quantize = None if facts.get("dequantized") else facts.get("options", {}).get("quantize")
    kinds = {"fp8": "FP8 and ", "keep": "the base's format and "}.get(str(quantize), "") + facts["dtype"]
    parts = [
        f"{verb} {counted(facts['layers_merged'], 'module')}: {format_size(size)} of {kinds}"
        f" in {counted(len(shards), 'shard')}, {facts['engine']} engine"
    ]
    if is_swamped(result.findings):
        parts.append(SWAMPED)
    elif facts.get("delta_kept") is not None:
        parts.append(f"{facts['delta_kept']:.1%} of the change kept")
    if facts["left_out"]:
        parts.append(f"{counted(len(facts['left_out']), 'adapter tensor')} left out")
    if result.visibility:
        parts.append(f"in a {result.visibility} repo")
    line = ", ".join([*parts, f"{seconds:.1f} s"])
    return f"{line}; {describe_logits(LogitReport(**facts['logits']))}" if "logits" in facts else line
