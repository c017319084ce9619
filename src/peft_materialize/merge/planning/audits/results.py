"""The findings of a result that has a manifest, for whoever is about to use it."""

from collections.abc import Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.manifest import LogitReport, Manifest
from peft_materialize.merge.migrations import is_older, warnings_as_findings

from .rounding import rounding_findings

# These depend on the command that uses a result, so the stored ones are dropped, and worked out again.
_OF_ONE_USE = (
    "untrained", "changes-nothing", "rounding-loss", "change-lost", "rounding-noise", "cannot-tokenize",
    "check-inconclusive",
)  # fmt: skip


def stored_findings(manifest: Manifest, in_sweep: bool = False) -> list[Finding]:
    """Return the findings of a result, also from the manifest of an older release."""
    stored = manifest.findings
    if not stored and is_older(manifest):
        stored = warnings_as_findings(manifest)
    lasting = [item for item in stored if item.code not in _OF_ONE_USE]
    findings = [*lasting, *rounding_findings(manifest, in_sweep)]
    return findings + for_a_sweep(lasting) if in_sweep else findings


def for_a_sweep(findings: list[Finding]) -> list[Finding]:
    """Return what the findings mean for a sweep. A folder without a tokenizer has its uses, but cannot be evaluated."""
    return [finding("cannot-tokenize", item.message) for item in findings if item.code == "no-tokenizer"]


def inconclusive_check(report: LogitReport, scales: Sequence[float]) -> list[Finding]:
    """Return a doubt if the logit check passed only because the adapter changes next to nothing."""
    if report.conclusive or not any(scales):
        return []
    message = "the logit check proves nothing: on these prompts the trained model is within noise of the base"
    return [finding("check-inconclusive", message)]
