"""The checks that stand before every publishing, and that a result which is already there must pass too."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ..audit.rounding import MEASURED, check_delta_kept, rounding_findings
from ..findings import Finding
from ..manifest import Manifest
from ..operations.adapter_merge import AdapterMerge
from ..operations.operation import Operation
from .memory import check_fits_in_memory


def check_plan(operation: Operation, of_target: Sequence[Finding] = ()) -> list[Finding]:
    """What can be refused before anything is written."""
    findings = operation.recipe.policy.enforce([*operation.findings, *of_target])
    if operation.recipe.verify:
        check_fits_in_memory(operation)
    return findings


def run_checks(
    operation: Operation, manifest: Manifest, folder: Path | None, of_target: Sequence[Finding] = ()
) -> Manifest:
    """Returns the manifest, with what the checks found. `folder` holds the model, if it lies on this machine."""
    recipe = operation.recipe
    check_delta_kept(manifest, recipe.min_delta_kept)
    planned = [one for one in manifest.findings if one.code not in MEASURED]
    findings = recipe.policy.enforce([*planned, *rounding_findings(manifest, recipe.in_sweep), *of_target])
    if recipe.verify and folder and isinstance(operation, AdapterMerge):
        from .logits import check_logits

        manifest = replace(manifest, logits=check_logits(folder, operation))
    return manifest.with_findings(findings)
