"""Parsing and formatting of sizes, durations and counts."""

import re

from .errors import MaterializeError

_SIZES = {"": 1, "b": 1} | {
    prefix + suffix: step**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, step in (("", 1000), ("b", 1000), ("ib", 1024))
}
_DURATIONS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _parse(text: object, units: dict[str, int], name: str, example: str) -> float:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*([a-z]*)", str(text).strip().lower())
    if not match or match[2] not in units:
        raise MaterializeError(f"{name}: cannot read {text!r}", f"write it like {example}")
    return float(match[1]) * units[match[2]]


def parse_size(text: object, name: str) -> int:
    """Return the number of bytes in a size such as "5GB" or "2GiB". An error names the option `name`."""
    return int(_parse(text, _SIZES, name, "5GB, 500MB or 2GiB"))


def parse_duration(text: object, name: str) -> float:
    """Return the number of seconds in a duration such as "90s" or "7d". An error names the option `name`."""
    return _parse(text, _DURATIONS, name, "90s, 30m, 12h or 7d")


def format_size(size: float) -> str:
    """Format a number of bytes in decimal units, as in "272.6 MB"."""
    for unit, step in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= step:
            return f"{size / step:.1f} {unit}"
    return f"{size:.0f} B"


def counted(number: int, noun: str) -> str:
    """Return the number with its noun in the singular or plural, as in "1 tensor" or "3 tensors"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
