"""What our own manifests say of stages: one that the base holds already, or one that was left out."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..checkpoints.base import Base
from ..errors import MaterializeError
from ..manifest import MergeManifest, parse_manifest
from ..options.recipe import Recipe
from ..sources.location import LocalFolder, Location
from ..storage.digests import LocalFile, sha256_of
from ..storage.publish import MANIFEST


def _manifest_in(location: Location) -> MergeManifest | None:
    if MANIFEST not in location.names():
        return None
    file = location.open(MANIFEST)
    manifest = parse_manifest(file.read(0, file.size))
    return manifest if isinstance(manifest, MergeManifest) else None


def merge_trained_on(files: AdapterFiles, config: AdapterConfig, recipe: Recipe) -> MergeManifest | None:
    """The manifest in the folder that an adapter names as its base, if that is a merge on this machine."""
    named = config.get("base_model_name_or_path")
    if recipe.hub_only or not named or not isinstance(files.weights, LocalFile):
        return None
    try:
        folder = Path(str(named))
        was_replaced_since = (folder / MANIFEST).stat().st_mtime > files.weights.path.stat().st_mtime
        return None if was_replaced_since else _manifest_in(LocalFolder(folder))
    except (OSError, ValueError, MaterializeError):  # it may be a Hub id, gone, or outside a server's folder
        return None


def _stages(manifest: MergeManifest | None) -> dict[str, str]:
    """The digest of each adapter's weights that changed the merge -> where that adapter was."""
    if manifest is None:
        return {}
    digests, scales = manifest.contents.get("adapters", ()), manifest.options.get("scale", ())
    stages = zip(digests, manifest.adapters, scales, strict=False)
    return {files["weights"]: adapter.path for files, adapter, scale in stages if scale > 0 and "weights" in files}


def lineage_warnings(
    base: Base, adapters: Sequence[AdapterFiles], configs: Sequence[AdapterConfig], recipe: Recipe
) -> Iterator[str]:
    in_base = _stages(_manifest_in(base.location))
    for index, (files, config, scale) in enumerate(zip(adapters, configs, recipe.scale, strict=True)):
        if in_base and scale > 0 and sha256_of(files.weights) in in_base:
            yield (
                f"{base.label} is a merge that already holds {files.label}, so that change is applied twice. "
                "Leave that adapter out, or pass the original base"
            )
        if (trained_on := merge_trained_on(files, config, recipe)) and trained_on.base_model == base.label:
            given = {sha256_of(earlier.weights) for earlier in ([] if recipe.combine else adapters[:index])}
            if absent := [path for digest, path in _stages(trained_on).items() if digest not in given]:
                yield (
                    f"{files.label} was trained on a merge of {absent[0]}, and that stage is left out. Give it as an "
                    f"earlier --adapter, or pass {config.get('base_model_name_or_path')} as --base"
                )
