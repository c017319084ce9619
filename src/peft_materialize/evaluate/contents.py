"""What a checkpoint holds, and so how it is merged."""

import dataclasses
from pathlib import Path

from ..adapters.files import open_adapter
from ..errors import MaterializeError
from ..operations.adapter_merge import AdapterMerge
from ..options.recipe import Recipe
from ..progress import Progress
from ..storage.digests import InputFile, LocalFile, digest_of
from ..storage.hashing import digests
from ..tensors.files import read_tensors


class _Silent(Progress):
    def on_warning(self, message: str) -> None:
        """The merge gives it again."""


def recipe_for(checkpoint: Path, recipe: Recipe, scale: float) -> Recipe:
    """The recipe's own adapters come first, at full strength."""
    adapters = (*recipe.adapter, str(checkpoint))
    return dataclasses.replace(recipe, adapter=adapters, scale=(*(1.0 for _ in recipe.adapter), scale))


def files_read(checkpoint: Path, recipe: Recipe) -> list[Path] | None:
    """The files that its merge reads. None while they are not all there and whole."""
    try:
        adapter = open_adapter(str(checkpoint), recipe, _Silent())
        read_tensors(adapter.weights)
        if adapter.config:
            adapter.config.read_object()
        elif recipe.lora_alpha is None:
            return None
        files: list[InputFile] = list(adapter.files.values())
    except (OSError, MaterializeError):
        return None
    return [file.path for file in files if isinstance(file, LocalFile)]


def base_identity(merge: AdapterMerge) -> str:
    """The base's row is merged at scale 0 with some checkpoint's side files, and does not depend on which one."""
    contents, side_files = merge.contents, digests(merge.inputs.adapters[-1].side_files)
    settings = [contents["run"]] if "run" in contents else []
    return digest_of([contents["base"], side_files, contents["options"], *contents["adapters"][:-1], *settings])


def setup_of(merge: AdapterMerge, ignoring_scale: bool) -> str:
    """The digest of what comparable rows have in common: the base, the first stages and the options."""
    contents = merge.contents
    options = contents["options"] | ({"scale": [1.0] * len(merge.recipe.scale)} if ignoring_scale else {})
    return digest_of([contents["base"], options, *contents.get("adapters", [])[:-1]])
