"""A folder as a target. The model is written beside it, and renamed into place once it has passed its checks."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.files.disk import replace_file, require_space, sync_folder, write_synced
from peft_materialize.common.files.memory import fits_in_page_cache
from peft_materialize.common.files.publish import MANIFEST, exclusive, publish, recover
from peft_materialize.common.files.staging import Staging, stagings_for
from peft_materialize.common.files.text import INDEX_LIMIT, json_bytes, parse_object, read_bytes
from peft_materialize.common.progress import in_parallel
from peft_materialize.merge.cache.shared_shards import offer, recall_copied, remember_copied, reuse
from peft_materialize.merge.checks.hashes import (
    SET_ASIDE,
    changed_files,
    damaged_files,
    edited_files,
    foreign_files,
    note_published,
    stray_weights,
)
from peft_materialize.merge.identity import compare
from peft_materialize.merge.manifest import FileRecord, Manifest, read_manifest
from peft_materialize.merge.migrations import unlisted_model_files
from peft_materialize.merge.planning.operation import Operation

from .head_start import HeadStart, head_start
from .look_up import OTHER_PATH, Build, Change, Hit, Listing
from .set_aside import is_worth_keeping, set_aside
from .shards import split, write_folder
from .target import AlreadyThere, Draft, Target, decide, refuse_inputs, without_files


class Folder(Target):
    """A folder on this machine."""

    path: Path
    kind: Literal["folder", "cache"] = "folder"

    def __init__(
        self, path: Path, overwrite: bool, loaded_next: bool = False, started: HeadStart | None = None
    ) -> None:
        """`loaded_next` says that a command on this machine is about to read the model."""
        self.path = path
        self._overwrite = overwrite
        self._loaded_next = loaded_next
        self._started = started

    def holds(self, operation: Operation) -> bool:
        refuse_inputs(self.path, operation)
        return isinstance(self._decide(operation), Hit)

    def find_existing(self, operation: Operation) -> Manifest | None:
        """This also settles what crashed runs have left, and removes needless files from an older release's merge."""
        refuse_inputs(self.path, operation)
        recover(self.path)
        try:
            decision = self._decide(operation)
        except MaterializeError:  # another process may have been in the middle of publishing
            if stagings_for(self.path):
                with Staging(self.path) as staging, exclusive(staging):
                    decision = self._decide(operation)
            else:
                decision = self._decide(operation)
        if isinstance(decision, Build):
            return None
        return self._without_needless(operation) if decision.needless else decision.manifest

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        with Staging(self.path) as staging:
            staging.wait_for_earlier_builders(operation.progress)
            # Hash before others have to wait for it. With the base's digests, unchanged shards need no hashing either.
            if (self.path / MANIFEST).exists() or not operation.is_slow_to_hash():
                operation.hash_inputs()
            with exclusive(staging):
                self._decide_to_build(operation)
            folder = staging.path / "new"
            folder.mkdir()
            with operation.hashing_meanwhile():
                files, measures = self._fill(folder, operation)
            yield Draft(files, measures, functools.partial(self._commit, staging, operation), folder)

    def make_room(self, folder: Path, size: int, present: Mapping[str, FileRecord], operation: Operation) -> None:
        """Make sure that `size` more bytes fit into a staged folder, which has the shards in `present` already."""
        require_space(folder.parent.parent, size)

    def stamped(self, manifest: Manifest, operation: Operation) -> Manifest:
        """Return the manifest as this target stores it.

        A later adapter may name this folder as its base, so it notes whether the folder has held another merge.
        """
        stored = read_manifest(self.path)
        if stored and (stored.replaced_another or compare(stored, operation).kind == "other"):
            return replace(manifest, replaced_another=True)
        return manifest

    def _commit(self, staging: Staging, operation: Operation, manifest: Manifest) -> Manifest:
        operation.progress.advance()  # the last moment for Cancel
        with exclusive(staging):
            build = self._decide_to_build(operation)
            folder = staging.path / "new"
            for name in build.kept_cards:
                (folder / name).unlink(missing_ok=True)
            files = {name: record for name, record in manifest.files.items() if name not in build.kept_cards}
            final = self.stamped(replace(manifest, files=files), operation)
            write_synced(folder / MANIFEST, final.as_bytes())
            sync_folder(folder)
            for name in build.users_own:
                if is_worth_keeping(self.path / name):
                    kept = set_aside(self.path, name, staging.path / "kept")
                    operation.progress.on_warning(f"{self.path / name} was not the merge's own. It is kept as {kept}")
            publish(staging, build.replacing, keep_folder=build.has_other_files or (self.path / SET_ASIDE).exists())
            note_published(self.path, final)
        self.removed = build.needless
        return final

    def _decide_to_build(self, operation: Operation) -> Build:
        decision = self._decide(operation)
        if isinstance(decision, Hit):
            raise AlreadyThere(decision.manifest)
        return decision

    def _decide(self, operation: Operation) -> Hit | Build:
        """List the folder, and look the operation up in it."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise MaterializeError(f"{self.path} exists and is not a folder", OTHER_PATH)
        manifest = read_manifest(self.path)
        names = foreign_files(self.path, set())
        unlisted = []
        lists_nothing = not manifest.files if manifest else (self.kind == "cache" and MANIFEST in names)
        if lists_nothing:
            top = [name for name in names if "/" not in name]
            of_base = operation.main_input.location.names() if operation.main_input else ()
            unlisted = [MANIFEST, *unlisted_model_files(top, stray_weights(top), of_base)]
        find_changed = functools.partial(self._find_changed, operation)
        listing = Listing(self.kind, str(self.path), names, manifest, find_changed, unlisted)
        return decide(listing, operation, self._overwrite)

    def _find_changed(self, operation: Operation, files: Mapping[str, FileRecord]) -> dict[str, Change]:
        workers = operation.recipe.workers
        try:
            if operation.recipe.rehash or damaged_files(self.path, files):
                names = list(changed_files(self.path, files, workers, operation.progress))
            else:
                names = edited_files(self.path, files, workers, operation.progress)
        except FileNotFoundError:  # another process is replacing it
            names = list(files)
        return {name: "edited" if (self.path / name).exists() else "missing" for name in names}

    def _without_needless(self, operation: Operation) -> Manifest | None:
        """Remove the files that an older release should not have copied. One that the user has edited is theirs."""
        with Staging(self.path) as staging, exclusive(staging):
            hit = self._decide(operation)
            if isinstance(hit, Build):
                return None
            records = {name: hit.manifest.files[name] for name in hit.needless}
            changed = self._find_changed(operation, records)
            self.removed = tuple(name for name in hit.needless if name not in changed)
            # The files go first. After a crash in between, the manifest still names them, and the next run finishes.
            for name in self.removed:
                (self.path / name).unlink()
            stored = parse_object(read_bytes(self.path / MANIFEST, INDEX_LIMIT), MANIFEST)
            replace_file(self.path / MANIFEST, json_bytes(without_files(stored, hit.needless)))
            return read_manifest(self.path)

    def _fill(self, folder: Path, operation: Operation) -> tuple[dict[str, FileRecord], dict[str, Any]]:
        """Write every file but the manifest. A shard that only has the base's values is shared if the cache has it."""
        plan = operation.ready_plan()
        shards = split(plan.tensors.values(), operation.spec.options.max_shard_size, plan.changed)
        identities = {}
        for shard in shards:
            identity = shard.identity(operation.main_input)
            if identity:
                identities[shard.name] = identity
                shard.known_digest = None if operation.recipe.rehash else recall_copied(identity)
        early = self._started.take(shards, folder, operation.progress) if self._started else None
        present = early.files if early else self._reused(identities, folder, operation)
        self.make_room(folder, plan.size - sum(record.size for record in present.values()), present, operation)
        keep_warm = self._loaded_next and fits_in_page_cache(plan.size)
        files, measures = write_folder(operation, shards, folder, present, keep_warm)
        for shard in shards:
            if shard.name in identities and not shard.known_digest:
                remember_copied(identities[shard.name], files[shard.name].sha256)
            if shard.name in identities and self.kind == "cache":
                offer(identities[shard.name], folder / shard.name, files[shard.name].sha256)
        return files, early.measures if early else measures

    def _reused(self, identities: dict[str, str], folder: Path, operation: Operation) -> dict[str, FileRecord]:
        """Put into the folder those of the shards that the cache holds, and return their records."""
        may_link = self.kind == "cache"
        records = in_parallel(
            lambda name, advance: reuse(identities[name], folder / name, may_link, operation.recipe.rehash, advance),
            list(identities),
            operation.recipe.workers,
            operation.progress,
        )
        return {name: record for name, record in zip(identities, records, strict=True) if record}


@contextmanager
def output_folder(operation: Operation, path: Path, overwrite: bool) -> Iterator[Folder]:
    """Open --output. A new folder on an unseen base is written while the base is hashed and the merge is planned."""
    with ExitStack() as stack:
        started = None
        with os_errors(path):
            if not os.path.lexists(path):
                started = stack.enter_context(head_start(operation, path))
            if started:
                operation.hash_inputs()
        yield Folder(path, overwrite, started=started)
