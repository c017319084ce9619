"""A model's layout: remembered, or else asked of transformers."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.files.cache_folder import recall, remember
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.version import MERGE_REVISION, __version__
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.sources import Source

from .layout import Layout, Placement

NOTES = "layouts-v1"


def declared_layout(
    config: dict[str, Any], task: str | None, tensors: Mapping[str, Source], remote_code: Path | None
) -> Layout:
    """Remembered, because asking transformers takes longer than merging a small model."""
    shapes = {name: source.shape for name, source in tensors.items()}
    parts = [part.name for part in fields(Layout)]
    note = digest_of([config, task, shapes, parts, _installed()])
    if not remote_code and (layout := _from_json(recall(NOTES, note))):
        return layout
    from .introspect import inspect_model

    layout = inspect_model(config, task, shapes, remote_code) or _by_name_alone(shapes)
    if not remote_code:
        values = {part: getattr(layout, part) for part in parts}
        remember(NOTES, note, {"layout": values, "sha256": digest_of(values)})
    return layout


def _from_json(note: dict[str, Any] | None) -> Layout | None:
    if not note or digest_of(values := note.get("layout", {})) != note.get("sha256"):
        return None
    return msgspec.convert(values, Layout)


def _by_name_alone(shapes: dict[str, Shape]) -> Layout:
    modules = {name.rpartition(".")[0]: "other" for name in shapes}
    modules |= {name[:-7]: "linear" for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2}
    return Layout(None, shapes, modules, {name: Placement(name) for name in shapes})


def completed_config(config: dict[str, Any]) -> dict[str, Any]:
    """So that two configs can be compared, whichever releases of transformers wrote them. Remembered too."""
    note = digest_of(["config", config, _installed()])
    if (found := recall(NOTES, note)) is None:
        from .introspect import with_defaults

        remember(NOTES, note, found := with_defaults(config))
    return found


def _installed() -> list[Any]:
    import importlib.metadata  # slow to import

    return [__version__, MERGE_REVISION, importlib.metadata.version("transformers")]
