"""Asks transformers about a model, and remembers the answer.

Importing transformers and building a model take longer than merging a small one, so this module imports
`introspect.py` only when it has no stored answer.
"""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.memo import Memo
from peft_materialize.common.version import MERGE_REVISION, __version__
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.sources import Source

from .layout import Layout, Placement

_LAYOUTS = Memo("layouts-v1", "layout", Layout)
_CONFIGS = Memo("layouts-v1", "config", dict[str, Any])


def declared_layout(
    config: dict[str, Any], task: str | None, tensors: Mapping[str, Source], remote_code: Path | None
) -> Layout:
    """Return the layout of the model that `config` describes, for a checkpoint that holds `tensors`.

    `task` is a PEFT task type or a class name, or None for the config's own architecture. `remote_code` is the folder
    of a model that brings its own code. Such a layout is never remembered, since the code may change.
    """
    shapes = {name: source.shape for name, source in tensors.items()}

    def ask_transformers() -> Layout:
        from .introspect import inspect_model

        return inspect_model(config, task, shapes, remote_code) or _layout_from_names(shapes)

    if remote_code:
        return ask_transformers()
    field_names = [field.name for field in fields(Layout)]
    key = digest_of(["layout", config, task, shapes, field_names, _installed_versions()])
    return _LAYOUTS.recall_or_compute(key, ask_transformers)


def _layout_from_names(shapes: dict[str, Shape]) -> Layout:
    """Describe a model that transformers does not know. Each matrix named `weight` counts as a linear layer."""
    modules = {name.rpartition(".")[0]: "other" for name in shapes}
    for name, shape in shapes.items():
        if name.endswith(".weight") and len(shape) == 2:
            modules[name.removesuffix(".weight")] = "linear"
    return Layout(None, shapes, modules, {name: Placement(name) for name in shapes})


def completed_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with every default filled in, so that configs from different releases can be compared."""

    def ask_transformers() -> dict[str, Any]:
        from .introspect import with_defaults

        return with_defaults(config)

    key = digest_of(["completed config", config, _installed_versions()])
    return _CONFIGS.recall_or_compute(key, ask_transformers)


def _installed_versions() -> list[Any]:
    import importlib.metadata  # slow to import

    return [__version__, MERGE_REVISION, importlib.metadata.version("transformers")]
