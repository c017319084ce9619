"""`--push-to`: merge, upload and delete one shard at a time, then commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from ..errors import MaterializeError
from ..manifest import FileRecord, Manifest, MergeManifest
from ..operations.adapter_merge import AdapterMerge
from ..operations.operation import Operation
from ..options.recipe import Recipe
from ..storage.cache_folder import cache_folder
from ..storage.files import require_space
from ..storage.publish import MANIFEST
from ..storage.staging import Staging
from ..storage.text import json_bytes
from .hub_repo import HubRepo
from .model_card import CARD, model_card
from .shards import small_files, split, write_alone, write_small_file
from .target import Draft, Target


class HubTarget(Target):
    def __init__(self, repo_id: str, recipe: Recipe) -> None:
        """Access is checked at once, before any input is downloaded."""
        if recipe.verify:
            raise MaterializeError(
                "--verify needs the whole model on disk, and --push-to never has it",
                "merge locally with --verify first",
            )
        self._repo = HubRepo(repo_id, recipe.token, recipe.public)
        self._repo.check_access()
        self.url = self._repo.url

    def find_existing(self, operation: Operation) -> Manifest | None:
        repos = ("/".join(label.split("/")[:2]) for label in operation.labels)  # a local input's starts with a slash
        if self._repo.repo.lower() in map(str.lower, repos):
            raise MaterializeError(f"{self._repo.repo} is an input of this merge", "push to another repo")
        operation.hash_inputs()
        return self._repo.whole_merge(operation.key)

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        repo, progress = self._repo, operation.progress
        repo.create()
        if repo.holds_model and not operation.recipe.overwrite:
            raise MaterializeError(f"{repo.repo} already holds a model", "pass --overwrite to replace it")
        plan = operation.ready_plan()
        shards = split(plan.tensors.values(), operation.recipe.max_shard_size)
        files: dict[str, FileRecord] = {}
        measures: dict[str, Any] = {}

        def send(name: str, record: FileRecord) -> FileRecord:
            repo.upload(name, scratch)
            scratch.unlink()
            return record

        def commit(manifest: Manifest) -> Manifest:
            small = {name: content for name, content in small_files(plan, shards).items() if name != CARD}
            if CARD in repo.files and not operation.recipe.overwrite:
                progress.on_warning(f"{repo.repo} has a {CARD} already, which is kept; --overwrite replaces it")
            elif isinstance(operation, AdapterMerge) and isinstance(manifest, MergeManifest):
                small[CARD] = model_card(operation, manifest)
            for name, content in small.items():
                files[name] = send(name, write_small_file(scratch, content, progress.advance))
            manifest = replace(manifest, files=dict(sorted(files.items())))
            send(MANIFEST, write_small_file(scratch, json_bytes(manifest.as_dict()), progress.advance))
            progress.advance()
            progress.on_stage("committing", 0)
            repo.commit(operation.key, f"Merge {operation.labels[1].rpartition('/')[2]} into its base")
            return manifest

        with Staging(cache_folder("uploads-v1") / "upload") as staging:
            scratch = staging.path / "file"
            require_space(scratch, max(shard.size for shard in shards))
            progress.on_stage("merging and uploading", plan.size)
            for shard in shards:
                record, measured = write_alone(shard, scratch, operation)
                files[shard.name] = send(shard.name, record)
                measures |= measured
            yield Draft(files, measures, commit)
