"""The checks that stand before every publishing, and that a result which is already there must pass too."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ..errors import CheckFailed
from ..manifest import Manifest
from ..operations.adapter_merge import AdapterMerge
from ..operations.operation import Operation
from ..options.recipe import Recipe
from ..units import counted
from .memory import check_fits_in_memory
from .rounding import check_delta_kept, rounding_warnings


def warnings_of(manifest: Manifest) -> list[str]:
    return manifest.warnings + rounding_warnings(manifest)


def check_strictly(warnings: Sequence[str], recipe: Recipe) -> None:
    if recipe.strict and warnings:
        raise CheckFailed(
            "\n  ".join([f"--strict refuses a result that has {counted(len(warnings), 'warning')}", *warnings]),
            "remove the cause, or drop --strict to accept it",
        )


def check_plan(operation: Operation) -> None:
    """What can be refused before anything is written."""
    check_strictly(operation.plan.warnings, operation.recipe)
    if operation.recipe.verify:
        check_fits_in_memory(operation)


def run_checks(operation: Operation, manifest: Manifest, folder: Path | None) -> Manifest:
    """Returns the manifest, with what the checks measured. `folder` holds the model, if it lies on this machine."""
    check_delta_kept(manifest, operation.recipe.min_delta_kept)
    check_strictly(warnings_of(manifest), operation.recipe)
    if operation.recipe.verify and folder and isinstance(operation, AdapterMerge):
        from .logits import check_logits

        manifest = replace(manifest, logits=check_logits(folder, operation))
    return manifest
