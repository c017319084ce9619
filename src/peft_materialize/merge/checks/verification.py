"""What a check found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.findings import Finding
from peft_materialize.merge.manifest import LogitReport

_BLIND_SPOTS = (
    ". That model was rebuilt by PEFT from the same files, so the check cannot see what they leave out, such as "
    "another base or its quantization. Train with RecordCallback to compare with the trainer itself"
)


@dataclass(frozen=True)
class Verification:
    """A folder that passed. `logits` holds the figures of the logit check, if one ran."""

    path: Path
    manifest: dict[str, Any]
    logits: dict[str, Any] | None = None
    server: dict[str, Any] | None = None  # the same figures for the server at a URL
    findings: list[Finding] = field(default_factory=list)


def describe_logits(report: LogitReport) -> str:
    """Put the figures of a logit check into a sentence."""
    share = f"{report.kl:.3g}, with no base that is further off"
    if report.kl_ratio is not None:
        share = f"{report.kl_ratio:.3g} of the base's"
    has_record = report.reference == "trainer"
    reference = "the trainer's record" if has_record else "the live model"
    limit = "" if has_record else _BLIND_SPOTS
    return (
        f"KL to {reference} is {share} (tolerance {report.tolerance:g}); top-1 agreement "
        f"{report.top1_agreement:.1%} (base {report.base_top1_agreement:.1%}) "
        f"over {report.positions} positions{limit}"
    )
