"""`verify`: checks a folder's hashes, and on request its logits against the inputs that the manifest names."""

from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import Cancelled, CheckFailed, MaterializeError
from peft_materialize.common.findings import Policy
from peft_materialize.common.locations.location import pinned
from peft_materialize.common.options.declaration import parse_options
from peft_materialize.common.options.recipe import FILE_CHOICES, OPTIONS, make_recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import counted
from peft_materialize.merge.identity import changed_inputs
from peft_materialize.merge.manifest import MergeManifest
from peft_materialize.merge.migrations import recipe_options
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.audits.results import inconclusive_check, stored_findings
from peft_materialize.merge.planning.full_model import FullFineTune, open_full_fine_tune
from peft_materialize.merge.planning.resolve import resolve, scan_adapters

from .hashes import check_hashes
from .publishing import run_logit_check
from .verification import Verification

_NAME_THE_INPUTS = "pass --base and --adapter, with the inputs that it was built from"


def verify_folder(folder: Path, logits: bool, options: dict[str, Any], progress: Progress) -> Verification:
    """Check a merged folder, and raise `CheckFailed` unless it passes. `options` are the command's flags."""
    given = parse_options(OPTIONS, options)
    unused = given.keys() & {"base", "adapter", "prompts", "tolerance"}
    if unused and not logits:
        raise MaterializeError(f"--{min(unused)} only applies to the logit check", "add --logits")
    manifest = check_hashes(folder, given.get("workers"), progress)
    policy = Policy(given.get("strict", False), given.get("accept", ()))
    if not logits:
        findings = policy.enforce(stored_findings(manifest))
        progress.report(findings)
        return Verification(folder, manifest.as_dict(), findings=findings)
    if not isinstance(manifest, MergeManifest):
        raise MaterializeError(f"{folder} is a blend, so it has no trained model to compare with", "drop --logits")
    reopen = original_merge if "adapters" in manifest.contents else _original_full_model
    merge = reopen(manifest, {name: options[name] for name in given}, progress)
    findings = policy.enforce(stored_findings(merge.recheck(manifest)))
    report = run_logit_check(folder, merge)
    findings = policy.enforce([*findings, *inconclusive_check(report, merge.recipe.scale)])
    progress.report(findings)
    return Verification(folder, manifest.as_dict(), msgspec.to_builtins(report), findings=findings)


def original_merge(manifest: MergeManifest, given: dict[str, Any], progress: Progress) -> AdapterMerge:
    """Open the merge that a manifest describes again. `given` has the flags, which may name inputs that have moved."""
    named = parse_options(OPTIONS, given).get("adapter")
    if named and len(named) != len(manifest.adapters):
        message = f"it was built from {counted(len(manifest.adapters), 'adapter')}, and --adapter names {len(named)}"
        raise MaterializeError(message, _NAME_THE_INPUTS)
    options = _recorded_options(manifest) | {
        "base": pinned(manifest.base_model, manifest.base_commit),
        "adapter": [pinned(adapter.path, adapter.commit) for adapter in manifest.adapters],
        "allow_partial": True,
    }
    recipe = make_recipe(options | given)
    try:
        merge = AdapterMerge(resolve(recipe, scan_adapters(recipe, progress), progress, by_range=False), progress)
    except Cancelled:
        raise
    except MaterializeError as error:
        message = f"the hashes match, but an input is gone or unusable: {error.message}"
        raise MaterializeError(message, _NAME_THE_INPUTS) from error
    _refuse_changed_inputs(manifest, merge)
    return merge


def _original_full_model(manifest: MergeManifest, given: dict[str, Any], progress: Progress) -> FullFineTune:
    """`--adapter` names the checkpoint if it has moved, as the manifest's `adapter` does."""
    moved = parse_options(OPTIONS, given).get("adapter")
    options = _recorded_options(manifest) | {"base_quantization": None}
    options["model"] = moved[0] if moved else manifest.adapter
    if manifest.base_model != manifest.adapter:
        options["base"] = pinned(manifest.base_model, manifest.base_commit)
    merge = open_full_fine_tune(make_recipe(options | given | {"adapter": None}), progress)
    _refuse_changed_inputs(manifest, merge)
    return merge


def _recorded_options(manifest: MergeManifest) -> dict[str, Any]:
    options = recipe_options(manifest) | {name: manifest.options.get(name) for name in FILE_CHOICES}
    return {name: value or None for name, value in options.items()} | {"verify": True}


def _refuse_changed_inputs(manifest: MergeManifest, merge: AdapterMerge | FullFineTune) -> None:
    merge.hash_inputs()
    changed = changed_inputs(manifest, merge)
    if changed:
        inputs = " or ".join(dict.fromkeys(merge.labels))
        raise CheckFailed(
            f"the hashes match, but {inputs} is another input or has changed since the merge: {'; '.join(changed)}",
            _NAME_THE_INPUTS,
        )
