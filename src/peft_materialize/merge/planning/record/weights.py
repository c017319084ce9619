"""Reading a merge's own weights at the places of the trainer's fingerprints."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.progress import Progress, in_parallel
from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Resized, Stored
from peft_materialize.merge.compute.kernels.peeking import values_at
from peft_materialize.merge.compute.plan import PlannedTensor
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.keys import module_name
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.adapters.names import Names
from peft_materialize.merge.inputs.adapters.record import Fingerprint, read_trainer_record
from peft_materialize.merge.planning.adapter_plan import AdapterPlanner
from peft_materialize.merge.planning.audits.fingerprints import Pair, differing_weights, other_weights
from peft_materialize.merge.planning.resolve import Inputs

Tensors = Mapping[str, PlannedTensor]
_REQUESTS_AT_ONCE = 16


def check_fingerprints(inputs: Inputs, bindings: list[Binding], progress: Progress) -> Iterator[Finding]:
    """Each adapter that has a record, against the base after the stages before it."""

    @functools.cache
    def after(*stages: int) -> Tensors:
        if not stages:
            return {name: PlannedTensor(name, source, source.dtype) for name, source in inputs.base.tensors.items()}
        return AdapterPlanner(inputs.spec.of_stages(*stages), progress).ready_plan().tensors

    for index, binding in enumerate(bindings):
        files = binding.adapter.files
        record = inputs.adapters[index].run.record
        fingerprints = read_trainer_record(record).fingerprints if record else {}
        if not fingerprints:
            continue
        earlier = () if inputs.recipe.combine else tuple(range(index))
        if any(inputs.recipe.scale[stage] != 1 or bindings[stage].adapter.left_out for stage in earlier):
            continue  # the user asked for other weights than the trainer had
        pairs = _pairs(fingerprints, binding, after(*earlier), functools.partial(after, *earlier, index), progress)
        if (differing := differing_weights(pairs)) and earlier:
            alone = _pairs(fingerprints, binding, after(), functools.partial(after, index), progress)
            if not differing_weights(alone):
                yield finding(
                    "trained-apart", f"{files.label} was trained on the plain base, and is applied after others"
                )
                continue
        yield from other_weights(files.label, differing, len(pairs))


def _pairs(
    fingerprints: dict[str, Fingerprint],
    binding: Binding,
    before: Tensors,
    with_adapter: Callable[[], Tensors],
    progress: Progress,
) -> list[Pair]:
    layout = binding.layout
    names = Names(layout, (name.rpartition(".")[0] for name in fingerprints))
    unknowable, touched = _unknowable(binding, names), binding.touched

    def pair(name: str) -> Pair | None:
        fingerprint, parameter = fingerprints[name], names.parameter(name)
        if parameter is None or parameter in unknowable or tuple(fingerprint.shape[1:]) != layout.shapes[parameter][1:]:
            return None
        length = len(fingerprint.values) // 4 // len(fingerprint.starts)
        places = _places(parameter, fingerprint.starts, layout, before)
        if not places or not length:
            return None
        runs = list(places)
        ours = _read(before, places, length)
        trainers, at_start = (
            numpy.frombuffer(values or fingerprint.values, "<f4").reshape(-1, length)[runs]
            for values in (fingerprint.values, fingerprint.at_start)
        )

        @functools.cache
        def change() -> Any:
            is_adapted = not touched.isdisjoint(layout.tied_with(parameter))
            return _read(with_adapter(), places, length) - ours if is_adapted else ours * 0

        has_earlier_stage = any(before[tensor].changes for tensor, _ in places.values())
        is_matrix = len(fingerprint.shape) > 1
        return Pair(parameter, ours, trainers, at_start, fingerprint.is_trained, is_matrix, has_earlier_stage, change)

    sources = (tensor.source for tensor in before.values())
    is_remote = any(isinstance(one, Stored) and not isinstance(one.file, LocalFile) for one in sources)
    found = in_parallel(lambda name, _: pair(name), list(fingerprints), _REQUESTS_AT_ONCE if is_remote else 1, progress)
    return [one for one in found if one]


def _unknowable(binding: Binding, names: Names) -> set[str]:
    """Weights that the checkpoint replaces, or that the trainer may have moved by design, as PiSSA does."""
    left_out = (names.module(module_name(key)) for key in binding.adapter.left_out)
    moved = binding.touched if needs_peft(binding.adapter.config) else {*binding.rows}
    own = {*moved, *(f"{module}.weight" for module in left_out)}
    return {tied for name in own for tied in binding.layout.tied_with(name)} | {
        *binding.saved,
        *binding.layout.rearranged_on_load,
    }


def _places(parameter: str, starts: list[int], layout: Layout, tensors: Tensors) -> dict[int, tuple[str, int]]:
    """For each run that the files hold as plain floats: its tensor, and its offset there. New rows have none."""
    holders = {
        name: placement
        for tied in layout.tied_with(parameter)
        for name in layout.stored_as.get(tied, [])
        if not (placement := layout.placements[name]).transposed
    }
    if parameter in tensors and parameter not in layout.placements:  # an earlier stage has untied it
        holders = {parameter: Placement(parameter)}
    places: dict[int, tuple[str, int]] = {}
    for name, placement in holders.items():
        source = tensors[name].source if name in tensors else None
        stored = source.original if isinstance(source, Resized) else source
        if isinstance(stored, Stored) and stored.dtype in FLOATS:
            rows, columns = layout.shapes[parameter][-2:] if not placement.whole else (0, 0)
            first = ((placement.expert or 0) * rows + placement.row) * columns
            places |= {
                run: (name, start - first) for run, start in enumerate(starts) if 0 <= start - first < stored.numel
            }
    return places


def _read(tensors: Tensors, places: dict[int, tuple[str, int]], length: int) -> Any:
    runs: dict[int, Any] = {}
    for name in {name for name, _ in places.values()}:
        starts = {run: start for run, (holder, start) in places.items() if holder == name}
        runs |= dict(zip(starts, values_at(tensors[name], list(starts.values()), length), strict=True))
    return numpy.stack([runs[run] for run in places])
