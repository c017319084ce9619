"""What manifests and arguments say of stages: one that the base holds already, or one that was left out."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import LocalFolder, Location
from peft_materialize.merge.inputs.adapters.files import WEIGHTS_ROLE
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint
from peft_materialize.merge.manifest import MergeManifest, parse_manifest


def merge_trained_on(checkpoint: Checkpoint, hub_only: bool) -> MergeManifest | None:
    """Return the manifest in the folder that an adapter names as its base, if that is a merge on this machine."""
    named = read_config(checkpoint.adapter).get("base_model_name_or_path")
    if hub_only or not named:
        return None
    try:
        return _manifest_in(LocalFolder(Path(named)))
    except (OSError, ValueError, MaterializeError):  # it may be a Hub id, gone, or outside a server's folder
        return None


def _manifest_in(location: Location) -> MergeManifest | None:
    if MANIFEST not in location.names():
        return None
    file = location.open(MANIFEST)
    manifest = parse_manifest(file.read(0, file.size))
    return manifest if isinstance(manifest, MergeManifest) else None


def stages_of(manifest: MergeManifest | None) -> dict[str, str]:
    """Return the path of each adapter that changed a merge, by the digest of its weights."""
    if manifest is None:
        return {}
    digests = manifest.contents.get("adapters", ())
    scales = manifest.options.get("scale", ())
    stages = {}
    for files, adapter, scale in zip(digests, manifest.adapters, scales, strict=False):
        if scale > 0 and WEIGHTS_ROLE in files:
            stages[files[WEIGHTS_ROLE]] = adapter.path
    return stages


def held_by_base(base: Base, checkpoints: Sequence[Checkpoint], scales: Sequence[float]) -> Iterator[Finding]:
    """Name each adapter that the base, being one of our merges, has in it already."""
    in_base = stages_of(_manifest_in(base.location))
    for checkpoint, scale in zip(checkpoints, scales, strict=True):
        if in_base and scale > 0 and sha256_of(checkpoint.adapter.weights) in in_base:
            message = f"{base.label} is a merge that already holds {checkpoint.label}, so that change is applied twice"
            yield finding("applied-twice", message)


def missing_stages(
    base: Base, checkpoint: Checkpoint, trained_on: MergeManifest | None, earlier: Sequence[Checkpoint]
) -> Iterator[Finding]:
    """Name a stage of the merge that the adapter was trained on, if it is not among those applied `earlier`.

    A folder that has held several merges does not show which of them the adapter saw. Any earlier stage that the user
    gives then settles it.
    """
    if trained_on is None or trained_on.base_model != base.label:
        return
    if trained_on.replaced_another:
        if not earlier:
            named = read_config(checkpoint.adapter).get("base_model_name_or_path")
            message = f"{checkpoint.label} was trained on {named}, which has held more than one merge"
            yield finding("stage-missing", message, "give the adapters of the one that it was trained on first")
        return
    given = {sha256_of(stage.adapter.weights) for stage in earlier}
    absent = [path for digest, path in stages_of(trained_on).items() if digest not in given]
    if absent:
        message = f"{checkpoint.label} was trained on a merge of {absent[0]}, and that stage is left out"
        yield finding("stage-missing", message)


def stated_stages_left_out(base: Base, checkpoints: Sequence[Checkpoint]) -> tuple[str, ...]:
    """List the adapters that a run's arguments say were merged before it, and that are not given before it.

    The last run that names any knows best, since it lists all that it was trained on.
    """
    if base.quantization:  # no trainer merges into a quantized base
        return ()
    held = len(stages_of(_manifest_in(base.location)))
    for position, checkpoint in reversed(list(enumerate(checkpoints))):
        stated = checkpoint.run.earlier_adapters
        if stated:
            return stated[held : max(0, len(stated) - position)]
    return ()


def missing_stated_stages(base: Base, checkpoints: Sequence[Checkpoint], is_combined: bool) -> Iterator[Finding]:
    """Name the stages that `stated_stages_left_out` finds. Adapters that are combined each stand on the base."""
    for stages in [[checkpoint] for checkpoint in checkpoints] if is_combined else [list(checkpoints)]:
        absent = stated_stages_left_out(base, stages)
        if absent:
            flags = " ".join(f"--adapter {shlex.quote(path)}" for path in absent)
            yield finding(
                "stage-missing",
                f"{stages[-1].label} was trained on a merge of {', '.join(absent)}, and that stage is left out",
                f"give it first, as {flags}. If --base holds it already, pass the base that it was merged into",
            )
