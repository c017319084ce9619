"""Values against step, as coordinates for SVG."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT, RIGHT, TOP, BOTTOM = 380, 230, 372, 12, 192
# Okabe and Ito's, which stay apart with colour blindness. Further runs repeat them, dashed.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("none", "7 3", "2 3", "9 3 2 3")


@dataclass(frozen=True)
class Datum:
    step: int
    value: float | None  # None: a gap
    stderr: float | None = None
    title: str = ""
    standing: str = ""  # such as "best" or "tied"
    label: str = ""


@dataclass(frozen=True)
class Style:
    colour: str
    dashes: str


def styles_of(lines: Sequence[tuple[str, str]]) -> dict[str, Style]:
    """For each run and each of its series, so that a run has one colour in every chart. Its scales differ in dashes."""
    by_run: dict[str, list[str]] = {}
    for run, series in dict.fromkeys(lines):
        by_run.setdefault(run, []).append(series)
    styles = {}
    for index, (run, names) in enumerate(by_run.items()):
        repeat, colour = divmod(index, len(_COLOURS))
        styles[run] = Style(_COLOURS[colour], _DASHES[repeat % len(_DASHES)])
        for place, name in enumerate(reversed(names)):
            styles[name] = Style(_COLOURS[colour], _DASHES[(repeat + place) % len(_DASHES)])
    return styles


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
    bases: list[tuple[Point, float]]  # each with the height of its label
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


def chart(series: dict[str, list[Datum]], styles: Mapping[str, Style], bases: Sequence[Datum] = ()) -> Chart:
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
    for name, line in series.items():
        parts = itertools.groupby(line, key=lambda datum: datum.value is not None)
        stretches = [list(map(point, part)) for has_value, part in parts if has_value]
        gaps = [(x(datum.step), datum.title) for datum in line if datum.value is None]
        lines.append(Line(name, styles[name].colour, styles[name].dashes, stretches, gaps))
    steps = [step for step in _round_values(first, last) if step == int(step)] if last > first else [first]
    x_ticks, y_ticks = [(x(step), f"{step:.0f}") for step in steps], [(y(at), labels[at]) for at in labels]
    labelled: list[tuple[Point, float]] = []
    for base in sorted(map(point, bases), key=lambda base: base.y):  # labels of close lines go below one another
        labelled.append((base, max([base.y - 4, *(height + 12 for _, height in labelled)])))
    return Chart(lines, labelled, left, x_ticks, y_ticks)
