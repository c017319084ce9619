"""How the trainer quantized the base on loading it, from the flag and from each stage's files."""

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..adapters.methods import initialisation, moves_base
from ..checkpoints.base import Base
from ..errors import MaterializeError
from ..options.recipe import Recipe
from ..quantization.on_load import OnLoad, stated_on_load


def choose_on_load(base: Base, first: AdapterFiles, config: AdapterConfig, recipe: Recipe) -> OnLoad | None:
    asked, own = recipe.base_quantization, stated_on_load(base.quantization)
    if base.quantization and asked not in (None, "none", own and own.kind):
        raise MaterializeError(
            f"--base-quantization is {asked}, but {base.label} is quantized already", "drop the flag"
        )
    stated = stated_on_load(first.run.quantization)
    kind = asked or (stated.kind if stated else "none")
    on_load = None if base.quantization or kind == "none" else OnLoad(kind, stated.skipped if stated else None)
    if moves_base(config) and (on_load or (own and initialisation(config) == "olora")):
        raise MaterializeError(
            f"{config.label}: {initialisation(config)} on a bitsandbytes base cannot be merged exactly: "
            "the weights that it moved were quantized afterwards",
            "evaluate it unmerged, with PeftModel.from_pretrained",
        )
    return on_load
