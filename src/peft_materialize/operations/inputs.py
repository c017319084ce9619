"""Finding the base and the adapters of a merge."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles, find_weights, open_adapter
from ..adapters.reading import check_lora_flags, read_config
from ..checkpoints.base import Base, holds_model, open_base, with_moved_weights
from ..errors import Cancelled, MaterializeError
from ..findings import finding
from ..options.recipe import Recipe
from ..progress import Progress
from ..sources.hub import locate
from ..sources.location import LocalFolder
from .earlier_stages import with_earlier_stages
from .run_settings import RunSettings, read_run_settings


@dataclass(frozen=True)
class Inputs:
    base: Base
    adapters: list[AdapterFiles]
    recipe: Recipe
    run: RunSettings
    base_was_chosen: bool  # the checkpoint decided on other weights than --base alone gives


def open_inputs(recipe: Recipe, progress: Progress) -> Inputs:
    _refuse_swapped(recipe)
    adapters = [open_adapter(text, recipe, progress) for text in recipe.adapter]
    check_lora_flags(adapters, recipe)
    first, config = adapters[0], read_config(adapters[0]) or AdapterConfig({}, adapters[0].label)
    revision = _pinned_revision(first, config)
    base, is_pinned = _find_base(config, revision, recipe, progress)
    if (whole := with_earlier_stages(base.label, adapters, config, recipe, progress)) is not recipe:
        inputs = open_inputs(whole, progress)
        added = ", ".join(whole.adapter[: -len(adapters)])
        message = f"{first.label} was trained on a merge of {added}, which is applied first"
        inputs.run.findings.append(finding("stage-added", message))
        return inputs
    if moved := [files for files in adapters if files.run.moved_base]:
        if moved != [first] or first.location is None:
            raise MaterializeError(
                f"{moved[-1].label} has its own base in {moved[-1].run.moved_base}, with any earlier stage in it",
                "give that adapter first",
            )
        base = with_moved_weights(base, first.location, str(first.run.moved_base))
    run = read_run_settings(base, adapters, recipe)
    if revision and not is_pinned and not moved and revision not in _revisions_of(base, recipe):
        message = (
            f"{first.label} was trained on revision {revision} of {config.get('base_model_name_or_path')}, and "
            f"{base.label} is not known to be that revision"
        )
        run.findings.append(finding("revision-unknown", message))
    base = dataclasses.replace(base, on_load=run.on_load, trusts_code=recipe.trust_remote_code)
    return Inputs(base, adapters, recipe, run, is_pinned or bool(moved))


def _pinned_revision(files: AdapterFiles, config: AdapterConfig) -> str | None:
    """Unsloth has used the field for its own name, and a local base has no revisions."""
    revision, named = files.run.base_revision or config.get("revision"), config.get("base_model_name_or_path", "/")
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", named)
    return revision if is_hub_id and isinstance(revision, str) and revision not in ("", "main", "unsloth") else None


def _revisions_of(base: Base, recipe: Recipe) -> set[str | None]:
    """A snapshot in the Hub cache is a folder that is named after its commit."""
    return {base.location.commit, Path(base.label).name, (recipe.base or "").partition("@")[2]}


def _find_base(config: AdapterConfig, revision: str | None, recipe: Recipe, progress: Progress) -> tuple[Base, bool]:
    """The base, and whether it was opened at the revision that the adapter pins."""
    named = config.get("base_model_name_or_path")
    if not (text := recipe.base or named):
        raise MaterializeError(f"{config.label} does not name its base", "pass --base")
    is_pinned = bool(revision) and text == named and (recipe.hub_only or not Path(text).exists())
    try:
        return _open_base(f"{text}@{revision}" if is_pinned else text, recipe, progress), is_pinned
    except MaterializeError as error:
        if isinstance(error, Cancelled) or (recipe.base and not is_pinned):
            raise
        note = config.base_note + (f", at revision {revision}" if is_pinned else "")
        other = f"--base {text}@main" if is_pinned else "--base"
        raise type(error)(f"{error.message}\n  {note}", f"pass {other}, or {error.hint}") from error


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
