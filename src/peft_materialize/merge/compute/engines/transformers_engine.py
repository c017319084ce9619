"""The transformers engine: PEFT's own `merge_and_unload`, in fp32, with the results mapped back to on-disk names."""

import zlib
from collections.abc import Sequence
from typing import Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.options.recipe import HowToRun
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.introspect import to_disk_names
from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.formats.tensors.dtypes import byte_view
from peft_materialize.formats.tensors.sources import InMemory, Source
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.live import attach, resize
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.disk_names import part_of
from peft_materialize.merge.inputs.loading import load_model

from .probe import UNMERGED, probe_layers
from .template import Template


def merged_values(
    base: Base, template: Template, bindings: list[Binding], scales: Sequence[float], how: HowToRun, progress: Progress
) -> dict[str, Source]:
    """By on-disk name, for each tensor that changes. The scale of a lone adapter is left to the caller."""
    touched = {name for binding in bindings for name in binding.touched}
    with using_peft(), exact_arithmetic():
        progress.on_stage("loading the base", 0)
        model = load_model(base, bindings[-1].config, how)
        if absent := touched - model.state_dict().keys():
            raise MaterializeError(f"the adapters disagree on the model's head: {min(absent)}", "merge them in turn")
        marks = _checksums(model, touched)
        progress.on_stage("merging with PEFT", 0)
        for binding, strength in zip(bindings, scales, strict=True):
            progress.advance()
            _merge(model, binding, strength if len(bindings) > 1 else 1.0)
        changed = touched | {name for name, mark in _checksums(model, touched).items() if mark != marks.get(name)}
        return _on_disk(model, template, changed)


def _checksums(model: Any, known: set[str]) -> dict[str, int]:
    """To notice whatever else a method changes, such as biases."""
    state = model.state_dict()
    return {name: zlib.crc32(byte_view(state[name].cpu().contiguous())) for name in state if name not in known}


def _merge(model: Any, binding: Binding, strength: float) -> None:
    resize(model, binding)
    before = {name: value.clone() for name, value in model.state_dict().items()} if strength != 1 else {}
    live = attach(model, binding)
    if live is not model:
        with library_errors(f"PEFT cannot merge {binding.adapter.files.label}", UNMERGED):
            check = probe_layers(model, binding)
            live.merge_and_unload()
            check()
    for name, value in model.state_dict().items():
        if name in before and value.is_floating_point() and not value.equal(before[name]):
            old = slice(binding.resized[name]) if name in binding.resized else ...
            value[old] = before[name][old] + strength * (value[old] - before[name][old])


def _on_disk(model: Any, template: Template, changed: set[str]) -> dict[str, Source]:
    state, layout = model.state_dict(), template.layout
    values: dict[str, Source] = {}
    for parameter in sorted(changed - set(layout.rearranged_on_load)):
        if parameter not in layout.shapes:
            if state[parameter].any():
                raise MaterializeError(f"merging adds {parameter}, which the base's model has no place for", UNMERGED)
            continue
        merged = InMemory(state[layout.tied_with(parameter)[0]])
        for name, placement in template.places(parameter).items():
            values[name] = part_of(merged, placement, template.tensors[name].shape)
    if rearranged := changed & set(layout.rearranged_on_load):
        stored = to_disk_names(model, {name: state[name] for name in layout.rearranged_on_load})
        for name, placement in layout.placements.items():
            if placement.parameter in layout.rearranged_on_load:
                if name not in stored or tuple(stored[name].shape) != template.tensors[name].shape:
                    raise MaterializeError(f"cannot write {min(rearranged)} back in the form of {name}", UNMERGED)
                values[name] = InMemory(stored[name])
    return values
