"""How a model's parameters in memory relate to its tensors on disk."""

import functools
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..storage.digests import digest_of
from ..storage.files import recall, remember
from ..version import MERGE_REVISION, __version__
from .tensors import Shape, Source

NOTES = "layouts-v1"


class Placement(NamedTuple):
    """Where an on-disk tensor lies in a parameter: in which expert, from which row, and whether it is transposed."""

    parameter: str
    expert: int | None = None
    row: int = 0
    transposed: bool = False
    whole: bool = True  # the tensor is the parameter itself


@dataclass
class Layout:
    architecture: str | None  # None: transformers does not know the model, and on-disk names are all there is
    shapes: dict[str, Shape]  # by parameter
    modules: dict[str, str]  # name -> linear, conv1d, embedding, conv, transposed (experts as [E, in, out]) or other
    placements: dict[str, Placement]  # by on-disk name
    # The names that `save_pretrained` would write, where the checkpoint has others or none. Adapters may use them.
    published: dict[str, Placement] = field(default_factory=dict)
    published_shapes: dict[str, Shape] = field(default_factory=dict)
    opaque: list[str] = field(default_factory=list)  # parameters that are converted on loading in some other way
    ties: list[list[str]] = field(default_factory=list)
    unties_by_config: bool = False
    states_tying: bool = False  # the config has the flag that PEFT goes by
    prefix: str = ""  # the backbone's module
    text_tower: str = ""
    input_embedding: str = ""
    output_embedding: str = ""

    @functools.cached_property
    def stored_as(self) -> dict[str, list[str]]:
        """The on-disk names of each parameter that has any."""
        names: dict[str, list[str]] = {}
        for name, placement in self.placements.items():
            names.setdefault(placement.parameter, []).append(name)
        return names

    def tied_with(self, parameter: str) -> list[str]:
        """The parameter's tie group, itself included."""
        return next((group for group in self.ties if parameter in group), [parameter])


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return any(isinstance(config.get(f"{part}_config"), dict) for part in ("vision", "audio", "thinker", "visual"))


def declared_layout(
    config: dict[str, Any], task: str | None, tensors: Mapping[str, Source], remote_code: Path | None
) -> Layout:
    """Remembered, because asking transformers takes longer than merging a small model."""
    shapes = {name: source.shape for name, source in tensors.items()}
    parts = [part.name for part in fields(Layout)]
    versions = [__version__, MERGE_REVISION, importlib.metadata.version("transformers")]
    note = digest_of([config, task, shapes, parts, versions])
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
    for key in ("shapes", "published_shapes"):
        values[key] = {name: tuple(shape) for name, shape in values[key].items()}
    for key in ("placements", "published"):
        values[key] = {name: Placement(*placement) for name, placement in values[key].items()}
    return Layout(**values)


def _by_name_alone(shapes: dict[str, Shape]) -> Layout:
    modules = {name.rpartition(".")[0]: "other" for name in shapes}
    modules |= {name[:-7]: "linear" for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2}
    return Layout(None, shapes, modules, {name: Placement(name) for name in shapes})
