"""What the report of one merge or blend shows."""

from typing import Any

import msgspec

from peft_materialize.common.findings import Policy
from peft_materialize.merge.checks.verification import describe_logits
from peft_materialize.merge.manifest import BlendManifest, Manifest, MergeManifest
from peft_materialize.merge.planning.audits.results import stored_findings

from .heat_maps import heat_maps
from .words import SWAMPED, is_swamped


def _listed(values: dict[str, Any]) -> str:
    is_set = {name: value is not False and value not in (None, []) for name, value in values.items()}
    return ", ".join(f"{name} {value}" for name, value in values.items() if is_set[name])


def _inputs(manifest: Manifest) -> dict[str, Any]:
    if isinstance(manifest, BlendManifest):
        options = _listed(manifest.contents.get("options", {}))
        return {"Base": manifest.a, "Blended with": manifest.b, "Options": options}
    if isinstance(manifest, MergeManifest):
        return {
            "Base": manifest.base_model,
            "Base commit": manifest.base_commit,
            "Adapter": ", ".join(adapter.path for adapter in manifest.adapters) or manifest.adapter,
            "Adapter sha256": manifest.adapter_sha256,
            "Options": _listed(manifest.options),  # those in `contents` call the default rounding "nearest"
        }
    return {}


def _verification(manifest: Manifest) -> str | None:
    """Return the result of `--verify`, as the command printed it."""
    if not isinstance(manifest, MergeManifest):
        return None
    return describe_logits(manifest.logits) if manifest.logits else "not when it was built"


def merge_page(manifest: Manifest) -> dict[str, Any]:
    """Return the values of merge.html. A finding shows as accepted if the command that made the merge accepted it."""
    findings = stored_findings(manifest)
    kept = None if manifest.delta_kept is None else f"{manifest.delta_kept:.1%}"
    facts = _inputs(manifest) | {
        "Change kept": SWAMPED if is_swamped(findings) else kept,
        "Verified": _verification(manifest),
        "Model": f"{manifest.param_count:,} parameters, {manifest.dtype}",
        "Built": manifest.created and f"{manifest.created}, {manifest.engine} engine",
        "Versions": _listed(manifest.versions),
        "Key": manifest.key,
    }
    as_merged = Policy(accept=tuple(finding.code for finding in manifest.findings if finding.accepted))
    return {
        "facts": {name: value for name, value in facts.items() if value},
        "findings": as_merged.judge(findings),
        "maps": heat_maps(msgspec.to_builtins(manifest.tensors)),
        "files": manifest.files,
    }
