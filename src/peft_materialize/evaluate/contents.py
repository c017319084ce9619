"""What a checkpoint holds, and so how it is merged."""

import dataclasses
from pathlib import Path

from ..adapters.files import open_adapter
from ..errors import MaterializeError
from ..options.recipe import Recipe
from ..progress import Progress
from ..storage.digests import InputFile, LocalFile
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
