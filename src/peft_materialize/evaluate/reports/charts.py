"""Values against step, as coordinates for SVG."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

WIDTH = 380
HEIGHT = 230
RIGHT = 372
TOP = 12
BOTTOM = 192
# Okabe and Ito's, which stay apart with colour blindness. Further runs repeat them, dashed.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("none", "7 3", "2 3", "9 3 2 3")


@dataclass(frozen=True)
class Datum:
    """One value to draw, at its step."""

    step: int
    value: float | None  # None: a gap
    stderr: float | None = None
    title: str = ""
    standing: str = ""  # such as "pick", "best", "tied" or "excluded"
    label: str = ""


@dataclass(frozen=True)
class Style:
    """A line's SVG colour and dash pattern."""

    colour: str
    dashes: str


def styles_of(lines: Sequence[tuple[str, str]]) -> dict[str, Style]:
    """Return the style of each run and series. A run has one colour in every chart, and its scales differ in dashes."""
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
    """A datum with its coordinates."""

    datum: Datum
    x: float
    y: float
    top: float  # of its band
    bottom: float


@dataclass(frozen=True)
class Line:
    """One series, ready to draw."""

    name: str
    colour: str
    dashes: str
    stretches: list[list[Point]]  # a gap lies between each two
    gaps: list[tuple[float, str]]  # each with its place and its reason
    in_legend: bool


@dataclass(frozen=True)
class Chart:
    """All that chart.html needs. Each tick is a coordinate with its label."""

    lines: list[Line]
    bases: list[tuple[Point, float]]  # each with the height of its label
    left: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _round_values(low: float, high: float) -> list[float]:
    """Return about four values for an axis, at steps of 1, 2 or 5 times a power of ten."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _value_range(data: list[Datum]) -> tuple[float, float]:
    """Return the ends of the vertical axis, with room for the error bands."""
    ends = [datum.value + side * (datum.stderr or 0) for datum in data if datum.value is not None for side in (-1, 1)]
    low = min(ends, default=0)
    high = max(ends, default=1)
    if high > low:
        margin = max(0.1 * (high - low), 1e-6 * abs(low), 1e-300)
    else:
        margin = max(0.1 * abs(low), 1e-3)
    return low - margin, high + margin


def chart(
    series: dict[str, list[Datum]],
    styles: Mapping[str, Style],
    bases: Sequence[Datum] = (),
    unnamed: Container[str] = (),
) -> Chart:
    """Lay out a line for each series, and a level line for each base. The legend leaves out the `unnamed` series."""
    data = [datum for line in series.values() for datum in line]
    low, high = _value_range([*data, *bases])
    first = min(datum.step for datum in data)
    last = max(datum.step for datum in data)
    labels = {value: f"{value:.10g}" for value in _round_values(low, high)}
    left = 10 + 7 * max(map(len, labels.values()))

    def x(step: float) -> float:
        share = (step - first) / (last - first) if last > first else 0.5
        return round(left + 14 + (RIGHT - left - 32) * share, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    def point(datum: Datum) -> Point:
        value = datum.value or 0
        error = datum.stderr or 0
        return Point(datum, x(datum.step), y(value), y(value + error), y(value - error))

    lines = []
    for name, line in series.items():
        parts = itertools.groupby(line, key=lambda datum: datum.value is not None)
        stretches = [list(map(point, part)) for has_value, part in parts if has_value]
        gaps = [(x(datum.step), datum.title) for datum in line if datum.value is None]
        lines.append(Line(name, styles[name].colour, styles[name].dashes, stretches, gaps, name not in unnamed))
    steps: list[float] = [first]
    if last > first:
        steps = [step for step in _round_values(first, last) if step == int(step)]
    x_ticks = [(x(step), f"{step:.0f}") for step in steps]
    y_ticks = [(y(at), labels[at]) for at in labels]
    labelled: list[tuple[Point, float]] = []
    for base in sorted(map(point, bases), key=lambda base: base.y):  # labels of close lines go below one another
        labelled.append((base, max([base.y - 4, *(height + 12 for _, height in labelled)])))
    return Chart(lines, labelled, left, x_ticks, y_ticks)
