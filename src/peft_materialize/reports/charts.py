"""Values against step, as coordinates for SVG."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT, RIGHT, TOP, BOTTOM = 380, 230, 372, 12, 192
# Okabe and Ito's, which stay apart with colour blindness. Further lines repeat them, dashed.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("none", "7 3", "2 3")


@dataclass(frozen=True)
class Datum:
    step: int
    value: float | None  # None: a gap
    stderr: float | None = None
    title: str = ""
    standing: str = ""  # "best" or "tied"


@dataclass(frozen=True)
class Point:
    datum: Datum
    x: float
    y: float
    top: float  # of its band
    bottom: float


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    dashes: str
    stretches: list[list[Point]]  # a gap lies between each two
    gaps: list[tuple[float, str]]


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    bases: list[Point]
    left: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _round_values(low: float, high: float) -> list[float]:
    """About four, at steps of 1, 2 or 5 times a power of ten."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _value_range(data: list[Datum]) -> tuple[float, float]:
    ends = [one.value + side * (one.stderr or 0) for one in data if one.value is not None for side in (-1, 1)]
    low, high = min(ends), max(ends)
    margin = max(0.1 * (high - low), 1e-6 * abs(low), 1e-300) if high > low else max(0.1 * abs(low), 1e-3)
    return low - margin, high + margin


def chart(series: dict[str, list[Datum]], bases: Sequence[Datum] = ()) -> Chart:
    data = [datum for line in series.values() for datum in line]
    low, high = _value_range([*data, *bases])
    first, last = min(one.step for one in data), max(one.step for one in data)
    labels = {value: f"{value:.10g}" for value in _round_values(low, high)}
    left = 10 + 7 * max(map(len, labels.values()))

    def x(step: float) -> float:
        return round(left + 14 + (RIGHT - left - 32) * ((step - first) / (last - first) if last > first else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    def point(datum: Datum) -> Point:
        value, error = datum.value or 0, datum.stderr or 0
        return Point(datum, x(datum.step), y(value), y(value + error), y(value - error))

    lines = []
    for index, (name, line) in enumerate(series.items()):
        parts = itertools.groupby(line, key=lambda datum: datum.value is not None)
        stretches = [list(map(point, part)) for has_value, part in parts if has_value]
        gaps = [(x(datum.step), datum.title) for datum in line if datum.value is None]
        repeat, colour = divmod(index, len(_COLOURS))
        lines.append(Line(name, _COLOURS[colour], _DASHES[repeat % len(_DASHES)], stretches, gaps))
    steps = [step for step in _round_values(first, last) if step == int(step)] if last > first else [first]
    x_ticks, y_ticks = [(x(step), f"{step:.0f}") for step in steps], [(y(at), labels[at]) for at in labels]
    return Chart(lines, list(map(point, bases)), left, x_ticks, y_ticks)
