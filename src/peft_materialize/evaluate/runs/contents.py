"""What a checkpoint holds, and so how it is merged."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile, digest_of
from peft_materialize.common.files.hashing import digests
from peft_materialize.common.locations.bucket import BucketFolder
from peft_materialize.common.locations.excerpt import Excerpt
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.options.places import Place, Url
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.adapters.files import open_adapter
from peft_materialize.merge.inputs.full_model import open_full_model
from peft_materialize.merge.inputs.inventory import find_model, kind_of
from peft_materialize.merge.pipeline import Merge
from peft_materialize.merge.planning.full_model import FullFineTune


def _is_full_model(checkpoint: Place, adapter_name: str | None) -> bool:
    """One that cannot be read counts as an adapter, whose merge then names the cause."""
    try:
        return kind_of(folder_at(checkpoint, Progress()), adapter_name) == "model"
    except (OSError, MaterializeError):
        return False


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
    if _is_full_model(checkpoint, recipe.adapter_name):
        return dataclasses.replace(recipe, model=str(checkpoint), scale=(scale,))
    adapters = (*recipe.adapter, str(checkpoint))
    return dataclasses.replace(recipe, adapter=adapters, scale=(*(1.0 for _ in recipe.adapter), scale))


def _model_files(checkpoint: Place) -> list[InputFile]:
    if not (inventory := find_model(folder_at(checkpoint, Progress()))):
        return []
    model = open_full_model(inventory, trusts_code=False)
    _ = model.state
    return list(model.files.values())


def _adapter_files(checkpoint: Place, recipe: Recipe) -> list[InputFile]:
    adapter = open_adapter(str(checkpoint), recipe, Progress(), recipe.adapter_name)
    adapter.read()
    if adapter.config:
        adapter.config.read_object()
    elif recipe.lora_alpha is None:
        return []
    run, location = adapter.run, adapter.location
    # ReLoRA's own base, and DPO's copy of its starting point, which a first stage is compared with.
    folders = filter(None, [run.moved_base, "ref" if recipe.adapter else None])
    beside = [location.open(name) for folder in folders for name in location.names(folder)] if location else []
    beside += run.judged
    return [*adapter.files.values(), *run.modules.values(), *filter(None, [run.record]), *beside]


def files_read(checkpoint: Place, recipe: Recipe) -> list[InputFile]:
    """The files that its merge reads. Empty while they are not all there and whole."""
    try:
        files = (
            _model_files(checkpoint)
            if _is_full_model(checkpoint, recipe.adapter_name)
            else _adapter_files(checkpoint, recipe)
        )
    except (OSError, MaterializeError):
        return []
    return [file.whole if isinstance(file, Excerpt) else file for file in files]


def base_identity(merge: Merge) -> str:
    """The base's row is merged at scale 0 with some checkpoint's side files, and does not depend on which one."""
    contents = merge.contents
    last = merge.model if isinstance(merge, FullFineTune) else merge.inputs.adapters[-1]
    run = dict(contents.get("run", {}))
    if any(earlier := run.pop("extra_weights", [])[:-1]):  # the checkpoint's own are at scale 0
        run["extra_weights"] = earlier
    more = contents.get("adapters", [])[:-1] + ([run] if run else [])
    return digest_of([contents["base"], digests(last.side_files), contents["options"], *more])


def setup_of(merge: Merge, ignoring_scale: bool) -> str:
    """The digest of what comparable rows have in common: the base, the first stages and the options."""
    contents = merge.contents
    options = contents["options"] | ({"scale": [1.0] * len(merge.recipe.scale)} if ignoring_scale else {})
    base = contents["base"]
    if isinstance(merge, FullFineTune):  # whose key has the base's weights only if it is scaled
        base = digests(merge.base.side_files) if merge.base else {}
    return digest_of([base, options, *contents.get("adapters", [])[:-1]])


def origin_of(merge: Merge, vllm_args: Sequence[str]) -> str | None:
    """The digest of what the base's row has in common with the others. A full model does not depend on the base."""
    if isinstance(merge, FullFineTune):
        return None
    options = merge.recipe.content_options() | {"scale": None}
    return digest_of([merge.contents["base"], merge.contents["adapters"][:-1], options, vllm_args])
