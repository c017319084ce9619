"""The transformers engine, which loads the whole model in fp32 and runs PEFT's own `merge_and_unload` on it."""

import zlib
from collections.abc import Sequence
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.recipe import HowToRun
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.introspect import to_disk_names
from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.formats.tensors.dtypes import byte_view
from peft_materialize.formats.tensors.sources import InMemory, Source
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.live import attach, resize
from peft_materialize.merge.inputs.adapters.methods import UNMERGED_HINT
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.disk_names import part_of
from peft_materialize.merge.inputs.loading import load_model

from .output_model import OutputModel
from .probe import merge_and_check


def merged_values(
    base: Base, output: OutputModel, bindings: list[Binding], scales: Sequence[float], how: HowToRun, progress: Progress
) -> dict[str, Source]:
    """Merge the adapters in turn, and return the values of each tensor that changes, by its name on disk.

    With several adapters, `scales` are applied here. A single adapter's scale is left to the kernels, which saves a
    copy of the model.
    """
    touched = {name for binding in bindings for name in binding.touched}
    with using_peft(), exact_arithmetic():
        progress.on_stage("loading the base", 0)
        model = load_model(base, bindings[-1].config, how)
        absent = touched - model.state_dict().keys()
        if absent:
            raise MaterializeError(f"the adapters disagree on the model's head: {min(absent)}", "merge them in turn")
        checksums_before = _checksums(model, skipped=touched)
        progress.on_stage("merging with PEFT", 0)
        for binding, strength in zip(bindings, scales, strict=True):
            progress.advance()
            _merge(model, binding, strength if len(bindings) > 1 else 1.0)
        checksums = _checksums(model, skipped=touched)
        also_changed = {name for name in checksums if checksums[name] != checksums_before.get(name)}
        return _by_disk_name(model, output, touched | also_changed)


def _checksums(model: Any, skipped: set[str]) -> dict[str, int]:
    """Return a checksum of each parameter, to notice those that a method changes unannounced, such as biases."""
    state = model.state_dict()
    return {name: zlib.crc32(byte_view(state[name].cpu().contiguous())) for name in state if name not in skipped}


def _merge(model: Any, binding: Binding, strength: float) -> None:
    resize(model, binding)
    before = {name: value.clone() for name, value in model.state_dict().items()} if strength != 1 else {}
    live = attach(model, binding)
    if live is not model:
        merge_and_check(live, model, binding)
    for name, value in model.state_dict().items():
        if name in before and value.is_floating_point() and not value.equal(before[name]):
            old_rows = slice(binding.resized[name]) if name in binding.resized else ...
            original = before[name][old_rows]
            value[old_rows] = original + strength * (value[old_rows] - original)


def _by_disk_name(model: Any, output: OutputModel, changed: set[str]) -> dict[str, Source]:
    """Convert the changed parameters back to the tensors in which the base stores them."""
    state = model.state_dict()
    layout = output.layout
    values: dict[str, Source] = {}
    for parameter in sorted(changed - set(layout.rearranged_on_load)):
        if parameter not in layout.shapes:
            if state[parameter].any():
                raise MaterializeError(
                    f"merging adds {parameter}, which the base's model has no place for", UNMERGED_HINT
                )
            continue
        merged = InMemory(state[layout.tied_with(parameter)[0]])
        for name, placement in output.places(parameter).items():
            values[name] = part_of(merged, placement, output.tensors[name].shape)
    rearranged = changed & set(layout.rearranged_on_load)
    if rearranged:  # only transformers can convert those back, and only all of them together
        stored = to_disk_names(model, {name: state[name] for name in layout.rearranged_on_load})
        for name, placement in layout.placements.items():
            if placement.parameter in layout.rearranged_on_load:
                if name not in stored or tuple(stored[name].shape) != output.tensors[name].shape:
                    raise MaterializeError(f"cannot write {min(rearranged)} back in the form of {name}", UNMERGED_HINT)
                values[name] = InMemory(stored[name])
    return values
