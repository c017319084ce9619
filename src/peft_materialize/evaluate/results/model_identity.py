"""Which model a row was scored on. All of the sweep's use of a merge's key and contents is here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import UNSET

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.findings import Finding, Refused
from peft_materialize.common.version import MERGE_REVISION
from peft_materialize.merge import identity, migrations
from peft_materialize.merge.checks.publishing import run_checks
from peft_materialize.merge.compute.kernels.thresholds import FP32_NOISE
from peft_materialize.merge.manifest import Manifest, MergeManifest, read_manifest
from peft_materialize.merge.pipeline import Merge


def stable_ids(contents: Mapping[str, Any], ignoring_scale: bool) -> dict[str, Any]:
    """Return an outcome's digests of its model, which are the same for a merge of any release.

    A full model does not depend on the base, and has no `base_id`.
    """
    current = migrations.current_contents(dict(contents))
    checkpoint = current.get("model") or current["adapters"][-1]
    base_id = UNSET if "model" in current else digest_of(identity.setup_of(contents, ignoring_scale=True))
    return {
        "model_id": digest_of([identity.setup_of(contents, ignoring_scale=False), migrations.model_files(checkpoint)]),
        "options_id": digest_of(identity.setup_of(contents, ignoring_scale)),
        "base_id": base_id,
    }


@dataclass(frozen=True)
class WantedModel:
    """A row's model as it is today. The base's row does not depend on the weights of any checkpoint."""

    merge: Merge
    is_base: bool
    digest: str  # of its whole identity
    outcome_fields: Mapping[str, Any]

    @classmethod
    def of(cls, merge: Merge, is_base: bool, ignoring_scale: bool) -> "WantedModel":
        merge.hash_inputs()
        digest = digest_of([MERGE_REVISION, identity.identity_of(merge, is_base)])
        return cls(merge, is_base, digest, {"key": merge.key, **stable_ids(merge.contents, ignoring_scale)})

    def difference(self, digest: str | None, folder: Path) -> str | None:
        """Name the file or option in which the model that was scored in `folder` differs. None if it is this one."""
        if digest == self.digest:
            return None
        manifest = read_manifest(folder)
        if not manifest:
            return f"its {MANIFEST} is gone"
        return identity.why_outdated(manifest, self.merge, self.is_base)


def weights_id(manifest: Manifest) -> str:
    """The key also differs for the same weights, as for step 0 and the base. What each tensor has kept does not."""
    if isinstance(manifest, MergeManifest) and manifest.model and not manifest.tensors:
        shards = sorted(file.sha256 for name, file in manifest.files.items() if name.endswith(".safetensors"))
        return digest_of(shards or manifest.key)
    changed = {
        name: [tensor.relative_change, tensor.delta_kept]
        for name, tensor in manifest.tensors.items()
        if (tensor.relative_change or 0) > FP32_NOISE and (tensor.delta_kept or 0) > 0.01
    }
    return digest_of(changed)


def todays_findings(merge: Merge, stored: Manifest) -> list[Finding]:
    """Return what would be found about a stored merge if it were made now."""
    try:
        return list(run_checks(merge, merge.recheck(stored), None).findings)
    except Refused as refusal:
        return list(refusal.findings)
