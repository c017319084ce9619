"""A folder: deciding what to do about whatever is at its path, and building it there."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cache.shared_shards import offer, reuse
from ..checks.hashes import changed_files, damaged_files, edited_files, foreign_files, stray_weights
from ..errors import MaterializeError
from ..manifest import FileRecord, Manifest, MergeManifest, read_manifest
from ..operations.operation import Operation
from ..progress import in_parallel
from ..sources.side_files import is_usual_model_file
from ..storage.files import require_space, sync_folder, write_synced
from ..storage.memory import fits_in_page_cache
from ..storage.publish import MANIFEST, exclusive, publish, recover
from ..storage.staging import Staging, stagings_for
from ..storage.text import json_bytes
from ..version import MERGE_REVISION
from .shards import split, write_folder
from .target import OTHER_PATH, AlreadyThere, Draft, Target, refuse_inputs


@dataclass(frozen=True)
class Occupant:
    hit: Manifest | None = None
    replacing: Collection[str] = ()
    shared: bool = False  # someone else's files stay in the folder


class Folder(Target):
    path: Path
    in_cache = False  # there, the name says whose folder it is

    def __init__(self, path: Path, overwrite: bool, loaded_next: bool = False) -> None:
        """`loaded_next`: a command on this machine is about to read the model."""
        self.path, self._overwrite, self._loaded_next = path, overwrite, loaded_next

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
        def occupant() -> Occupant:
            if (found := self._inspect(operation)).hit:
                raise AlreadyThere(found.hit)
            return found

        def commit(manifest: Manifest) -> Manifest:
            write_synced(folder / MANIFEST, json_bytes(manifest.as_dict()))
            sync_folder(folder)
            operation.progress.advance()
            with exclusive(staging):
                found = occupant()
                publish(staging, found.replacing, keep_folder=found.shared)
            return manifest

        with Staging(self.path) as staging:
            staging.wait_for_earlier_builders(operation.progress)
            if (self.path / MANIFEST).exists():
                operation.hash_inputs()  # before others have to wait for it
            with exclusive(staging):
                occupant()
            (folder := staging.path / "new").mkdir()
            with operation.hashing_meanwhile():
                files, measures = self._fill(folder, operation)
            yield Draft(files, measures, commit, folder)

    def _fill(self, folder: Path, operation: Operation) -> tuple[dict[str, FileRecord], dict[str, Any]]:
        plan, recipe = operation.ready_plan(), operation.recipe
        shards = split(plan.tensors.values(), recipe.max_shard_size, plan.changed)
        identities = {shard.name: found for shard in shards if (found := shard.identity(operation.template))}
        records = in_parallel(
            lambda name, advance: reuse(identities[name], folder / name, self.in_cache, recipe.rehash, advance),
            list(identities),
            recipe.workers,
            operation.progress,
        )
        present = {name: record for name, record in zip(identities, records, strict=True) if record}
        self.make_room(folder, plan.size - sum(record.size for record in present.values()), present, operation)
        keep_warm = self._loaded_next and fits_in_page_cache(plan.size)
        files, measures = write_folder(operation, shards, folder, present, keep_warm)
        for name in identities if self.in_cache else ():
            offer(identities[name], folder / name, files[name].sha256)
        return files, measures

    def make_room(self, folder: Path, size: int, present: Mapping[str, FileRecord], operation: Operation) -> None:
        """For `size` more bytes in a staged folder."""
        require_space(folder.parent.parent, size)

    def _inspect(self, operation: Operation) -> Occupant:
        """Raises if the path holds something that must stay."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise MaterializeError(f"{self.path} exists and is not a folder", OTHER_PATH)
        manifest, own = read_manifest(self.path), set()
        if manifest or (self.in_cache and (self.path / MANIFEST).exists()):
            operation.hash_inputs()  # only now is the key needed before the merge
            own = {MANIFEST, *((manifest and manifest.files) or self._old_scripts_files(operation))}
        foreign = foreign_files(self.path, own)
        if stray := stray_weights(foreign) if manifest or self.in_cache else []:
            raise MaterializeError(
                f"{self.path} holds {stray[0]}: weights that materialize did not write", "move that file away"
            )
        if manifest and manifest.files and operation.corrects(manifest):
            return Occupant(replacing=own, shared=bool(foreign))
        if manifest and manifest.files and manifest.key == operation.key and self._is_whole(manifest, operation):
            return Occupant(hit=manifest)
        if self.in_cache:
            return Occupant(replacing=own, shared=bool(foreign))
        if manifest and not self._overwrite and (difference := _difference(manifest, operation.contents)):
            raise MaterializeError(
                f"{self.path} holds {difference}", f"pass --overwrite to replace it, or {OTHER_PATH}"
            )
        if foreign:
            state = "cannot be replaced" if manifest else "is not empty and is not a merge"
            raise MaterializeError(
                f"{self.path} {state}: it holds {foreign[0]}, which materialize did not write",
                f"move it away, or {OTHER_PATH}",
            )
        return Occupant(replacing=own)

    def _is_whole(self, manifest: Manifest, operation: Operation) -> bool:
        if manifest.merge_revision != MERGE_REVISION or damaged_files(self.path, manifest):
            return False
        if operation.recipe.rehash:
            return not changed_files(self.path, manifest, operation.recipe.workers, operation.progress)
        try:
            return not edited_files(self.path, manifest)
        except FileNotFoundError:  # another process is replacing it
            return False

    def _old_scripts_files(self, operation: Operation) -> list[str]:
        """Without a list, only what `save_pretrained` writes, or the base has too, is taken for the script's."""
        names = [name for name in foreign_files(self.path, set()) if "/" not in name]
        weights = [name for name in stray_weights(names) if name.startswith(("model", "pytorch_model"))]
        of_base = operation.contents.get("base", ())
        return weights + [name for name in names if is_usual_model_file(name) or name in of_base]


def _difference(manifest: Manifest, ours: dict[str, Any]) -> str | None:
    """None for this same merge, which may be rebuilt."""
    if not manifest.files:
        return "an older script's output, with no hashes"
    if (theirs := manifest.contents) == ours:
        return None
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
