"""`--push-to`: a Hub repo as a target. Each shard is merged, uploaded and deleted in turn, and one commit follows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import InputFile, digest_of
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import Staging, stagings_for
from peft_materialize.common.files.text import json_bytes, parse_object
from peft_materialize.common.locations.side_files import CARD
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Advance, Progress, cancellable, in_parallel
from peft_materialize.merge.manifest import FileRecord, Manifest, parse_manifest
from peft_materialize.merge.planning.finished_model import FinishedModel
from peft_materialize.merge.planning.operation import Operation

from .hub_repo import HubRepo
from .look_up import Build, Hit, Listing
from .model_card import card_for_hub
from .shards import Shard, small_files, split, write_small_file
from .target import AlreadyThere, Draft, Target, decide, without_files


class HubTarget(Target):
    """A model repo on the Hub."""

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
        return isinstance(self._decide(operation), Hit)

    def find_existing(self, operation: Operation) -> Manifest | None:
        decision = self._decide(operation)
        if isinstance(decision, Build):
            operation.hash_inputs()
            return None
        return self._without_needless(decision, operation) if decision.needless else decision.manifest

    def _decide(self, operation: Operation) -> Hit | Build:
        repo = self._repo
        progress = operation.progress
        input_repos = ["/".join(label.split("/")[:2]).lower() for label in operation.labels]
        if repo.repo.lower() in input_repos:  # the label of a local input starts with a slash, and matches no repo
            raise MaterializeError(f"{repo.repo} is an input of this merge", "push to another repo")
        listing = Listing(
            kind="repo",
            label=repo.repo,
            names=list(repo.files),
            manifest=parse_manifest(cancellable(repo.read_manifest, progress)),
            find_changed=lambda files: cancellable(lambda: repo.changed_files(files), progress),
        )
        decision = decide(listing, operation, operation.recipe.overwrite)
        # The card of a shipped model holds its evidence, so it is not left out as that of a merge is.
        is_in_the_way = isinstance(operation, FinishedModel) and CARD in repo.files and not operation.recipe.overwrite
        if is_in_the_way and isinstance(decision, Build):
            raise MaterializeError(f"{repo.repo} has a {CARD} already", "pass --overwrite to replace it")
        return decision

    def _without_needless(self, hit: Hit, operation: Operation) -> Manifest | None:
        """Commit the removal of the files that an older release should not have uploaded."""
        repo = self._repo
        changed = repo.changed_files({name: hit.manifest.files[name] for name in hit.needless})
        self.removed = tuple(name for name in hit.needless if name not in changed)
        content = json_bytes(without_files(parse_object(repo.read_manifest(), MANIFEST), hit.needless))
        repo.add_small_file(MANIFEST, content)
        repo.commit(content, self.removed, "Remove files that are no part of the model")
        self._warn_of_history(operation.progress)
        return parse_manifest(content)

    def _warn_of_history(self, progress: Progress) -> None:
        if self.removed:
            progress.on_warning(
                f"the history of {self._repo.repo} still has the removed files. "
                "If one is secret, change that secret, and squash the repo's history"
            )

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        repo = self._repo
        progress = operation.progress
        plan = operation.ready_plan()
        shards = split(plan.tensors.values(), operation.spec.options.max_shard_size)
        # It is named for the repo, so that uploads to one repo see each other, in any process that shares the cache.
        staging = Staging(cache_folder("uploads-v1") / digest_of(repo.url.lower()))
        files: dict[str, FileRecord] = {}
        measures: dict[str, Any] = {}
        build: Build | None = None

        def has_other_uploads() -> bool:
            return any(found.path != staging.path and not found.dead for found in stagings_for(staging.target))

        def open_repo() -> Build:
            """No repo is made until there is something to put in it. Someone may have filled it meanwhile."""
            stack.enter_context(repo.opened(has_other_uploads))
            decision = self._decide(operation)
            if isinstance(decision, Hit):
                raise AlreadyThere(decision.manifest)
            return decision

        def commit(manifest: Manifest) -> Manifest:
            decision = build or open_repo()
            progress.on_stage("uploading the config and tokenizer", 0)
            for name, content in self._small_files(operation, shards, manifest).items():
                files[name] = self._send_small_file(name, content, scratch, progress)
            manifest = replace(manifest, files=dict(sorted(files.items())))
            content = json_bytes(manifest.as_dict())
            self._send_small_file(MANIFEST, content, scratch, progress)
            progress.on_stage("committing", 0)
            checkpoint = operation.labels[-1].rpartition("/")[2]
            repo.commit(content, decision.replacing, f"Merge {checkpoint} into its base")
            self.removed = decision.needless
            self._warn_of_history(progress)
            return manifest

        with staging, ExitStack() as stack:
            scratch = staging.path / "file"
            require_space(scratch, max((shard.size for shard in shards), default=0))
            progress.on_stage("merging and uploading", sum(shard.size for shard in shards))
            for shard in shards:
                record, measured = _write_shard(shard, scratch, operation)
                build = build or open_repo()
                self._send(shard.name, scratch, record, progress, progress.advance)
                files[shard.name] = record
                measures |= measured
            yield Draft(files, measures, commit)

    def _small_files(
        self, operation: Operation, shards: list[Shard], manifest: Manifest
    ) -> dict[str, InputFile | bytes]:
        """Return all but the shards. The base's card would describe another model, so the repo gets one of its own."""
        files = {name: content for name, content in small_files(operation, shards).items() if name != CARD}
        if CARD in self._repo.files and not operation.recipe.overwrite:
            operation.progress.on_warning(
                f"{self._repo.repo} has a {CARD} already, which is kept; --overwrite replaces it"
            )
            return files
        card = card_for_hub(operation, manifest)
        return files | {CARD: card} if card else files

    def _send(self, name: str, scratch: Path, record: FileRecord, progress: Progress, advance: Advance) -> None:
        cancellable(lambda: self._repo.upload(name, scratch, record, advance), progress)
        scratch.unlink()

    def _send_small_file(self, name: str, content: InputFile | bytes, scratch: Path, progress: Progress) -> FileRecord:
        def uncounted(count: int) -> None:
            """The bar counts the shards' bytes that the Hub has taken, and nothing else."""
            progress.advance()

        record = write_small_file(scratch, content, uncounted)
        self._send(name, scratch, record, progress, uncounted)
        return record


def _write_shard(shard: Shard, path: Path, operation: Operation) -> tuple[FileRecord, dict[str, Any]]:
    """Write on a worker thread, where a kernel may limit its threads. The progress bar counts only the upload."""

    def write(shard: Shard, advance: Advance) -> tuple[FileRecord, dict[str, Any]]:
        return shard.write(path, operation.kernel, lambda count: advance(0))

    [written] = in_parallel(write, [shard], 1, operation.progress)
    return written
