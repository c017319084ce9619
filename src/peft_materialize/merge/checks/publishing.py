"""The checks that stand before every publishing, and that a result which is already there must pass too."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed
from peft_materialize.common.findings import Finding
from peft_materialize.merge.manifest import LogitReport, Manifest
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.audits.results import for_a_sweep, inconclusive_check, stored_findings
from peft_materialize.merge.planning.audits.rounding import rounded_to, why_swamped, wider_output
from peft_materialize.merge.planning.full_model import FullFineTune
from peft_materialize.merge.planning.operation import Operation

from .memory import check_fits_in_memory


def check_plan(operation: Operation, of_target: Sequence[Finding] = ()) -> list[Finding]:
    """Refuse what can be refused before anything is written, and return the findings that passed."""
    recipe = operation.recipe
    findings = operation.findings
    if recipe.in_sweep:
        findings += for_a_sweep(findings)
    findings = recipe.policy.enforce([*findings, *of_target])
    if recipe.verify:
        if isinstance(operation, FullFineTune):
            from .full_model_logits import record_of

            record_of(operation)
        check_fits_in_memory(operation)
    return findings


def run_checks(
    operation: Operation, manifest: Manifest, folder: Path | None, of_target: Sequence[Finding] = ()
) -> Manifest:
    """Check a result, and return its manifest with what was found. `folder` holds it, if it lies on this machine."""
    recipe = operation.recipe
    if recipe.min_delta_kept is not None:
        _check_delta_kept(manifest, recipe.min_delta_kept)
    findings = recipe.policy.enforce([*stored_findings(manifest, recipe.in_sweep), *of_target])
    if recipe.verify and folder and isinstance(operation, AdapterMerge | FullFineTune):
        report = run_logit_check(folder, operation)
        findings = recipe.policy.enforce([*findings, *inconclusive_check(report, recipe.scale)])
        manifest = replace(manifest, logits=report)
    return manifest.with_findings(findings)


def run_logit_check(folder: Path, merge: AdapterMerge | FullFineTune) -> LogitReport:
    """Compare the logits of the model in `folder` with the trained model's, and raise if they differ."""
    from .full_model_logits import check_full_model_logits  # both import torch
    from .logits import check_logits

    if isinstance(merge, AdapterMerge):
        return check_logits(folder, merge)
    return check_full_model_logits(folder, merge)


def _check_delta_kept(manifest: Manifest, least: float) -> None:
    swamped = why_swamped(manifest)
    if swamped:
        raise CheckFailed(swamped, wider_output(manifest))
    kept = manifest.delta_kept
    if kept is not None and kept < least:
        raise CheckFailed(
            f"rounding to {rounded_to(manifest)} keeps {kept:.3g} of the change (delta_kept), "
            f"below --min-delta-kept {least:g}",
            wider_output(manifest),
        )
