"""A sweep's metrics against step, as coordinates for SVG."""

import math
from dataclasses import dataclass

from ..evaluate.records import BASE, Record

LEFT, RIGHT, TOP, BOTTOM = 64, 500, 16, 210


@dataclass(frozen=True)
class Point:
    name: str
    value: float
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    metric: str
    lower_is_better: bool
    points: list[Point]
    best: Point
    base: Point | None
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _round_values(low: float, high: float) -> list[float]:
    """About four, at steps of 1, 2 or 5 times a power of ten."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _chart(metric: str, scored: list[Record], base: float | None) -> Chart:
    values: list[float] = [record.metrics[metric] for record in scored]
    shown = values + ([] if base is None else [base])
    margin = (
        max(0.1 * (max(shown) - min(shown)), 1e-6 * abs(shown[0])) if len(set(shown)) > 1 else 0.1 * abs(shown[0]) or 1
    )
    low, high = min(shown) - margin, max(shown) + margin
    first, last = int(scored[0].step), int(scored[-1].step)

    def x(step: float) -> float:
        return round(LEFT + 16 + (RIGHT - LEFT - 32) * ((step - first) / (last - first) if last > first else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    points = [Point(record.name, value, x(record.step), y(value)) for record, value in zip(scored, values, strict=True)]
    lower = any(metric in record.lower_is_better for record in scored)
    steps = [step for step in _round_values(first, last) if step == int(step)] if last > first else [first]
    return Chart(
        metric,
        lower,
        points,
        (min if lower else max)(points, key=lambda point: point.value),
        None if base is None else Point(BASE, base, LEFT, y(base)),
        [(x(step), f"{step:.0f}") for step in steps],
        [(y(value), f"{value:.6g}") for value in _round_values(low, high)],
    )


def charts(records: list[Record]) -> list[Chart]:
    base: dict[str, float] = next((record.metrics for record in records if record.name == BASE), {})
    checkpoints = [record for record in records if record.name != BASE]
    return [
        _chart(metric, [record for record in checkpoints if metric in record.metrics], base.get(metric))
        for metric in sorted({name for record in checkpoints for name in record.metrics})
    ]
