"""Renames a full model's tensors that a release of transformers saved under the wrong names."""

from collections import defaultdict

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.merge.inputs.full_model import FullModel

from .audits.parameters import lacking_parameters

# Modules that only hold others. A faulty save repeats, drops or reorders them.
_HOLDERS = {"model", "language_model", "base_model", "backbone", "transformer", "module"}
_Likeness = tuple[tuple[str, ...], Shape]


def with_mended_names(model: FullModel) -> tuple[FullModel, list[Finding]]:
    """Give each stray tensor the name of the missing one that it matches, if neither matches any other."""
    code = model.remote_code(model.trusts_code)
    layout = declared_layout(model.config, None, model.tensors, code)
    strays = {name: source.shape for name, source in model.tensors.items() if name not in layout.placements}
    given = {*layout.stored_as, *layout.rearranged_on_load, *layout.optional}
    if not strays or not lacking_parameters(layout, model.config, given):
        return model, []
    expected = declared_layout(model.config, None, {}, code)
    missing = {
        name: expected.published_shapes[name]
        for name, placement in expected.published.items()
        if placement.parameter not in layout.stored_as
    }
    missing_by_likeness = _by_likeness(missing)
    renames = {}
    for likeness, names in _by_likeness(strays).items():
        if len(names) == 1 and len(missing_by_likeness[likeness]) == 1:
            renames[names[0]] = missing_by_likeness[likeness][0]
    if not renames:
        return model, []
    tensors = {renames.get(name, name): source for name, source in model.tensors.items()}
    old, new = next(iter(renames.items()))
    message = f"{model.label} has {counted(len(renames), 'misnamed tensor')}, such as {old}, which is now {new}"
    return model.rebuilt(model.config, tensors), [finding("names-mended", message)]


def _by_likeness(shapes: dict[str, Shape]) -> defaultdict[_Likeness, list[str]]:
    """Group tensors whose shapes are equal, and whose names differ only in holders and in plurals."""
    groups = defaultdict(list)
    for name, shape in shapes.items():
        parts = tuple(part.removesuffix("s") for part in name.split(".") if part not in _HOLDERS)
        groups[parts, tuple(shape)].append(name)
    return groups
