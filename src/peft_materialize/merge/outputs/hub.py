"""`--push-to`: merge, upload and delete one shard at a time, then commit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import Staging, stagings_for
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Advance, Progress, cancellable, in_parallel
from peft_materialize.merge.manifest import FileRecord, Manifest, MergeManifest
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.operation import Operation

from .hub_repo import HubRepo
from .model_card import CARD, model_card
from .shards import Shard, small_files, split, write_small_file
from .target import AlreadyThere, Draft, Target


class HubTarget(Target):
    def __init__(self, repo_id: str, recipe: Recipe, progress: Progress) -> None:
        """Access is checked at once, before any input is downloaded."""
        if recipe.verify:
            raise MaterializeError(
                "--verify needs the whole model on disk, and --push-to never has it",
                "merge locally with --verify first",
            )
        self._repo = HubRepo(repo_id, recipe.token, recipe.public, progress)
        self._repo.check_access()
        self.url = self._repo.url

    @property
    def visibility(self) -> str:
        return "public" if self._repo.is_public else "private"

    def holds(self, operation: Operation) -> bool:
        return self.find_existing(operation) is not None

    def find_existing(self, operation: Operation) -> Manifest | None:
        repos = ("/".join(label.split("/")[:2]) for label in operation.labels)  # a local input's starts with a slash
        if self._repo.repo.lower() in map(str.lower, repos):
            raise MaterializeError(f"{self._repo.repo} is an input of this merge", "push to another repo")
        if not self._repo.holds_model and operation.recipe.dry_run:
            return None
        operation.hash_inputs()
        repo, held = self._repo, "a model"
        existing = cancellable(lambda: repo.stored_merge(operation.key), operation.progress)
        if existing and not operation.corrects(existing):
            if not (difference := cancellable(lambda: repo.difference_from(existing), operation.progress)):
                return existing
            held = f"this merge, but {difference} since"
        if repo.holds_model and not operation.recipe.overwrite:
            raise MaterializeError(f"{repo.repo} already holds {held}", "pass --overwrite to replace it")
        return None

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        repo, progress, plan = self._repo, operation.progress, operation.ready_plan()
        shards = split(plan.tensors.values(), operation.recipe.max_shard_size)
        files: dict[str, FileRecord] = {}
        measures: dict[str, Any] = {}

        def uncounted(count: int) -> None:
            """The bar counts the shards' bytes that the Hub has taken, and nothing else."""
            progress.advance()

        def merge(shard: Shard, advance: Advance) -> tuple[FileRecord, dict[str, Any]]:
            return shard.write(scratch, operation.kernel, lambda count: advance(0))

        def send(name: str, record: FileRecord, advance: Advance) -> FileRecord:
            cancellable(lambda: repo.upload(name, scratch, record, advance), progress)
            scratch.unlink()
            return record

        def commit(manifest: Manifest) -> Manifest:
            small = {name: content for name, content in small_files(plan, shards).items() if name != CARD}
            if CARD in repo.files and not operation.recipe.overwrite:
                progress.on_warning(f"{repo.repo} has a {CARD} already, which is kept; --overwrite replaces it")
            elif isinstance(operation, AdapterMerge) and isinstance(manifest, MergeManifest):
                small[CARD] = model_card(operation, manifest)
            progress.on_stage("uploading the config and tokenizer", 0)
            for name, content in small.items():
                files[name] = send(name, write_small_file(scratch, content, uncounted), uncounted)
            manifest = replace(manifest, files=dict(sorted(files.items())))
            send(MANIFEST, write_small_file(scratch, json_bytes(manifest.as_dict()), uncounted), uncounted)
            progress.on_stage("committing", 0)
            repo.commit(operation.key, f"Merge {operation.labels[1].rpartition('/')[2]} into its base")
            return manifest

        def has_other_uploads() -> bool:
            return any(found.path != staging.path and not found.dead for found in stagings_for(staging.target))

        # Named for the repo, so that uploads to one repo see each other, in any process that shares the cache.
        staging = Staging(cache_folder("uploads-v1") / digest_of(repo.url.lower()))
        with staging, ExitStack() as stack:
            scratch = staging.path / "file"
            require_space(scratch, max(shard.size for shard in shards))
            progress.on_stage("merging and uploading", sum(shard.size for shard in shards))
            for shard in shards:
                [(record, measured)] = in_parallel(merge, [shard], 1, progress)  # a kernel limits a worker's threads
                if shard is shards[0]:  # no repo is made until there is something to put in it
                    stack.enter_context(repo.opened(has_other_uploads))
                    if existing := self.find_existing(operation):  # someone may have filled it meanwhile
                        raise AlreadyThere(existing)
                files[shard.name] = send(shard.name, record, progress.advance)
                measures |= measured
            yield Draft(files, measures, commit)
