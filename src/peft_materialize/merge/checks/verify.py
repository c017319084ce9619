"""`verify`: a folder's hashes, and on request its logits against the inputs that the manifest names."""

from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import Cancelled, CheckFailed, MaterializeError
from peft_materialize.common.findings import Policy
from peft_materialize.common.locations.location import pinned
from peft_materialize.common.options.declaration import parse_options
from peft_materialize.common.options.recipe import OPTIONS, make_recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import counted
from peft_materialize.merge.manifest import MergeManifest
from peft_materialize.merge.migrations import recipe_options
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.audits.results import inconclusive_check, stored_findings
from peft_materialize.merge.planning.full_model import FullFineTune

from .hashes import check_hashes
from .publishing import run_logit_check
from .verification import Verification

_POINT = "pass --base and --adapter, with the inputs that it was built from"


def verify_folder(folder: Path, logits: bool, options: dict[str, Any], progress: Progress) -> Verification:
    given = parse_options(OPTIONS, options)
    if not logits and (unused := given.keys() & {"base", "adapter", "prompts", "tolerance"}):
        raise MaterializeError(f"--{min(unused)} only applies to the logit check", "add --logits")
    manifest = check_hashes(folder, given.get("workers"), progress)
    policy = Policy(given.get("strict", False), given.get("accept", ()))
    if not logits:
        progress.report(findings := policy.enforce(stored_findings(manifest)))
        return Verification(folder, manifest.as_dict(), findings=findings)
    if not isinstance(manifest, MergeManifest):
        raise MaterializeError(f"{folder} is a blend, so it has no trained model to compare with", "drop --logits")
    reopen = original_merge if "adapters" in manifest.contents else _original_full_model
    merge = reopen(manifest, {name: options[name] for name in given}, progress)
    findings = policy.enforce(stored_findings(merge.recheck(manifest)))
    report = run_logit_check(folder, merge)
    progress.report(findings := policy.enforce([*findings, *inconclusive_check(report, merge.recipe.scale)]))
    return Verification(folder, manifest.as_dict(), msgspec.to_builtins(report), findings=findings)


def _original_full_model(manifest: MergeManifest, given: dict[str, Any], progress: Progress) -> FullFineTune:
    """`--adapter` names the checkpoint if it has moved, as the manifest's `adapter` does."""
    moved = parse_options(OPTIONS, given).get("adapter")
    recorded = {name: value or None for name, value in recipe_options(manifest).items() if name != "base_quantization"}
    recorded["model"] = moved[0] if moved else manifest.adapter
    if manifest.base_model != manifest.adapter:
        recorded["base"] = pinned(manifest.base_model, manifest.base_commit)
    merge = FullFineTune(make_recipe(recorded | given | {"adapter": None, "verify": True}), progress)
    merge.hash_inputs()
    if merge.contents["model"] != manifest.contents["model"]:
        raise CheckFailed(f"the hashes match, but {merge.model.label} has changed since the merge", _POINT)
    return merge


def original_merge(manifest: MergeManifest, given: dict[str, Any], progress: Progress) -> AdapterMerge:
    recorded = {name: value or None for name, value in recipe_options(manifest).items()} | {
        "base": pinned(manifest.base_model, manifest.base_commit),
        "adapter": [pinned(adapter.path, adapter.commit) for adapter in manifest.adapters],
        "allow_partial": True,
        "verify": True,
    }
    expected, named = len(manifest.adapters), parse_options(OPTIONS, given).get("adapter")
    if named and len(named) != expected:
        raise MaterializeError(
            f"it was built from {counted(expected, 'adapter')}, and --adapter names {len(named)}", _POINT
        )
    recipe = make_recipe(recorded | given)
    try:
        merge = AdapterMerge(recipe, progress)
    except Cancelled:
        raise
    except MaterializeError as error:
        raise MaterializeError(
            f"the hashes match, but an input is gone or unusable: {error.message}", _POINT
        ) from error
    merge.hash_inputs()
    then, now = manifest.contents, merge.contents
    for label, old, new in zip(
        merge.labels, [then["base"], *then["adapters"]], [now["base"], *now["adapters"]], strict=True
    ):
        if changed := sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)):
            raise CheckFailed(
                f"the hashes match, but {label} is another input or has changed since the merge: {', '.join(changed)}",
                _POINT,
            )
    return merge
