"""The findings of a result that has a manifest, for whoever is about to use it."""

from collections.abc import Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.manifest import LogitReport, Manifest
from peft_materialize.merge.migrations import is_older, warnings_as_findings

from .rounding import rounding_findings

# These depend on the command that uses a result, so the stored ones are dropped, and worked out again.
_OF_ONE_USE = ("untrained", "changes-nothing", "rounding-loss", "change-lost", "cannot-tokenize", "check-inconclusive")


def stored_findings(manifest: Manifest, in_sweep: bool = False) -> list[Finding]:
    """Also for a manifest of an older release."""
    stored = manifest.findings or (warnings_as_findings(manifest) if is_older(manifest) else [])
    lasting = [one for one in stored if one.code not in _OF_ONE_USE]
    return [*lasting, *rounding_findings(manifest, in_sweep), *(for_a_sweep(lasting) if in_sweep else ())]


def for_a_sweep(findings: list[Finding]) -> list[Finding]:
    """A folder without a tokenizer may have its uses, but no harness can evaluate it."""
    return [finding("cannot-tokenize", one.message) for one in findings if one.code == "no-tokenizer"]


def inconclusive_check(report: LogitReport, scales: Sequence[float]) -> list[Finding]:
    message = "the logit check proves nothing: on these prompts the trained model is within noise of the base"
    return [] if report.conclusive or not any(scales) else [finding("check-inconclusive", message)]
