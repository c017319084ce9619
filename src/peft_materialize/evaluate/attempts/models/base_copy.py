"""A base in a bucket is downloaded once for a sweep, and not once for each checkpoint."""

from peft_materialize.common.locations.bucket import BucketFile
from peft_materialize.common.locations.bucket_copies import Copies
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.options.places import is_url
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import format_size
from peft_materialize.merge.cache.entries import budget
from peft_materialize.merge.inputs.base import open_base

_MERGES_ON_DISK = 2  # the one that is evaluated, and the next


class BaseCopy:
    """The copy of one sweep's base on one machine. It lasts until `close`."""

    def __init__(self) -> None:
        self._copies = Copies()
        self._is_tried = False

    def ensure(self, recipe: Recipe, progress: Progress) -> None:
        """Download the recipe's base if it lies in a bucket, and the cache has room for it beside the merges."""
        if self._is_tried or recipe.model or not (recipe.base and is_url(recipe.base)):
            return
        self._is_tried = True
        files = open_base(locate(recipe.base, recipe, progress)).files.values()
        versioned = {file.version_id: file for file in files if isinstance(file, BucketFile) and file.version_id}
        size = sum(file.size for file in versioned.values())
        limit = budget()
        is_allowed = limit is None or limit >= (1 + _MERGES_ON_DISK) * size
        if not (versioned and is_allowed and self._copies.add(versioned, _MERGES_ON_DISK * size, progress)):
            progress.on_note(
                f"{recipe.base} is read again for each checkpoint, as the cache cannot keep its {format_size(size)}. "
                "A copy on disk as --base would be faster"
            )

    def close(self) -> None:
        self._copies.close()
