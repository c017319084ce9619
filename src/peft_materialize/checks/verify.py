"""`verify`: a folder's hashes, and on request its logits against the inputs that the manifest names."""

from pathlib import Path
from typing import Any

import msgspec

from ..audit.results import inconclusive_check, stored_findings
from ..errors import Cancelled, CheckFailed, MaterializeError
from ..findings import Policy
from ..manifest import MergeManifest
from ..migrations.merges import recipe_options
from ..operations.adapter_merge import AdapterMerge
from ..options.declaration import parse_options
from ..options.recipe import OPTIONS, make_recipe
from ..progress import Progress
from ..sources.location import pinned
from ..units import counted
from .hashes import check_hashes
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
    if not isinstance(manifest, MergeManifest) or "adapters" not in manifest.contents:
        raise MaterializeError(f"{folder} is not the merge of an adapter, so it has no live model", "drop --logits")
    from .logits import check_logits

    merge = original_merge(manifest, {name: options[name] for name in given}, progress)
    findings = policy.enforce(stored_findings(merge.recheck(manifest)))
    report = check_logits(folder, merge)
    progress.report(findings := policy.enforce([*findings, *inconclusive_check(report, merge.recipe.scale)]))
    return Verification(folder, manifest.as_dict(), msgspec.to_builtins(report), findings=findings)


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
