"""The one flow, for every operation and every target."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import os_errors
from peft_materialize.common.findings import Finding
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.tensors.dtypes import DTYPES

from .cache.entries import remove_entry
from .checks.prompts import read_prompts
from .checks.publishing import check_plan, run_checks
from .outputs.cache_entry import leased_entry
from .outputs.folder import Folder, output_folder
from .outputs.nowhere import Nowhere
from .outputs.shards import split
from .outputs.target import AlreadyThere, Target
from .planning.adapter_merge import AdapterMerge
from .planning.full_model import FullFineTune
from .planning.operation import Operation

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
    findings: list[Finding] = field(default_factory=list)
    visibility: str | None = None  # of an upload's repo: "private" or "public"


def execute(operation: Operation, target: Target) -> Result:
    with os_errors(target.path):
        manifest, cached = target.find_existing(operation), True
        if manifest is None:
            # Most refusals come here, before the target is touched.
            of_target = target.findings(operation, operation.findings)
            check_plan(operation, of_target)
            try:
                with target.draft(operation) as draft:
                    drafted = operation.manifest(draft.files, draft.measures)
                    checked = run_checks(operation, drafted, draft.folder, of_target)
                    manifest, cached = draft.commit(checked), False
            except AlreadyThere as race:
                manifest = race.manifest
        if cached:
            manifest = operation.recheck(manifest)
            manifest = run_checks(operation, manifest, target.path, target.findings(operation, manifest.findings))
    operation.progress.report(manifest.findings)
    base, *adapters = operation.labels
    stored, findings = manifest.as_dict(), manifest.findings
    return Result(target.path, cached, stored, base, adapters, target.url, None, findings, target.visibility)


@contextmanager
def held_in_cache(operation: Operation) -> Iterator[Result]:
    """The result as an entry of the cache, for a command to load. It stays until the block ends."""
    with leased_entry(operation, loaded_next=True) as entry:
        yield execute(operation, entry)


def check_only(operation: Operation) -> Result:
    """Every refusal, check and finding of a merge, with nothing kept."""
    if not operation.recipe.verify:
        return execute(operation, Nowhere())
    with held_in_cache(operation) as result:  # the logit check runs a folder
        pass
    if not result.cached:
        remove_entry(operation.key)
    return result


def preview(merge: Merge, target: Target | None) -> Result:
    """The plan, with every refusal that a merge would give before it writes."""
    with os_errors():
        plan, facts = merge.plan, merge.describe().as_dict()
        for binding in merge.bindings if isinstance(merge, AdapterMerge) else ():
            for source in binding.adapter.tensors.values():
                source.load()  # refuses NaN and infinity
        cached = target is not None and target.holds(merge)
    findings = check_plan(merge, target.findings(merge, merge.findings) if target else ())
    merge.progress.report(findings)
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
    base, *adapters = merge.labels
    visibility = target.visibility if target else None
    return Result(merge.recipe.output, cached, {}, base, adapters, plan=shown, findings=findings, visibility=visibility)


def open_merge(recipe: Recipe, progress: Progress) -> Merge:
    with os_errors():
        read_prompts(recipe.prompts)  # refused now, and not after the merge
        merge = FullFineTune(recipe, progress) if recipe.model else AdapterMerge(recipe, progress)
        merge.kernel.check()
    return merge


def run_recipe(recipe: Recipe, progress: Progress) -> Result:
    """The main job: choose the target that the recipe names."""
    remote = _remote_target(recipe, progress)  # which checks its access before any input is fetched
    merge = open_merge(recipe, progress)
    if recipe.dry_run:
        return preview(merge, Folder(recipe.output, recipe.overwrite) if recipe.output else remote)
    if remote:
        return execute(merge, remote)
    with output_folder(merge, recipe.output, recipe.overwrite) if recipe.output else leased_entry(merge) as folder:
        return execute(merge, folder)


def _remote_target(recipe: Recipe, progress: Progress) -> Target | None:
    if recipe.push_to:
        from .outputs.hub import HubTarget

        return HubTarget(recipe.push_to, recipe, progress)
    if recipe.output_url:
        from .outputs.bucket import BucketTarget

        return BucketTarget(recipe.output_url, recipe.overwrite, progress)
    return None
