"""The one flow, for every operation and every target."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checks.prompts import read_prompts
from .checks.publishing import check_plan, run_checks, warnings_of
from .errors import os_errors
from .operations.adapter_merge import AdapterMerge
from .operations.full_model import FullFineTune
from .operations.operation import Operation
from .options.recipe import Recipe
from .progress import Progress
from .targets.cache_entry import leased_entry
from .targets.folder import Folder
from .targets.shards import split
from .targets.target import AlreadyThere, Target
from .tensors.dtypes import DTYPES

Merge = AdapterMerge | FullFineTune
_PREVIEWED = ("container", "layers_merged", "left_out", "missing_layers", "dequantized")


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


def execute(operation: Operation, target: Target) -> Result:
    with os_errors(target.path):
        manifest, cached = target.find_existing(operation), True
        if manifest is None:
            check_plan(operation)  # most refusals come here, before the target is touched
            try:
                with target.draft(operation) as draft:
                    checked = run_checks(operation, operation.manifest(draft.files, draft.measures), draft.folder)
                    manifest, cached = draft.commit(checked), False
            except AlreadyThere as race:
                manifest = race.manifest
        if cached:
            manifest = run_checks(operation, operation.recheck(manifest), target.path)
    for warning in warnings_of(manifest):
        operation.progress.on_warning(warning)
    return Result(target.path, cached, manifest.as_dict(), operation.labels[0], operation.labels[1:], target.url)


@contextmanager
def held_in_cache(operation: Operation) -> Iterator[Result]:
    """The result as an entry of the cache, for a command to load. It stays until the block ends."""
    with leased_entry(operation, loaded_next=True) as entry:
        yield execute(operation, entry)


def preview(merge: Merge, target: Target | None) -> Result:
    """The plan, with every refusal that a merge would give before it writes."""
    with os_errors():
        plan, facts = merge.plan, merge.describe().as_dict()
        for binding in merge.bindings if isinstance(merge, AdapterMerge) else ():
            for source in binding.adapter.tensors.values():
                source.load()  # refuses NaN and infinity
        cached = target is not None and target.holds(merge)
    check_plan(merge)
    for warning in plan.warnings:
        merge.progress.on_warning(warning)
    shown = {
        "engine": plan.engine,
        "dtype": plan.main_dtype,
        "size": plan.size,
        "param_count": plan.param_count,
        **{name: facts[name] for name in _PREVIEWED if name in facts},
        "shards": {
            shard.name: shard.size for shard in split(plan.tensors.values(), merge.recipe.max_shard_size, plan.changed)
        },
        "side_files": sorted(plan.side_files),
        "tensors": {
            name: {"shape": list(tensor.shape), "dtype": DTYPES[tensor.dtype][0], "merged": name in plan.changed}
            for name, tensor in plan.tensors.items()
        },
    }
    return Result(merge.recipe.output, cached, {}, merge.labels[0], merge.labels[1:], plan=shown)


def open_merge(recipe: Recipe, progress: Progress) -> Merge:
    with os_errors():
        read_prompts(recipe.prompts)  # refused now, and not after the merge
        merge = FullFineTune(recipe, progress) if recipe.model else AdapterMerge(recipe, progress)
        merge.kernel.check()
    return merge


def run_recipe(recipe: Recipe, progress: Progress) -> Result:
    """The main job: choose the target that the recipe names."""
    target: Target | None = Folder(recipe.output, recipe.overwrite) if recipe.output else None
    if recipe.push_to:
        from .targets.hub import HubTarget

        target = HubTarget(recipe.push_to, recipe)
    merge = open_merge(recipe, progress)
    if recipe.dry_run:
        return preview(merge, target)
    with nullcontext(target) if target else leased_entry(merge) as chosen:
        return execute(merge, chosen)
