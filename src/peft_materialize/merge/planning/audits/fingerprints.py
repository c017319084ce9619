"""Judges whether the weights that an adapter is merged into are those that its trainer had.

Each weight is compared on the values of its fingerprint. They must be equal after one of the casts that loading can
make, with two exceptions. Rounding a stage that was merged earlier moves each value by up to a step. And a trainer
that merges and unmerges its adapter in 16 bits, as GRPO does for vLLM, leaves drift in the layers that it adapts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.units import counted

Values = Any  # a numpy array of fp32

# The relative error of rounding to 16 bits and to 32 bits, with room for a few roundings.
_STEP_16_BITS = 2.0**-8
_STEP_32_BITS = 2.0**-18
# Drift, as a multiple of the adapter's own change. Simulated for 3,000 merges, it reached 0.96 in one weight, and 0.6
# in all together. The second limit is applied to the values from before training, which have had a few merges at most.
_DRIFT_OF_ONE = 2.0
_DRIFT_OF_ALL = 0.7


@dataclass(frozen=True)
class Pair:
    """Our values of one weight and the trainer's, at the positions of its fingerprint."""

    name: str
    ours: Values  # before this adapter is applied
    trainers: Values  # when the checkpoint was saved
    trainers_at_start: Values  # before the first step
    is_trained: bool  # whether the trainer optimized the weight itself
    is_matrix: bool
    has_earlier_stage: bool  # whether an earlier adapter of this merge changes it
    change: Callable[[], Values]  # computes this adapter's change, which is only needed if the values differ


def differing_weights(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the weights that differ from the trainer's by more than rounding and drift can explain."""
    differing = []
    drifted = []
    drift_squared = 0.0
    for pair in pairs:
        distance = _beyond_rounding(pair, pair.trainers)
        if not distance:
            continue
        distance_at_start = _beyond_rounding(pair, pair.trainers_at_start)
        may_drift = _DRIFT_OF_ONE if _fits_16_bits(pair.trainers) else _STEP_32_BITS
        if distance > may_drift * _norm(pair.change()):
            differing.append(pair)
        elif distance_at_start:
            drifted.append(pair)
            drift_squared += distance_at_start**2
    if drifted and drift_squared > _DRIFT_OF_ALL**2 * sum(_norm(pair.change()) ** 2 for pair in pairs):
        differing += drifted
    return differing


def other_weights(label: str, differing: Sequence[Pair], compared: int) -> Iterator[Finding]:
    """Yield a finding that names the differing weights, out of `compared`, and their most likely cause."""
    if not differing:
        return
    names = ", ".join(pair.name for pair in differing[:4])
    if len(differing) > 4:
        names += ", ..."
    which = f"{len(differing)} of {counted(compared, 'weight')} that {label} does not save"
    if all(pair.is_trained for pair in differing):
        cause = "They were trained, and not saved"
        hint = "restore the checkpoint's materialize_weights.safetensors"
    elif all(pair.is_matrix for pair in differing) and len(differing) < compared:
        cause = "A stage may have been merged in memory"
        hint = "give that stage as an earlier --adapter"
    else:
        cause = "The base may be a sibling of the same shape, or another revision"
        hint = None
    yield finding("base-differs", f"{which} had other values in the trainer: {names}. {cause}", hint)


def _beyond_rounding(pair: Pair, trainers: Values) -> float:
    """Return the distance from the trainer's values to the nearest cast of ours, or 0 if rounding explains it."""
    distance = min(_norm(_difference(cast, trainers)) for cast in _casts(pair.ours))
    step = _STEP_16_BITS if pair.has_earlier_stage else _STEP_32_BITS
    return distance if distance > step * _norm(pair.ours) else 0.0


def _casts(values: Values) -> list[Values]:
    """Return the values as they are, rounded to fp16, and rounded to bf16."""
    bits = values.view("uint32")
    as_bfloat16 = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("float32")
    with numpy.errstate(over="ignore"):
        return [values, values.astype("float16").astype("float32"), as_bfloat16]


def _fits_16_bits(values: Values) -> bool:
    return any(numpy.array_equal(values, cast, equal_nan=True) for cast in _casts(values)[1:])


def _difference(ours: Values, theirs: Values) -> Values:
    """Subtract two arrays. Equal infinities, as in a mask, give 0."""
    return numpy.subtract(ours, theirs, out=numpy.zeros_like(ours), where=ours != theirs)


def _norm(values: Values) -> float:
    return float(numpy.linalg.norm(numpy.nan_to_num(values.astype("float64"), posinf=1e30, neginf=-1e30)))
