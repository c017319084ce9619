"""A manifest's figures for each tensor, arranged as layer against module."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from peft_materialize.common.locations.location import natural_order

_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<layer>[0-9]{1,6})\.(?P<module>.+)")
_LAYERS_IN_A_MAP = 16  # as many as fit beside the web page's form
_NAMED = 5
_BLUES = ((239, 246, 255), (96, 165, 250), (30, 58, 138))
_RED_TO_BLUE = ((185, 28, 28), (254, 243, 199), (30, 100, 170))  # readable with red-green colour blindness


@dataclass(frozen=True)
class Cell:
    """One figure, with its background colour."""

    text: str
    colour: str
    is_dark: bool


@dataclass(frozen=True)
class HeatMap:
    """A table of modules against some layers of one stack."""

    stack: str
    layers: list[str]
    rows: dict[str, list[Cell | None]]


@dataclass(frozen=True)
class Measure:
    """One kind of figure, as maps of all layers."""

    title: str
    extremes_title: str
    extremes: dict[str, str]  # the tensors that stand out, each with its figure
    maps: list[HeatMap]


def _cell(text: str, position: float, ramp: tuple[tuple[int, int, int], ...]) -> Cell:
    place = min(max(position, 0.0), 1.0) * (len(ramp) - 1)
    index = min(int(place), len(ramp) - 2)
    red, green, blue = (round(a + (b - a) * (place - index)) for a, b in zip(ramp[index], ramp[index + 1], strict=True))
    return Cell(text, f"#{red:02x}{green:02x}{blue:02x}", 0.3 * red + 0.59 * green + 0.11 * blue < 135)


def _maps(values: dict[str, float], paint: Callable[[float], Cell]) -> list[HeatMap]:
    """One or more for each stack of layers. A layer's experts share a cell, which shows their mean."""
    grouped: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, value in values.items():
        match = _LAYER.fullmatch(name := name.removesuffix(".weight"))
        stack, layer, module = match.groups() if match else ("outside the layers", "", name)
        grouped[stack][re.sub(r"(?<=experts\.)\d+(?=\.)", "*", module), layer].append(value)
    maps = []
    for stack, cells in grouped.items():
        all_layers = sorted({layer for _, layer in cells}, key=natural_order)
        for first in range(0, len(all_layers), _LAYERS_IN_A_MAP):
            layers = all_layers[first : first + _LAYERS_IN_A_MAP]
            rows = {
                module: [paint(fmean(cells[module, layer])) if (module, layer) in cells else None for layer in layers]
                for module in sorted({module for module, _ in cells})
            }
            maps.append(HeatMap(stack, layers, rows))
    return maps


def _unit_in_words(digits: int) -> str:
    """Of a unit of 10 ** -digits."""
    if digits < 6:
        return "%" if digits == 2 else f"parts per {10**digits:,}"
    name = ("million", "billion", "trillion")[digits // 3 - 2]
    return f"parts per {10 ** (digits % 3)} {name}" if digits % 3 else f"parts per {name}"


def heat_maps(tensors: dict[str, dict[str, Any]]) -> list[Measure]:
    """Return the size of each tensor's change, and the share of it that rounding kept."""

    def column(name: str) -> dict[str, float]:
        return {tensor: float(facts[name]) for tensor, facts in tensors.items() if facts.get(name) is not None}

    sizes = column("relative_change")
    shares = column("delta_kept")
    logs = [math.log(size) for size in sizes.values() if size > 0] or [0.0]
    low = min(logs)
    span = max(max(logs) - min(logs), 0.5)
    digits = min(max(2, 1 - math.floor(median(logs) / math.log(10))), 14)  # gives most cells two digits

    def paint_size(size: float) -> Cell:
        units = size * 10**digits
        text = f"{units:.0f}" if units >= 10 else f"{units:.1f}"
        return _cell(text, (math.log(size) - low) / span if size > 0 else 0, _BLUES)

    def paint_share(share: float) -> Cell:
        return _cell(f"{100 * share:.0f}", share, _RED_TO_BLUE)

    largest = sorted((name for name in sizes if sizes[name] > 0), key=lambda name: -sizes[name])
    lossy = sorted((name for name in shares if shares[name] < 0.95), key=lambda name: shares[name])
    return [
        Measure(
            f"Size of the change, in {_unit_in_words(digits)} of the weight's norm",
            "Largest",
            {name.removesuffix(".weight"): paint_size(sizes[name]).text for name in largest[:_NAMED]},
            _maps(sizes, paint_size),
        ),
        Measure(
            "Share of the change kept after rounding, in %",
            "Least",
            {name.removesuffix(".weight"): paint_share(shares[name]).text for name in lossy[:_NAMED]},
            _maps(shares, paint_share),
        ),
    ]
