"""A manifest's figures for each tensor, arranged as layer against module."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from ..sources.location import natural_order

_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<layer>[0-9]{1,6})\.(?P<module>.+)")
_BLUES = ((239, 246, 255), (96, 165, 250), (30, 58, 138))
_RED_TO_BLUE = ((185, 28, 28), (254, 243, 199), (30, 100, 170))  # readable with red-green colour blindness


@dataclass(frozen=True)
class Cell:
    text: str
    colour: str
    is_dark: bool


@dataclass(frozen=True)
class HeatMap:
    stack: str
    layers: list[str]
    rows: dict[str, list[Cell | None]]


def _cell(text: str, position: float, ramp: tuple[tuple[int, int, int], ...]) -> Cell:
    place = min(max(position, 0.0), 1.0) * (len(ramp) - 1)
    index = min(int(place), len(ramp) - 2)
    red, green, blue = (round(a + (b - a) * (place - index)) for a, b in zip(ramp[index], ramp[index + 1], strict=True))
    return Cell(text, f"#{red:02x}{green:02x}{blue:02x}", 0.3 * red + 0.59 * green + 0.11 * blue < 135)


def _maps(values: dict[str, float], paint: Callable[[float], Cell]) -> list[HeatMap]:
    """One for each stack of layers. A layer's experts share a cell, which shows their mean."""
    grouped: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, value in values.items():
        match = _LAYER.fullmatch(name := name.removesuffix(".weight"))
        stack, layer, module = match.groups() if match else ("outside the layers", "", name)
        grouped[stack][re.sub(r"(?<=experts\.)\d+(?=\.)", "*", module), layer].append(value)
    maps = []
    for stack, cells in grouped.items():
        layers = sorted({layer for _, layer in cells}, key=natural_order)
        rows = {
            module: [paint(fmean(cells[module, layer])) if (module, layer) in cells else None for layer in layers]
            for module in sorted({module for module, _ in cells})
        }
        maps.append(HeatMap(stack, layers, rows))
    return maps


def heat_maps(tensors: dict[str, dict[str, Any]]) -> dict[str, list[HeatMap]]:
    def column(name: str) -> dict[str, float]:
        return {tensor: float(facts[name]) for tensor, facts in tensors.items() if facts.get(name) is not None}

    sizes = column("relative_change")
    logs = [math.log(size) for size in sizes.values() if size > 0] or [0.0]
    low, span = min(logs), max(max(logs) - min(logs), 0.5)
    unit = 10.0 ** min(-2, math.floor(median(logs) / math.log(10)) - 1)  # gives most cells two digits

    def paint_size(size: float) -> Cell:
        text = f"{size / unit:.0f}" if size / unit >= 10 else f"{size / unit:.1f}"
        return _cell(text, (math.log(size) - low) / span if size > 0 else 0, _BLUES)

    return {
        f"Size of the change, in units of {100 * unit:g}% of the weight's norm": _maps(sizes, paint_size),
        "Share of the change kept after rounding, in %": _maps(
            column("delta_kept"), lambda kept: _cell(f"{100 * kept:.0f}", kept, _RED_TO_BLUE)
        ),
    }
