"""The merge from top to bottom.

    scan       each file of each checkpoint gets one role                      inputs/scan/
    resolve    the checkpoints and the options become a frozen spec            planning/resolve.py
    look up    a stored result with the same spec is a hit                     outputs/look_up.py
    plan       each output tensor gets its source and its edits                planning/adapter_plan.py
    write      the target stages the shards, where nobody can see them         outputs/, compute/
    check      findings and measurements pass the gate, or nothing is kept     checks/publishing.py
    publish    the target makes the result visible in one step                 outputs/

Every operation goes to every target through `execute`, so no check can be forgotten for one of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import os_errors
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.hub import HubFolder
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress

from .cache.entries import remove_entry
from .checks.prompts import read_prompts
from .checks.publishing import check_plan, run_checks
from .manifest import Manifest
from .outputs.cache_entry import leased_entry
from .outputs.folder import Folder, output_folder
from .outputs.nowhere import Nowhere
from .outputs.preview import describe_plan
from .outputs.target import AlreadyThere, Target
from .planning.adapter_merge import AdapterMerge
from .planning.full_model import FullFineTune, open_full_fine_tune
from .planning.operation import Operation
from .planning.resolve import resolve, scan_adapters, with_absolute_paths

Merge = AdapterMerge | FullFineTune


@dataclass(frozen=True)
class Result:
    """What a merge gave. `base` and `adapters` are this call's. On a hit, the manifest names those of the first."""

    path: Path | None  # None for an upload, and for a dry run of a merge into the cache
    cached: bool
    manifest: dict[str, Any]  # empty for a dry run
    base: str
    adapters: list[str]
    url: str | None = None
    plan: dict[str, Any] | None = None  # for a dry run
    findings: list[Finding] = field(default_factory=list)
    visibility: str | None = None  # of an upload's repo: "private" or "public"


def run_recipe(recipe: Recipe, progress: Progress) -> Result:
    """Do the main job: merge what the recipe names into the destination that it names."""
    remote = remote_target(recipe, progress)  # this checks its access before any input is fetched
    merge = open_merge(recipe, progress)
    if recipe.dry_run:
        return preview(merge, Folder(recipe.output, recipe.overwrite) if recipe.output else remote)
    if remote:
        return execute(merge, remote)
    if recipe.output:
        with output_folder(merge, recipe.output, recipe.overwrite) as folder:
            return execute(merge, folder)
    with leased_entry(merge) as entry:
        return execute(merge, entry)


def open_merge(recipe: Recipe, progress: Progress) -> Merge:
    """Scan the inputs and resolve them into a spec. No weights are read."""
    with os_errors():
        read_prompts(recipe.prompts)  # a bad file is refused now, and not after the merge
        recipe = with_absolute_paths(recipe)
        merge = open_full_fine_tune(recipe, progress) if recipe.model else _open_adapters(recipe, progress)
        merge.kernel.check()
    return merge


def _open_adapters(recipe: Recipe, progress: Progress) -> AdapterMerge:
    """A base on the Hub is first read by range, so that a wrong adapter is refused before a large download."""
    checkpoints = scan_adapters(recipe, progress)
    merge = AdapterMerge(resolve(recipe, checkpoints, progress, by_range=True), progress)
    base = merge.inputs.base
    is_downloaded = all(isinstance(file, LocalFile) for file in base.weights_files.values())
    is_read_once = bool(recipe.push_to or recipe.dry_run) and recipe.engine != "transformers"
    if is_downloaded or is_read_once or not isinstance(base.location, HubFolder):
        return merge
    merge.make_plan()
    return AdapterMerge(resolve(recipe, checkpoints, progress, by_range=False), progress)


def execute(operation: Operation, target: Target) -> Result:
    """Give the target the operation's result: find it there already, or else build it."""
    with os_errors(target.path):
        stored = target.find_existing(operation)
        if stored is None:
            try:
                return _result(operation, target, _build(operation, target), cached=False)
            except AlreadyThere as race:
                stored = race.manifest
        # A hit must pass the same checks, with today's findings about the inputs.
        manifest = operation.recheck(stored)
        manifest = run_checks(operation, manifest, target.path, target.findings(operation, manifest.findings))
        return _result(operation, target, manifest, cached=True)


def _build(operation: Operation, target: Target) -> Manifest:
    """Plan, write, check and publish. Most refusals come from the plan, before the target is touched."""
    operation.make_plan()
    of_target = target.findings(operation, operation.findings)
    check_plan(operation, of_target)
    with target.draft(operation) as draft:
        manifest = operation.manifest(draft.files, draft.measures)
        manifest = run_checks(operation, manifest, draft.folder, of_target)
        for file in operation.files:
            file.check_unchanged()
        return draft.commit(manifest)


def _result(operation: Operation, target: Target, manifest: Manifest, cached: bool) -> Result:
    manifest = manifest.with_findings([*manifest.findings, *target.removal_notes()])
    operation.progress.report(manifest.findings)
    return Result(
        path=target.path,
        cached=cached,
        manifest=manifest.as_dict(),
        base=operation.labels[0],
        adapters=operation.labels[1:],
        url=target.url,
        findings=manifest.findings,
        visibility=target.visibility,
    )


def preview(merge: Merge, target: Target | None) -> Result:
    """Do `--dry-run`: return the plan, after every refusal that a merge would give before it writes."""
    with os_errors():
        plan = describe_plan(merge)
        cached = target is not None and target.holds(merge)
        findings = check_plan(merge, target.findings(merge, merge.findings) if target else ())
    merge.progress.report(findings)
    return Result(
        path=merge.recipe.output,
        cached=cached,
        manifest={},
        base=merge.labels[0],
        adapters=merge.labels[1:],
        plan=plan,
        findings=findings,
        visibility=target.visibility if target else None,
    )


@contextmanager
def held_in_cache(operation: Operation) -> Iterator[Result]:
    """Give the result as an entry of the cache, for a command to load. It stays until the block ends."""
    with leased_entry(operation, loaded_next=True) as entry:
        yield execute(operation, entry)


def check_only(operation: Operation) -> Result:
    """Give every refusal, check and finding of a merge, and keep nothing."""
    if not operation.recipe.verify:
        return execute(operation, Nowhere())
    with held_in_cache(operation) as result:  # the logit check runs a folder
        pass
    if not result.cached:
        remove_entry(operation.key)
    return result


def remote_target(recipe: Recipe, progress: Progress) -> Target | None:
    """Open the Hub repo or the bucket that the recipe names, if it names one."""
    if recipe.push_to:
        from .outputs.hub import HubTarget

        return HubTarget(recipe.push_to, recipe, progress)
    if recipe.output_url:
        from .outputs.bucket import BucketTarget

        return BucketTarget(recipe.output_url, recipe.overwrite, progress)
    return None
