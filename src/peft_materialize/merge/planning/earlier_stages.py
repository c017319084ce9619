"""Adding the stages that an adapter was trained on, where our own manifest names them."""

import dataclasses

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.locations.location import pinned
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.files import AdapterFiles, open_adapter

from .audits.lineage import merge_trained_on, stages_of

# These change what every adapter of a merge does, so stages that were merged under other values cannot join it.
_FOR_ALL_STAGES = ("combine", "lora_alpha", "lora_r", "target_modules", "ignore_keys")


def with_earlier_stages(
    base_label: str, adapters: list[AdapterFiles], first_config: AdapterConfig, recipe: Recipe, progress: Progress
) -> Recipe:
    """The recipe with those stages in front, if all are still there with their hashes. Otherwise it is unchanged."""
    merge = merge_trained_on(adapters[0], first_config, recipe.hub_only)
    if merge is None or merge.base_model != base_label or not (stages := stages_of(merge)):
        return recipe
    if any(getattr(recipe, name) or merge.options.get(name) for name in _FOR_ALL_STAGES):
        return recipe
    if merge.options.get("quantize") or any(sha256_of(files.weights) in stages for files in adapters):
        return recipe
    names = [pinned(adapter.path, adapter.commit) for adapter in merge.adapters]
    try:
        found = [open_adapter(name, recipe, progress) for name in names]
        digests = [{role: sha256_of(file) for role, file in files.files.items()} for files in found]
    except Cancelled:
        raise
    except (MaterializeError, OSError):
        return recipe
    # A file of extra weights that the stage had must be there still, with its hash.
    extras = {digest for of_stage in merge.contents.get("run", {}).get("extra_weights", ()) for digest in of_stage}
    beside = (folder.open(name) for files in found for folder, name in files.run.extra_weights) if extras else ()
    if digests != merge.contents["adapters"] or not extras <= set(map(sha256_of, beside)):
        return recipe
    return dataclasses.replace(
        recipe,
        adapter=(*names, *recipe.adapter),
        scale=(*merge.options["scale"], *recipe.scale),
        base_quantization=recipe.base_quantization or merge.options.get("base_quantization"),
    )
