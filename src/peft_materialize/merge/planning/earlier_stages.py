"""Adds the stages that an adapter was trained on, where our own manifest or the run's arguments name them."""

import dataclasses
import os

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.files.contents import contents_of, files_in
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.locations.location import pinned
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint, scan_adapter
from peft_materialize.merge.manifest import MergeManifest
from peft_materialize.merge.migrations import current_contents, tensor_files

from .audits.lineage import merge_trained_on, stages_of, stated_stages_left_out

# These change what every adapter of a merge does, so stages that were merged under other values cannot join it.
_FOR_ALL_STAGES = ("combine", "lora_alpha", "lora_r", "target_modules", "ignore_keys")


def with_earlier_stages(base: Base, checkpoints: list[Checkpoint], recipe: Recipe, progress: Progress) -> Recipe | None:
    """Return the recipe with those stages in front, or None if there are none that can be added."""
    return _from_manifest(base.label, checkpoints, recipe, progress) or _from_arguments(base, checkpoints, recipe)


def _from_arguments(base: Base, checkpoints: list[Checkpoint], recipe: Recipe) -> Recipe | None:
    """Add the adapters that the run's arguments name, but only to the run's own base. Another may hold them already."""
    paths = stated_stages_left_out(base, checkpoints)
    if not paths or recipe.hub_only or any(getattr(recipe, name) for name in _FOR_ALL_STAGES):
        return None
    named = str(read_config(checkpoints[0].adapter).get("base_model_name_or_path"))
    are_here = all(os.path.isabs(path) and os.path.isdir(path) for path in paths)  # noqa: PTH112, PTH117
    if base.label not in (named, os.path.realpath(named)) or not are_here:
        return None
    return dataclasses.replace(recipe, adapter=(*paths, *recipe.adapter), scale=(*[1.0] * len(paths), *recipe.scale))


def _from_manifest(base_label: str, checkpoints: list[Checkpoint], recipe: Recipe, progress: Progress) -> Recipe | None:
    """Add the adapters of the merge that the run was trained on, if they are all still there and unchanged."""
    merge = merge_trained_on(checkpoints[0], recipe.hub_only)
    if merge is None or merge.base_model != base_label or merge.replaced_another or merge.options.get("quantize"):
        return None
    stages = stages_of(merge)
    if not stages or any(getattr(recipe, name) or merge.options.get(name) for name in _FOR_ALL_STAGES):
        return None
    if any(sha256_of(checkpoint.adapter.weights) in stages for checkpoint in checkpoints):
        return None
    names = [pinned(adapter.path, adapter.commit) for adapter in merge.adapters]
    whole = dataclasses.replace(
        recipe,
        adapter=(*names, *recipe.adapter),
        scale=(*merge.options["scale"], *recipe.scale),
        base_quantization=recipe.base_quantization or merge.options.get("base_quantization"),
        extra_weights=(*recipe.extra_weights, *merge.options.get("extra_weights", ())),
        ignore_file=(*recipe.ignore_file, *merge.options.get("ignore_file", ())),
    )
    return whole if _are_unchanged(names, merge, whole, progress) else None


def _are_unchanged(names: list[str], merge: MergeManifest, recipe: Recipe, progress: Progress) -> bool:
    """Return whether each adapter of the merge has the same tensors and config now."""
    for name, then in zip(names, current_contents(merge.contents)["adapters"], strict=True):
        try:
            adapter = scan_adapter(name, recipe, progress).adapter
            for file in files_in(adapter):
                sha256_of(file)
        except Cancelled:
            raise
        except (MaterializeError, OSError):
            return False
        if tensor_files(contents_of(adapter)) != tensor_files(then):
            return False
    return True
