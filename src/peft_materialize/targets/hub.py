"""`--push-to`: merge, upload and delete one shard at a time, then commit."""

from pathlib import Path
from typing import Any

from ..checkpoints.hub import HubFolder
from ..errors import MaterializeError, os_errors
from ..execute import Result, open_merge, result_of
from ..kernels.kernel import rounding_facts
from ..manifest import Manifest, check_delta_kept, merge_manifest
from ..merged_model import Merge
from ..options.recipe import Recipe
from ..progress import Progress, in_parallel
from ..storage.files import cache_folder, json_bytes, require_space
from ..storage.publish import MANIFEST
from ..storage.staging import Staging
from .hub_repo import HubRepo
from .model_card import CARD, model_card
from .shards import small_files, split, write_small_file


def push(recipe: Recipe, repo_id: str, progress: Progress) -> Result:
    if recipe.verify:
        raise MaterializeError(
            "--verify needs the whole model on disk, and --push-to never has it", "merge locally with --verify first"
        )
    repo = HubRepo(repo_id, recipe.token, recipe.public)
    repo.check_access()
    merge = open_merge(recipe, progress)
    inputs, location = merge.inputs, merge.inputs.base.location
    sources = ["/".join(adapter.label.split("/")[:2]) for adapter in inputs.adapters if adapter.commit]
    if repo.repo.lower() in map(str.lower, sources + ([location.repo] if isinstance(location, HubFolder) else [])):
        raise MaterializeError(f"{repo.repo} is an input of this merge", "push to another repo")
    with os_errors():
        merge.hash_inputs()
        manifest = repo.whole_merge(inputs.key)
        if cached := manifest is not None:
            check_delta_kept(manifest or {}, recipe.min_delta_kept)
        if manifest is None:
            _ = merge.plan  # refuse bad input before the repo is created
            repo.create()
            if repo.holds_model and not recipe.overwrite:
                raise MaterializeError(f"{repo.repo} already holds a model", "pass --overwrite to replace it")
            with Staging(cache_folder("uploads-v1") / "upload") as scratch:
                manifest = _upload(merge, repo, scratch.path / "file")
            progress.advance()
            progress.on_stage("committing", 0)
            repo.commit(inputs.key, f"Merge {inputs.adapters[0].label.rpartition('/')[2]} into its base")
    merge.warn(manifest)
    return result_of(merge, None, cached, manifest, url=repo.url)


def _upload(merge: Merge, repo: HubRepo, scratch: Path) -> Manifest:
    plan, progress = merge.prepared(), merge.progress
    shards = split(plan.tensors.values(), merge.recipe.max_shard_size)
    require_space(scratch, max(shard.size for shard in shards))
    files: dict[str, Any] = {}
    measures: dict[str, Any] = {}

    def send(name: str, record: dict[str, Any]) -> None:
        repo.upload(name, scratch)
        scratch.unlink()
        files[name] = record

    progress.on_stage("merging and uploading", plan.size)
    for shard in shards:
        [(record, measured)] = in_parallel(
            lambda one, advance: one.write(scratch, merge.arithmetic, advance), [shard], 1, progress
        )
        measures |= measured
        send(shard.name, record)
    manifest = merge_manifest(merge.inputs, plan, {}, rounding_facts(measures))
    check_delta_kept(manifest, merge.recipe.min_delta_kept)
    small = {name: content for name, content in small_files(plan, shards).items() if name != CARD}
    if CARD in repo.files and not merge.recipe.overwrite:
        progress.on_warning(f"{repo.repo} has a {CARD} already, which is kept; --overwrite replaces it")
    else:
        named = merge.bindings[0].adapter.config.get("base_model_name_or_path")
        small[CARD] = model_card(merge.inputs.base, named, manifest)
    for name, content in small.items():
        send(name, write_small_file(scratch, content, progress.advance))
    manifest["files"] = dict(sorted(files.items()))
    send(MANIFEST, write_small_file(scratch, json_bytes(manifest), progress.advance))
    return manifest
