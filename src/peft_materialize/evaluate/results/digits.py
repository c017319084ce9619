"""Printing scores."""

from collections.abc import Callable, Iterable
from functools import partial


def distinct_format(values: Iterable[float]) -> Callable[[float], str]:
    """Return a formatter with four significant digits, or as many more as it takes to tell the values apart."""
    distinct = {float(f"{value:.12g}") for value in values}  # beyond that, it is the order of additions
    digits = next(count for count in range(4, 13) if len({f"{value:.{count}g}" for value in distinct}) == len(distinct))
    return partial(_formatted, digits)


def _formatted(digits: int, value: float) -> str:
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def with_error(value: str, stderr: float | None) -> str:
    """Append the standard error, if there is one, to two digits."""
    return value if stderr is None else f"{value} ± {float(f'{stderr:.2g}'):g}"
