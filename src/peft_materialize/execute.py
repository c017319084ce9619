"""The flow of the main job: inputs, key, plan, a staged folder, and publishing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache.entries import budget, entry_path, make_room
from .cache.leases import Lease
from .checks.prompts import read_prompts
from .errors import os_errors
from .manifest import Manifest
from .merged_model import Merge
from .operations.inputs import open_inputs
from .options.recipe import Recipe
from .progress import Progress
from .targets.folder import refuse_inputs
from .targets.shards import split
from .tensors.sources import DTYPES


@dataclass(frozen=True)
class Result:
    """`base` and `adapters` are this call's. On a hit, the manifest names those that it was built from."""

    path: Path | None  # None for an upload, and for a dry run of a merge into the cache
    cached: bool
    manifest: dict[str, Any]  # empty for a dry run
    base: str
    adapters: list[str]
    url: str | None = None
    plan: dict[str, Any] | None = None  # for a dry run


def result_of(merge: Merge, path: Path | None, cached: bool, manifest: Manifest, **more: Any) -> Result:
    labels = [adapter.label for adapter in merge.inputs.adapters]
    return Result(path, cached, manifest, merge.inputs.base.label, labels, **more)


def open_merge(recipe: Recipe, progress: Progress) -> Merge:
    with os_errors():
        read_prompts(recipe.prompts)  # refused now, and not after the merge
        merge = Merge(open_inputs(recipe, progress), progress)
        merge.arithmetic.check()
        if recipe.output:
            refuse_inputs(recipe.output, merge.inputs.paths)
    return merge


@contextmanager
def materialized(merge: Merge) -> Iterator[Result]:
    """The merge as a whole folder. A cache entry is held until the block ends."""
    recipe = merge.recipe
    with ExitStack() as held:
        with os_errors(recipe.output):
            merge.hash_inputs()
            if recipe.output is None:
                budget()  # a mistyped one is refused on a hit too
                lease = Lease(merge.inputs.key)
                held.callback(lease.release)
            path = recipe.output or entry_path(merge.inputs.key)
            destination = merge.destination(path, recipe.overwrite, in_cache=recipe.output is None)
            manifest, cached = destination.look(), True
            if manifest is None:
                size = merge.plan.size  # most refusals come here, before anything is written

                def write(folder: Path) -> Manifest:
                    if recipe.output is None:
                        make_room(folder.parent, size, merge.progress)
                    return merge.write(folder)

                manifest, cached = destination.build(write, merge.progress)
            if cached:
                manifest = merge.gated(manifest, path)
        if recipe.output is None:
            lease.note_use()
            held.callback(lease.note_use)
        merge.warn(manifest)
        yield result_of(merge, path, cached, manifest)


def dry_run(merge: Merge) -> Result:
    """The plan, with every refusal that a merge would give before it writes."""
    recipe, cached = merge.recipe, False
    with os_errors():
        plan = merge.plan
        for binding in merge.bindings:
            for source in binding.adapter.tensors.values():
                source.load()  # refuses NaN and infinity
        if recipe.output and recipe.output.exists():
            merge.hash_inputs()
            cached = bool(merge.destination(recipe.output, recipe.overwrite).inspect().hit)
    tensors = {
        name: {"shape": list(tensor.shape), "dtype": DTYPES[tensor.dtype][0], "merged": name in plan.changed}
        for name, tensor in plan.tensors.items()
    }
    shards = {shard.name: shard.size for shard in split(plan.tensors.values(), recipe.max_shard_size)}
    summary = {"engine": plan.engine, "dtype": plan.main_dtype, "size": plan.size, "param_count": plan.param_count}
    files = {"shards": shards, "side_files": sorted(plan.side_files), "tensors": tensors}
    for warning in plan.warnings:
        merge.progress.on_warning(warning)
    return result_of(merge, recipe.output, cached, {}, plan=summary | plan.facts | files)
