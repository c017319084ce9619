"""Deciding what to do about whatever is at the output path, and building a folder there."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints.side_files import is_usual_model_file
from ..errors import MaterializeError
from ..manifest import Manifest, damaged_files, foreign_files, listed_files, read_manifest, stray_weights
from ..operations.inputs import key_of
from ..progress import Progress
from ..storage.digests import LocalFile
from ..storage.files import json_bytes, sync_folder, write_synced
from ..storage.publish import MANIFEST, exclusive, publish, recover
from ..storage.staging import Staging, stagings_for
from ..version import MERGE_REVISION

_OTHER_PATH = "choose another output path"


@dataclass
class Found:
    hit: Manifest | None = None
    replacing: set[str] = field(default_factory=set)
    shared: bool = False  # someone else's files stay in the folder


def refuse_inputs(path: Path, inputs: list[Path]) -> None:
    if inside := next((file for file in inputs if file.is_relative_to(path)), None):
        raise MaterializeError(f"the output {path} is an input, or holds one: {inside}", _OTHER_PATH)


@dataclass
class Destination:
    path: Path
    contents: dict[str, Any]
    overwrite: bool = False
    rehash: bool = False
    in_cache: bool = False

    def inspect(self) -> Found:
        """Raises if the path holds something that must stay."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise MaterializeError(f"{self.path} exists and is not a folder", _OTHER_PATH)
        manifest = read_manifest(self.path)
        listed = listed_files(manifest) if manifest else None
        own = {MANIFEST, *(listed or self._old_scripts_files())} if manifest else set()
        if self.in_cache and not listed and (self.path / MANIFEST).exists():  # named by its key, so it was ours
            own = {MANIFEST, *self._old_scripts_files()}
        foreign = foreign_files(self.path, own)
        if stray := stray_weights(foreign) if manifest or self.in_cache else []:
            raise MaterializeError(
                f"{self.path} holds {stray[0]}: weights that materialize did not write", "move that file away"
            )
        if manifest and listed and manifest.get("key") == key_of(self.contents) and self._is_whole(manifest):
            return Found(hit=manifest)
        if self.in_cache:
            return Found(replacing=own, shared=bool(foreign))
        if manifest and not self.overwrite and (difference := self._difference(manifest)):
            raise MaterializeError(
                f"{self.path} holds {difference}", f"pass --overwrite to replace it, or {_OTHER_PATH}"
            )
        if foreign:
            state = "cannot be replaced" if manifest else "is not empty and is not a merge"
            raise MaterializeError(
                f"{self.path} {state}: it holds {foreign[0]}, which materialize did not write",
                f"move it away, or {_OTHER_PATH}",
            )
        return Found(replacing=own)

    def _is_whole(self, manifest: Manifest) -> bool:
        if manifest.get("merge_revision") != MERGE_REVISION or damaged_files(self.path, manifest):
            return False
        files = manifest["files"].items() if self.rehash else ()
        return all(LocalFile(self.path / name).hash() == entry.get("sha256") for name, entry in files)

    def _old_scripts_files(self) -> list[str]:
        """Without a list, only what `save_pretrained` writes, or the base has too, is taken for the script's."""
        names = [name for name in foreign_files(self.path, set()) if "/" not in name]
        weights = [name for name in stray_weights(names) if name.startswith(("model", "pytorch_model"))]
        return weights + [name for name in names if is_usual_model_file(name) or name in self.contents.get("base", ())]

    def _difference(self, manifest: Manifest) -> str | None:
        """None for this same merge, which may be rebuilt."""
        if not listed_files(manifest):
            return "an older script's output, with no hashes"
        theirs, ours = manifest.get("contents"), self.contents
        if theirs == ours:
            return None
        if not isinstance(theirs, dict) or theirs.keys() != ours.keys() or not isinstance(theirs["options"], dict):
            return "another kind of merge"
        was = {"base": manifest.get("base_model"), "adapters": manifest.get("adapter")}
        differences = [
            f"the {part.removesuffix('s')} differs" + (f" (it was built from {was[part]})" if part in was else "")
            for part in ours
            if part != "options" and theirs[part] != ours[part]
        ]
        differences += [
            f"{name} is {theirs['options'].get(name)} there and {value} here"
            for name, value in ours["options"].items()
            if theirs["options"].get(name) != value
        ]
        return "another merge: " + "; ".join(differences)

    def look(self) -> Manifest | None:
        """The manifest, if this merge is already there. Also settles what crashed runs have left."""
        recover(self.path)
        try:
            return self.inspect().hit
        except MaterializeError:
            if not stagings_for(self.path):
                return self.inspect().hit  # what another process was publishing is in place by now
            with Staging(self.path) as staging, exclusive(staging):
                return self.inspect().hit

    def build(self, write: Callable[[Path], Manifest], progress: Progress) -> tuple[Manifest, bool]:
        """`write` fills a new folder. Returns the manifest, and whether another process got there first."""
        with Staging(self.path) as staging:
            staging.wait_for_earlier_builders(progress)
            with exclusive(staging):
                if hit := self.inspect().hit:
                    return hit, True
            manifest = write(staging.path / "new")
            write_synced(staging.path / "new" / MANIFEST, json_bytes(manifest))
            sync_folder(staging.path / "new")
            progress.advance()
            with exclusive(staging):
                if (found := self.inspect()).hit:
                    return found.hit, True
                publish(staging, found.replacing, keep_folder=found.shared)
        return manifest, False
