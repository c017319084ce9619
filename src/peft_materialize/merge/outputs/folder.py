"""A folder: deciding what to do about whatever is at its path, and building it there."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.files.disk import require_space, sync_folder, write_synced
from peft_materialize.common.files.memory import fits_in_page_cache
from peft_materialize.common.files.publish import MANIFEST, exclusive, publish, recover
from peft_materialize.common.files.staging import Staging, stagings_for
from peft_materialize.common.progress import in_parallel
from peft_materialize.common.version import MERGE_REVISION
from peft_materialize.merge.cache.shared_shards import offer, recall_copied, remember_copied, reuse
from peft_materialize.merge.checks.hashes import (
    SET_ASIDE,
    changed_files,
    damaged_files,
    edited_files,
    foreign_files,
    note_published,
    stray_settings,
    stray_weights,
)
from peft_materialize.merge.manifest import FileRecord, Manifest, MergeManifest, read_manifest
from peft_materialize.merge.migrations import unlisted_model_files
from peft_materialize.merge.planning.operation import Operation

from .head_start import HeadStart, head_start
from .set_aside import is_worth_keeping, set_aside
from .shards import split, write_folder
from .target import OTHER_PATH, AlreadyThere, Draft, Target, refuse_inputs


@dataclass(frozen=True)
class Existing:
    """What lies at the folder's path, and what a merge has to do about it."""

    hit: Manifest | None = None
    replacing: Collection[str] = ()
    users_own: Collection[str] = ()  # those among them that a user edited or added, of which a copy is kept
    shared: bool = False  # someone else's files stay in the folder


