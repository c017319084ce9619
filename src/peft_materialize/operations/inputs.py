"""Finding the base and the adapters of a merge."""

from dataclasses import dataclass
from pathlib import Path

from ..adapters.files import AdapterFiles, find_weights, open_adapter
from ..adapters.reading import check_lora_flags, read_config
from ..checkpoints.base import Base, holds_model, open_base
from ..checkpoints.hub import locate
from ..checkpoints.location import LocalFolder
from ..errors import Cancelled, MaterializeError
from ..options.recipe import Recipe
from ..progress import Progress


@dataclass(frozen=True)
class Inputs:
    base: Base
    adapters: list[AdapterFiles]
    recipe: Recipe


def open_inputs(recipe: Recipe, progress: Progress) -> Inputs:
    _refuse_swapped(recipe)
    adapters = [open_adapter(text, recipe, progress) for text in recipe.adapter]
    check_lora_flags(adapters, recipe)
    if recipe.base is not None:
        return Inputs(_open_base(recipe.base, recipe, progress), adapters, recipe)
    config = read_config(adapters[0])
    if not config or not (named := config.get("base_model_name_or_path")):
        raise MaterializeError(f"{adapters[0].label} does not name its base", "pass --base")
    try:
        return Inputs(_open_base(named, recipe, progress), adapters, recipe)
    except Cancelled:
        raise
    except MaterializeError as error:
        raise type(error)(f"{error.message}\n  {config.base_note}", f"pass --base, or {error.hint}") from error


def _open_base(text: str, recipe: Recipe, progress: Progress) -> Base:
    # The transformers engine and remote code need whole files. An upload does not.
    by_range = bool(recipe.push_to or recipe.dry_run) and recipe.engine != "transformers"
    location = locate(text, recipe, progress, by_range)
    if not holds_model(location) and find_weights(location):
        raise MaterializeError(
            f"--base {location.label} is an adapter, not a model", "check that --base and --adapter are not swapped"
        )
    return open_base(location)


def _refuse_swapped(recipe: Recipe) -> None:
    if recipe.hub_only or recipe.base is None:
        return
    base, adapter = (LocalFolder(Path(text).absolute()) for text in (recipe.base, recipe.adapter[0]))
    if find_weights(base) and not holds_model(base) and holds_model(adapter) and not find_weights(adapter):
        raise MaterializeError(
            f"--base and --adapter are swapped: {base.label} is the adapter", "give them the other way round"
        )
