"""What our own manifests say of stages: one that the base holds already, or one that was left out."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile, sha256_of
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import LocalFolder, Location
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.manifest import MergeManifest, parse_manifest


def _manifest_in(location: Location) -> MergeManifest | None:
    if MANIFEST not in location.names():
        return None
    file = location.open(MANIFEST)
    manifest = parse_manifest(file.read(0, file.size))
    return manifest if isinstance(manifest, MergeManifest) else None


def merge_trained_on(files: AdapterFiles, config: AdapterConfig, hub_only: bool) -> MergeManifest | None:
    """The manifest in the folder that an adapter names as its base, if that is a merge on this machine."""
    named = config.get("base_model_name_or_path")
    if hub_only or not named:
        return None
    try:
        folder = Path(str(named))
        saved = files.weights.path.stat().st_mtime if isinstance(files.weights, LocalFile) else math.inf
        was_replaced_since = (folder / MANIFEST).stat().st_mtime > saved
        return None if was_replaced_since else _manifest_in(LocalFolder(folder))
    except (OSError, ValueError, MaterializeError):  # it may be a Hub id, gone, or outside a server's folder
        return None


def stages_of(manifest: MergeManifest | None) -> dict[str, str]:
    """The digest of each adapter's weights that changed the merge -> where that adapter was."""
    if manifest is None:
        return {}
    digests, scales = manifest.contents.get("adapters", ()), manifest.options.get("scale", ())
    stages = zip(digests, manifest.adapters, scales, strict=False)
    return {files["weights"]: adapter.path for files, adapter, scale in stages if scale > 0 and "weights" in files}


def held_by_base(base: Base, adapters: Sequence[AdapterFiles], scales: Sequence[float]) -> Iterator[Finding]:
    in_base = stages_of(_manifest_in(base.location))
    for files, scale in zip(adapters, scales, strict=True):
        if in_base and scale > 0 and sha256_of(files.weights) in in_base:
            message = f"{base.label} is a merge that already holds {files.label}, so that change is applied twice"
            yield finding("applied-twice", message)


def missing_stages(
    base: Base, files: AdapterFiles, trained_on: MergeManifest | None, earlier: Sequence[AdapterFiles]
) -> Iterator[Finding]:
    """`earlier` has the adapters that are applied before `files`."""
    if trained_on and trained_on.base_model == base.label:
        given = {sha256_of(one.weights) for one in earlier}
        if absent := [path for digest, path in stages_of(trained_on).items() if digest not in given]:
            message = f"{files.label} was trained on a merge of {absent[0]}, and that stage is left out"
            yield finding("stage-missing", message)
