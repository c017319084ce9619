"""Reads the weights that an adapter is merged into at the positions of the trainer's fingerprints.

A fingerprint is a few short runs of a weight's values, which the trainer recorded. `audits/fingerprints.py` compares.
"""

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
    """Compare each adapter's record, if it has one, with the base as it is after the adapters before that one."""

    @functools.cache
    def after(*stages: int) -> Tensors:
        """Plan the base's tensors with the adapters at these positions applied."""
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
        differing = differing_weights(pairs)
        if differing and earlier:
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
    """Pair each fingerprint that can be compared with our own values from `before`, the tensors without the adapter."""
    layout = binding.layout
    names = Names(layout, (name.rpartition(".")[0] for name in fingerprints))
    unknowable = _unknowable(binding, names)
    touched = binding.touched

    def pair_for(name: str) -> Pair | None:
        fingerprint = fingerprints[name]
        parameter = names.parameter(name)
        if parameter is None or parameter in unknowable or tuple(fingerprint.shape[1:]) != layout.shapes[parameter][1:]:
            return None
        length = len(fingerprint.values) // 4 // len(fingerprint.starts)
        places = _places(parameter, fingerprint.starts, layout, before)
        if not places or not length:
            return None
        runs = list(places)
        ours = _read(before, places, length)
        trainers = numpy.frombuffer(fingerprint.values, "<f4").reshape(-1, length)[runs]
        at_start = numpy.frombuffer(fingerprint.at_start or fingerprint.values, "<f4").reshape(-1, length)[runs]

        @functools.cache
        def change() -> Any:
            is_adapted = not touched.isdisjoint(layout.tied_with(parameter))
            return _read(with_adapter(), places, length) - ours if is_adapted else ours * 0

        has_earlier_stage = any(before[tensor].changes for tensor, _ in places.values())
        is_matrix = len(fingerprint.shape) > 1
        return Pair(parameter, ours, trainers, at_start, fingerprint.is_trained, is_matrix, has_earlier_stage, change)

    sources = (tensor.source for tensor in before.values())
    is_remote = any(isinstance(source, Stored) and not isinstance(source.file, LocalFile) for source in sources)
    workers = _REQUESTS_AT_ONCE if is_remote else 1
    pairs = in_parallel(lambda name, _: pair_for(name), list(fingerprints), workers, progress)
    return [pair for pair in pairs if pair]


def _unknowable(binding: Binding, names: Names) -> set[str]:
    """Return the weights that the checkpoint replaces, or that the trainer changes by design, as PiSSA does."""
    left_out = (names.module(module_name(key)) for key in binding.adapter.left_out)
    moved = binding.touched if needs_peft(binding.adapter.config) else {*binding.rows}
    changed = {*moved, *(f"{module}.weight" for module in left_out)}
    with_ties = {tied for name in changed for tied in binding.layout.tied_with(name)}
    return {*with_ties, *binding.saved, *binding.layout.rearranged_on_load}


def _places(parameter: str, starts: list[int], layout: Layout, tensors: Tensors) -> dict[int, tuple[str, int]]:
    """Return the name of the stored tensor that holds each run, and the run's offset in it, by the run's index.

    Runs are left out if they lie in new rows, or in a tensor that is transposed or not stored as floats.
    """
    stored_names = [name for tied in layout.tied_with(parameter) for name in layout.stored_as.get(tied, [])]
    holders = {name: layout.placements[name] for name in stored_names if not layout.placements[name].transposed}
    if parameter in tensors and parameter not in layout.placements:  # an earlier stage has untied it
        holders = {parameter: Placement(parameter)}
    places: dict[int, tuple[str, int]] = {}
    for name, placement in holders.items():
        source = tensors[name].source if name in tensors else None
        stored = source.original if isinstance(source, Resized) else source
        if isinstance(stored, Stored) and stored.dtype in FLOATS:
            first = 0  # the offset of this tensor in the flattened parameter
            if not placement.whole:
                rows, columns = layout.shapes[parameter][-2:]
                first = ((placement.expert or 0) * rows + placement.row) * columns
            places |= {
                run: (name, start - first) for run, start in enumerate(starts) if 0 <= start - first < stored.numel
            }
    return places


def _read(tensors: Tensors, places: dict[int, tuple[str, int]], length: int) -> Any:
    """Return the values of the runs at `places`, as an array with one row for each."""
    runs: dict[int, Any] = {}
    for name in {name for name, _ in places.values()}:
        starts = {run: start for run, (holder, start) in places.items() if holder == name}
        runs |= dict(zip(starts, values_at(tensors[name], list(starts.values()), length), strict=True))
    return numpy.stack([runs[run] for run in places])
