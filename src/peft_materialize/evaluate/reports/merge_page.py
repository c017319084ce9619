"""What the report of one merge or blend shows."""

from typing import Any

import msgspec

from peft_materialize.common.findings import Policy
from peft_materialize.merge.manifest import BlendManifest, Manifest, MergeManifest
from peft_materialize.merge.planning.audits.results import stored_findings

from .heat_maps import heat_maps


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
            "Adapter": ", ".join(one.path for one in manifest.adapters) or manifest.adapter,
            "Adapter sha256": manifest.adapter_sha256,
            "Options": _listed(manifest.options),  # those in `contents` call the default rounding "nearest"
        }
    return {}


def merge_page(manifest: Manifest) -> dict[str, Any]:
    """The values of merge.html. A finding shows as accepted if the command that made the merge accepted it."""
    facts = _inputs(manifest) | {
        "Change kept": None if manifest.delta_kept is None else f"{manifest.delta_kept:.1%}",
        "Model": f"{manifest.param_count:,} parameters, {manifest.dtype}",
        "Built": manifest.created and f"{manifest.created}, {manifest.engine} engine",
        "Versions": _listed(manifest.versions),
        "Key": manifest.key,
    }
    as_merged = Policy(accept=tuple(one.code for one in manifest.findings if one.accepted))
    return {
        "facts": {name: value for name, value in facts.items() if value},
        "findings": as_merged.judge(stored_findings(manifest)),
        "maps": heat_maps(msgspec.to_builtins(manifest.tensors)),
        "files": manifest.files,
    }
