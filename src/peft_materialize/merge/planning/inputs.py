"""Finding the base and the adapters of a merge."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.hub import HubFolder
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.options.recipe import Access, Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.files import AdapterFiles, open_adapter
from peft_materialize.merge.inputs.adapters.reading import AdapterOptions, check_lora_flags, read_config
from peft_materialize.merge.inputs.base import Base, holds_model, open_base, with_moved_weights
from peft_materialize.merge.inputs.inventory import find_adapter_file, is_adapter_alone

from .beside_adapter import settle_beside
from .earlier_stages import with_earlier_stages
from .run_quantization import follow_named_base
from .run_settings import RunSettings, read_run_settings


@dataclass(frozen=True)
class Inputs:
    base: Base
    adapters: list[AdapterFiles]
    recipe: Recipe
    run: RunSettings
    base_was_chosen: bool  # the checkpoint decided on other weights than --base alone gives


def adapter_options(recipe: Recipe) -> AdapterOptions:
    chosen = recipe.target_modules, recipe.ignore_keys, recipe.allow_partial
    return AdapterOptions(recipe.lora_alpha, recipe.lora_r, *chosen, is_alone=len(recipe.adapter) == 1)


def _open_adapters(recipe: Recipe, progress: Progress) -> list[AdapterFiles]:
    """--adapter-name must choose in one of them at least. A first stage is often a plain folder."""
    name = recipe.adapter_name
    adapters = [open_adapter(text, recipe, progress, name) for text in recipe.adapter]
    names = {files.inventory.adapter_name or "default" for files in adapters if files.inventory}
    if name and name not in names | {files.label.rpartition("/")[2] for files in adapters}:
        raise MaterializeError(f"{adapters[-1].label} has no adapter named {name}", "drop --adapter-name")
    check_lora_flags(adapters, adapter_options(recipe))
    return adapters


def open_inputs(recipe: Recipe, progress: Progress) -> Inputs:
    _refuse_swapped(recipe)
    adapters = _open_adapters(recipe, progress)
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
    for files in adapters:
        settle_beside(files, base)
    follow_named_base(base, first, config, recipe, progress)
    run = read_run_settings(base, adapters, recipe)
    if revision and not is_pinned and not moved and revision not in _revisions_of(base, recipe):
        named = str(config.get("base_model_name_or_path"))
        run.findings += _other_revision(first.label, named, revision, base, recipe, progress)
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


def _other_revision(
    label: str, named: str, revision: str, base: Base, access: Access, progress: Progress
) -> Iterator[Finding]:
    """Most commits of a repo only edit its card. The Hub's listings tell whether the weights are the same."""
    ours = theirs = None
    if isinstance(base.location, HubFolder) and (stated := base.location.stated_digests()):
        try:
            pinned = locate(f"{named}@{revision}", access, progress)
            listed = pinned.stated_digests() if isinstance(pinned, HubFolder) else {}
            if all(name in listed and name in stated for name in base.weights_files):
                ours, theirs = ([one[name] for name in base.weights_files] for one in (stated, listed))
        except Cancelled:
            raise
        except MaterializeError:
            pass
    trained = f"{label} was trained on revision {revision} of {named}"
    if ours is None:
        yield finding("revision-unknown", f"{trained}, and {base.label} is not known to be that revision")
    elif ours != theirs:
        yield finding("revision-differs", f"{trained}, and {base.label} at {base.location.commit} has other weights")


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
    if is_adapter_alone(location):
        raise MaterializeError(
            f"--base {location.label} is an adapter, not a model", "check that --base and --adapter are not swapped"
        )
    return open_base(location)


def _refuse_swapped(recipe: Recipe) -> None:
    if recipe.hub_only or recipe.base is None:
        return
    base, adapter = (LocalFolder(Path(text).absolute()) for text in (recipe.base, recipe.adapter[0]))
    if is_adapter_alone(base) and holds_model(adapter) and not find_adapter_file(adapter):
        raise MaterializeError(
            f"--base and --adapter are swapped: {base.label} is the adapter", "give them the other way round"
        )
