"""What a checkpoint holds, and so how it is merged."""

import dataclasses
from contextlib import suppress

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.bucket import BucketFolder
from peft_materialize.common.options.places import Place, Url
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.scan.files_read import is_full_model


def is_deleted(checkpoint: Place) -> bool:
    """verl deletes the models in a checkpoint, and leaves the folder with its data loader's state."""
    if isinstance(checkpoint, Url):
        with suppress(MaterializeError):  # no answer is no proof
            is_file = checkpoint.name in BucketFolder(checkpoint.parent, Progress()).names()
            return not is_file and BucketFolder(checkpoint, Progress()).entries().keys() <= {"data.pt"}
        return False
    try:
        return [path.name for path in checkpoint.iterdir()] == ["data.pt"]
    except OSError:
        return not checkpoint.exists()


def recipe_for(checkpoint: Place, recipe: Recipe, scale: float) -> Recipe:
    """The recipe's own adapters come first, at full strength."""
    if is_full_model(checkpoint, recipe.adapter_name):
        return dataclasses.replace(recipe, model=str(checkpoint), scale=(scale,))
    adapters = (*recipe.adapter, str(checkpoint))
    return dataclasses.replace(recipe, adapter=adapters, scale=(*(1.0 for _ in recipe.adapter), scale))
