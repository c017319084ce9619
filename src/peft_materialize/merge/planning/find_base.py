"""Finds the base of a merge: the one that --base names, or else the one that the adapter names."""

import re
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
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import Base, holds_model, open_base
from peft_materialize.merge.inputs.inventory import find_adapter_file, is_adapter_alone
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class FoundBase:
    base: Base
    is_pinned: bool  # whether it was opened at the revision that the adapter pins
    findings: list[Finding]  # about a pinned revision that this base may not be


def find_base(first: Checkpoint, recipe: Recipe, progress: Progress, by_range: bool) -> FoundBase:
    """Open the base for the first adapter of a merge."""
    config = read_config(first.adapter)
    named = config.get("base_model_name_or_path")
    text = recipe.base or named
    if not text:
        raise MaterializeError(f"{config.label} does not name its base", "pass --base")
    revision = _pinned_revision(first, config)
    is_pinned = bool(revision) and text == named and (recipe.hub_only or not Path(text).exists())
    try:
        base = _open(f"{text}@{revision}" if is_pinned else text, recipe, progress, by_range)
    except MaterializeError as error:
        if isinstance(error, Cancelled) or (recipe.base and not is_pinned):
            raise
        note = f"{config.base_note}, at revision {revision}" if is_pinned else config.base_note
        flag = f"--base {text}@main" if is_pinned else "--base"
        raise type(error)(f"{error.message}\n  {note}", f"pass {flag}, or {error.hint}") from error
    findings = []
    if revision and not is_pinned and revision not in _revisions_of(base, recipe):
        findings = _compare_revision(first.label, named, revision, base, recipe, progress)
    return FoundBase(base, is_pinned, findings)


def refuse_swapped(recipe: Recipe) -> None:
    """Say so if --base names the adapter and --adapter the base."""
    if recipe.hub_only or recipe.base is None:
        return
    base = LocalFolder(Path(recipe.base).absolute())
    adapter = LocalFolder(Path(recipe.adapter[0]).absolute())
    if is_adapter_alone(base) and holds_model(adapter) and not find_adapter_file(adapter):
        raise MaterializeError(
            f"--base and --adapter are swapped: {base.label} is the adapter", "give them the other way round"
        )


def _open(text: str, access: Access, progress: Progress, by_range: bool) -> Base:
    location = locate(text, access, progress, by_range)
    if is_adapter_alone(location):
        raise MaterializeError(
            f"--base {location.label} is an adapter, not a model", "check that --base and --adapter are not swapped"
        )
    return open_base(location)


def _pinned_revision(checkpoint: Checkpoint, config: AdapterConfig) -> str | None:
    """Unsloth has used the field for its own name, and a local base has no revisions."""
    revision = checkpoint.run.base_revision or config.get("revision")
    if not isinstance(revision, str) or revision in ("", "main", "unsloth"):
        return None
    return revision if _HUB_ID.fullmatch(config.get("base_model_name_or_path", "/")) else None


def _revisions_of(base: Base, recipe: Recipe) -> set[str | None]:
    """A snapshot in the Hub's cache is a folder that is named after its commit."""
    return {base.location.commit, Path(base.label).name, (recipe.base or "").partition("@")[2]}


def _compare_revision(
    label: str, named: str, revision: str, base: Base, access: Access, progress: Progress
) -> list[Finding]:
    """Most commits of a repo only edit its card. The Hub's listings tell whether the weights are the same."""
    ours = base.location.stated_digests() if isinstance(base.location, HubFolder) else {}
    theirs = _stated_digests(f"{named}@{revision}", access, progress) if ours else {}
    trained = f"{label} was trained on revision {revision} of {named}"
    if not all(name in ours and name in theirs for name in base.weights_files):
        return [finding("revision-unknown", f"{trained}, and {base.label} is not known to be that revision")]
    if any(ours[name] != theirs[name] for name in base.weights_files):
        return [finding("revision-differs", f"{trained}, and {base.label} at {base.location.commit} has other weights")]
    return []


def _stated_digests(text: str, access: Access, progress: Progress) -> dict[str, str]:
    try:
        location = locate(text, access, progress)
    except Cancelled:
        raise
    except MaterializeError:
        return {}
    return location.stated_digests() if isinstance(location, HubFolder) else {}
