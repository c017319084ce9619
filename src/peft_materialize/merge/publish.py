"""Publishes a model that is already written, to a folder, a bucket or the Hub, as a merge would be."""

from collections.abc import Mapping
from pathlib import Path

from peft_materialize.common.errors import os_errors
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress

from .manifest import Manifest
from .outputs.folder import Folder
from .outputs.target import Target
from .pipeline import Result, execute, remote_target
from .planning.finished_model import FinishedModel


def publish_folder(
    source: Path, extra: Mapping[str, bytes], manifest: Manifest, recipe: Recipe, progress: Progress
) -> Result:
    """Copy the files that `manifest` lists from `source`, with `extra`, to the recipe's destination.

    It is a hit if the destination has a whole model with the manifest's key and with these extra files. If only the
    extra files differ, it is written again. A file that no longer has the manifest's digest is refused.
    """
    return execute(FinishedModel(source, extra, manifest, recipe, progress), _target(recipe, progress))


def find_published(extra: Mapping[str, bytes], manifest: Manifest, recipe: Recipe, progress: Progress) -> Result | None:
    """Return what `publish_folder` would if that is a hit, and otherwise None. Only the manifest's key is looked at.

    This raises if the destination could not take the model, so that it shows before any slow work.
    """
    model = FinishedModel(None, extra, manifest, recipe, progress)
    target = _target(recipe, progress)
    with os_errors(target.path):
        is_there = target.holds(model)
    return execute(model, target) if is_there else None


def _target(recipe: Recipe, progress: Progress) -> Target:
    remote = remote_target(recipe, progress)
    if remote:
        return remote
    assert recipe.output is not None
    return Folder(recipe.output, recipe.overwrite)
