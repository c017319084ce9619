"""`--rounding auto`: to nearest where the change survives that, else with gains, else stochastically.

A sink takes each byte once, so the choice is made before anything is written.
"""

from collections.abc import Callable
from typing import Protocol

from peft_materialize.common.files.sink import DiscardSink, MemorySink, Sink
from peft_materialize.merge.compute.plan import PlannedTensor

from .gains import Array, Trial, solve_gains
from .measure import Measure

# A tensor up to this size is rounded to nearest in the sink's own buffer, and only then judged, which costs nothing.
_SMALL_BYTES = 7 << 19


class Writer(Protocol):
    def write(self, sink: Sink, gains: Array | None = None) -> Measure: ...

    def probe(self) -> Measure:
        """Rounding to nearest, measured on a few rows."""

    def try_gains(self, gains: Array) -> Trial: ...


def write_auto(
    tensor: PlannedTensor,
    sink: Sink,
    nearest: Writer,
    with_gains: Callable[[], Writer],
    stochastic: Callable[[], Measure],
) -> Measure:
    """`with_gains` gives a writer that can take this tensor's gains, and `stochastic` writes it that way."""
    if tensor.size <= _SMALL_BYTES:
        estimate = nearest.write(MemorySink(sink.reserve(tensor.size)))
        if estimate.survives:
            sink.commit(tensor.size)
            return estimate
    else:
        estimate = nearest.probe()
        if estimate.delta == 0:  # the change, if there is one, lies in other rows
            estimate = nearest.write(DiscardSink())
        if estimate.survives:
            return nearest.write(sink)
    matrices, rows, columns = tensor.grid
    share = estimate.kept / estimate.delta
    # In a vector, each input has one weight. A blend does not know which way its matrices lie.
    if columns > 1:
        writer = with_gains()
        if solution := solve_gains(writer.try_gains, (matrices, rows if tensor.inputs_are_rows else columns), share):
            (nearest if solution.gains is None else writer).write(sink, solution.gains)
            return solution.measure
    elif tensor.size > _SMALL_BYTES and share > 0.5 and nearest.write(DiscardSink()).survives:
        return nearest.write(sink)
    measure = stochastic()
    measure.rounding = "stochastic"
    return measure
