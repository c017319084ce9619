"""`--rounding auto`, which chooses for each tensor a way of rounding that keeps its change.

It rounds to nearest if the change survives that. Otherwise it tries gains (see `gains.py`), and last stochastic
rounding. A sink takes each byte only once, so the choice is made before anything is committed.
"""

from collections.abc import Callable
from typing import Protocol

from peft_materialize.common.files.sink import DiscardSink, MemorySink, Sink
from peft_materialize.merge.compute.plan import PlannedTensor

from .gains import Array, Trial, solve_gains
from .measure import Measure
from .thresholds import FP32_NOISE

# A tensor up to this size fits the sink's buffer. It is rounded to nearest there and judged afterwards, which is free.
_SMALL_BYTES = 7 << 19


class Writer(Protocol):
    """Computes one tensor. `PlainLora` and `TorchWriter` are the two implementations."""

    def write(self, sink: Sink, gains: Array | None = None) -> Measure:
        """Write the whole tensor, and measure its rounding. With `gains`, the measure is empty: the trial has it."""

    def probe(self) -> Measure:
        """Estimate, from a few rows, what rounding to nearest would keep."""

    def is_only_arithmetic_error(self) -> bool:
        """Return whether the change is no more than fp32's error in computing it, as with an untrained DoRA."""

    def try_gains(self, gains: Array) -> Trial:
        """Measure what rounding with these gains would keep for each input, without writing anything."""


def write_auto(
    tensor: PlannedTensor,
    sink: Sink,
    nearest: Writer,
    writer_for_gains: Callable[[], Writer],
    stochastic_writer: Callable[[], Writer],
) -> Measure:
    """Write a tensor with the first way of rounding that keeps its change, and return the measure of that.

    The last two writers are created on demand, since they may import torch.
    """

    def nearest_will_do(estimate: Measure) -> bool:
        return estimate.survives or (estimate.change_is_below(FP32_NOISE) and nearest.is_only_arithmetic_error())

    size = tensor.size
    is_small = size <= _SMALL_BYTES
    if is_small:
        estimate = nearest.write(MemorySink(sink.reserve(size)))
        if nearest_will_do(estimate):
            sink.commit(size)
            return estimate
    else:
        estimate = nearest.probe()
        if estimate.delta == 0:  # the change, if there is one, lies in other rows
            estimate = nearest.write(DiscardSink())
        if nearest_will_do(estimate):
            return nearest.write(sink)

    matrices, rows, columns = tensor.grid
    share_kept = estimate.kept / estimate.delta
    # Gains need many weights for each input. A vector has only one, and a blend sees every tensor as a vector.
    if columns > 1:
        writer = writer_for_gains()
        inputs = rows if tensor.inputs_are_rows else columns
        solution = solve_gains(writer.try_gains, (matrices, inputs), share_kept)
        if solution:
            if solution.gains is None:
                nearest.write(sink)
            else:
                writer.write(sink, solution.gains)
            return solution.measure
    elif not is_small and share_kept > 0.5 and nearest.write(DiscardSink()).survives:  # the probe was too pessimistic
        return nearest.write(sink)

    measure = stochastic_writer().write(sink)
    measure.rounding = "stochastic"
    return measure