class Folder(Target):
    path: Path
    in_cache = False  # there, the name says whose folder it is

    def __init__(
        self, path: Path, overwrite: bool, loaded_next: bool = False, started: HeadStart | None = None
    ) -> None:
        """`loaded_next`: a command on this machine is about to read the model."""
        self.path, self._overwrite, self._loaded_next = path, overwrite, loaded_next
        self._started = started

    def holds(self, operation: Operation) -> bool:
        refuse_inputs(self.path, operation)
        return self._inspect(operation).hit is not None

    def find_existing(self, operation: Operation) -> Manifest | None:
        """Also settles what crashed runs have left."""
        refuse_inputs(self.path, operation)
        recover(self.path)
        try:
            return self._inspect(operation).hit
        except MaterializeError:
            if not stagings_for(self.path):
                return self._inspect(operation).hit  # what another process was publishing is in place by now
            with Staging(self.path) as staging, exclusive(staging):
                return self._inspect(operation).hit

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        def existing() -> Existing:
            if (found := self._inspect(operation)).hit:
                raise AlreadyThere(found.hit)
            return found

        def commit(manifest: Manifest) -> Manifest:
            write_synced(folder / MANIFEST, manifest.as_bytes())
            sync_folder(folder)
            operation.progress.advance()
            with exclusive(staging):
                found = existing()
                for name in found.users_own:
                    kept = set_aside(self.path, name, staging.path / "kept")
                    operation.progress.on_warning(f"{self.path / name} was not the merge's own. It is kept as {kept}")
                publish(staging, found.replacing, keep_folder=found.shared or (self.path / SET_ASIDE).exists())
                note_published(self.path, manifest)
            return manifest

        with Staging(self.path) as staging:
            staging.wait_for_earlier_builders(operation.progress)
            # Before others have to wait for it. With the base's digests, unchanged shards need no hashing either.
            if (self.path / MANIFEST).exists() or not operation.is_slow_to_hash():
                operation.hash_inputs()
            with exclusive(staging):
                existing()
            (folder := staging.path / "new").mkdir()
            with operation.hashing_meanwhile():
                files, measures = self._fill(folder, operation)
            yield Draft(files, measures, commit, folder)

    def _fill(self, folder: Path, operation: Operation) -> tuple[dict[str, FileRecord], dict[str, Any]]:
        plan, recipe = operation.ready_plan(), operation.recipe
        shards = split(plan.tensors.values(), recipe.max_shard_size, plan.changed)
        identities = {shard.name: found for shard in shards if (found := shard.identity(operation.template))}
        early = self._started.take(shards, folder, operation.progress) if self._started else None
        present = early.files if early else self._reused(identities, folder, operation)
        self.make_room(folder, plan.size - sum(record.size for record in present.values()), present, operation)
        known = {} if recipe.rehash else {name: recall_copied(identity) for name, identity in identities.items()}
        for shard in shards:
            shard.known_digest = known.get(shard.name)
        keep_warm = self._loaded_next and fits_in_page_cache(plan.size)
        files, measures = write_folder(operation, shards, folder, present, keep_warm)
        for name, identity in identities.items():
            if not known.get(name):
                remember_copied(identity, files[name].sha256)
            if self.in_cache:
                offer(identity, folder / name, files[name].sha256)
        return files, early.measures if early else measures

    def _reused(self, identities: dict[str, str], folder: Path, operation: Operation) -> dict[str, FileRecord]:
        """Those of the shards that the cache holds, and has now put into the folder."""
        records = in_parallel(
            lambda name, advance: reuse(
                identities[name], folder / name, self.in_cache, operation.recipe.rehash, advance
            ),
            list(identities),
            operation.recipe.workers,
            operation.progress,
        )
        return {name: record for name, record in zip(identities, records, strict=True) if record}

    def make_room(self, folder: Path, size: int, present: Mapping[str, FileRecord], operation: Operation) -> None:
        """For `size` more bytes in a staged folder."""
        require_space(folder.parent.parent, size)

    def _inspect(self, operation: Operation) -> Existing:
        """Raises if the path holds something that must stay."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise MaterializeError(f"{self.path} exists and is not a folder", OTHER_PATH)
        manifest, own = read_manifest(self.path), set()
        if manifest or (self.in_cache and (self.path / MANIFEST).exists()):
            operation.hash_inputs()  # only now is the key needed before the merge
            own = {MANIFEST, *((manifest and manifest.files) or self._unlisted_files(operation))}
        foreign = foreign_files(self.path, own)
        if stray := stray_weights(foreign) if manifest or self.in_cache else []:
            raise MaterializeError(
                f"{self.path} holds {stray[0]}: weights that materialize did not write", "move that file away"
            )
        is_corrected = bool(manifest and manifest.files and operation.corrects(manifest))
        is_same = bool(manifest and manifest.files and manifest.contents == operation.contents)
        if not (is_same or is_corrected or self.in_cache):
            self._refuse_to_replace(manifest, foreign, operation)
        added = stray_settings(foreign)
        unsound = self._unsound_files(manifest, operation) if manifest else []
        is_current = manifest and manifest.key == operation.key and manifest.merge_revision == MERGE_REVISION
        if is_same and is_current and not (is_corrected or added or unsound):
            return Existing(hit=manifest)
        # An entry of the cache is safe to delete, and its shards may be shared.
        edited = [] if self.in_cache else [name for name in unsound if is_worth_keeping(self.path / name)]
        return Existing(replacing={*own, *added}, users_own=[*edited, *added], shared=bool(foreign))

    def _refuse_to_replace(self, manifest: Manifest | None, foreign: list[str], operation: Operation) -> None:
        """For another merge than this one, or none."""
        if manifest and not self._overwrite:
            raise MaterializeError(
                f"{self.path} holds {_difference(manifest, operation.contents)}",
                f"pass --overwrite to replace it, or {OTHER_PATH}",
            )
        if foreign:
            state = "cannot be replaced" if manifest else "is not empty and is not a merge"
            raise MaterializeError(
                f"{self.path} {state}: it holds {foreign[0]}, which materialize did not write",
                f"move it away, or {OTHER_PATH}",
            )

    def _unsound_files(self, manifest: Manifest, operation: Operation) -> list[str]:
        """Empty if every file is what the manifest says."""
        workers, progress = operation.recipe.workers, operation.progress
        try:
            if operation.recipe.rehash or damaged_files(self.path, manifest):
                return list(changed_files(self.path, manifest, workers, progress))
            return edited_files(self.path, manifest, workers, progress)
        except FileNotFoundError:  # another process is replacing it
            return list(manifest.files)

    def _unlisted_files(self, operation: Operation) -> list[str]:
        names = [name for name in foreign_files(self.path, set()) if "/" not in name]
        return unlisted_model_files(names, stray_weights(names), operation.contents.get("base", ()))


@contextmanager
def output_folder(operation: Operation, path: Path, overwrite: bool) -> Iterator[Folder]:
    """A new folder on an unseen base is written while the base is hashed and the merge is planned."""
    with ExitStack() as stack:
        with os_errors(path):
            started = None if os.path.lexists(path) else stack.enter_context(head_start(operation, path))
            if started:
                operation.hash_inputs()
        yield Folder(path, overwrite, started=started)


def _difference(manifest: Manifest, ours: dict[str, Any]) -> str:
    if not manifest.files:
        return "an older script's output, with no hashes"
    theirs = manifest.contents
    if theirs.keys() - {"run"} != ours.keys() - {"run"} or not isinstance(theirs["options"], dict):
        return "another kind of merge"
    was = {"base": manifest.base_model, "adapters": manifest.adapter} if isinstance(manifest, MergeManifest) else {}
    differences = [
        f"the {part.removesuffix('s')} differs" + (f" (it was built from {was[part]})" if part in was else "")
        for part in ours | theirs
        if part != "options" and theirs.get(part) != ours.get(part)
    ]
    differences += [
        f"{name} is {theirs['options'].get(name)} there and {ours['options'].get(name)} here"
        for name in ours["options"] | theirs["options"]
        if theirs["options"].get(name) != ours["options"].get(name)
    ]
    return "another merge: " + "; ".join(differences)
