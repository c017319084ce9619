"""Each parser takes a value from a flag, a recipe or Python, and the flag to name if it is not valid."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import CATALOGUE, JOINED
from peft_materialize.common.units import parse_size

from .places import Place, Url, as_url, is_url

Parser = Callable[[Any, str], Any]


def _bad(flag: str, value: object, expected: str) -> MaterializeError:
    return MaterializeError(f"{flag}: {value!r} is not valid", f"give {expected}")


def parse_text(value: Any, flag: str) -> str:
    """Accept a text that is not empty, a path or a URL, and return it as text."""
    text = value
    if isinstance(value, os.PathLike):
        text = os.fspath(value)
    elif isinstance(value, Url):
        text = str(value)
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise _bad(flag, value, "a text that is not empty; in a recipe, put it in quotes")
    return text


def parse_path(value: Any, flag: str) -> Path:
    """Return an absolute path without symlinks."""
    text = parse_text(value, flag)
    if is_url(text):
        raise MaterializeError(f"{flag} cannot take a URL, and {as_url(text)} is one", "give a path on this machine")
    path = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111 (Path's raises on ~nobody)
    return Path(os.path.realpath(path))


def parse_place(value: Any, flag: str) -> Place:
    """Accept a path, or a bucket's URL."""
    text = parse_text(value, flag)
    return as_url(text) if is_url(text) else parse_path(text, flag)


def parse_input(value: Any, flag: str) -> str:
    """Accept a path, a Hub id or a bucket's URL. Which of the first two it is shows only when it is opened."""
    text = parse_text(value, flag)
    return str(as_url(text)) if is_url(text) else text.removeprefix("file://")


def parse_number(value: Any, flag: str, least: float = -math.inf) -> float:
    """Accept a finite number."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except OverflowError:
        number = math.inf
    except (TypeError, ValueError):
        raise _bad(flag, value, "one number, with a point and no comma, such as 0.5") from None
    if not abs(number) < 1e30 or number < least:  # the arithmetic is in fp32
        raise _bad(flag, value, "a finite number below 1e30" + (f", at least {least:g}" if least > -math.inf else ""))
    return number + 0.0  # -0.0 and 0.0 must give one key


def parse_count(value: Any, flag: str) -> int:
    """Accept a whole number above zero."""
    if not re.fullmatch(r"[1-9]\d{0,8}", str(value)):
        raise _bad(flag, value, "a whole number, at least 1")
    return int(value)


def parse_switch(value: Any, flag: str) -> bool:
    """Accept true or false."""
    if not isinstance(value, bool):
        raise _bad(flag, value, "true or false")
    return value


@dataclass(frozen=True)
class Several:
    """One value or a list of them. The flag can be repeated."""

    parse: Parser
    commas: bool = False
    as_set: bool = False  # sorted and without repeats, so that their order does not change the key

    def __call__(self, value: Any, flag: str) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if self.commas:
            texts = (str(item) if isinstance(item, int | float) else parse_text(item, flag) for item in items)
            items = [part.strip() for text in texts for part in text.split(",") if part.strip()]
            items = items or [""]
        parsed = [self.parse(item, flag) for item in items]
        return tuple(sorted(set(parsed)) if self.as_set else parsed)


def parse_code(value: Any, flag: str) -> str:
    """Accept the code of a finding."""
    code = parse_text(value, flag)
    code = JOINED.get(code, code)
    if code not in CATALOGUE:
        near = difflib.get_close_matches(code, CATALOGUE, 1)
        raise _bad(flag, value, "the code that a finding shows in brackets" + (f", such as {near[0]}" if near else ""))
    return code


def parse_regex(value: Any, flag: str) -> str:
    """Accept a regular expression."""
    try:
        return re.compile(parse_text(value, flag)).pattern
    except re.error as error:
        raise _bad(flag, value, f"a regular expression ({error})") from error


def parse_device(value: Any, flag: str) -> str:
    """Accept one of torch's devices."""
    if not re.fullmatch(r"cpu|mps|(cuda|npu)(:\d+)?", str(value)):
        raise _bad(flag, value, "cpu, cuda, cuda:N, mps, npu or npu:N")
    return str(value)


def parse_device_map(value: Any, flag: str) -> str:
    """Accept one of accelerate's strategies, or one device."""
    if not re.fullmatch(r"auto|balanced|balanced_low_0|sequential|cpu|mps|disk|\d+|(cuda|npu|xpu)(:\d+)?", str(value)):
        raise _bad(flag, value, "auto, balanced, balanced_low_0, sequential, or one device such as cpu or cuda:0")
    return str(value)


def parse_max_memory(value: Any, flag: str) -> dict[str | int, int]:
    """Accept limits such as `cpu=4GB,0=20GB`, and return the bytes for each device."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [part.partition("=")[::2] for part in str(value).split(",")]
    limits: dict[str | int, int] = {}
    for device, size in pairs:
        name = str(device).strip()
        if not re.fullmatch(r"cpu|mps|disk|[0-9]+", name):
            raise _bad(flag, value, "a limit for each device, like cpu=4GB,0=20GB")
        limits[int(name) if name.isdigit() else name] = parse_size(size, flag)
    return limits


def parse_shard_size(value: Any, flag: str) -> int:
    """Accept a size such as 5GB, and return its bytes."""
    size = parse_size(value, flag)
    if size < 1:
        raise _bad(flag, value, "a size above zero, like 5GB")
    return size


def parse_token(value: Any, flag: str) -> str | bool:
    """Accept a token for the Hub, or False for none. An error never repeats the value."""
    if value is False:
        return False
    if isinstance(value, str) and re.fullmatch(r"[!-~]+", value.strip()):
        return value.strip()
    raise MaterializeError("the token is not valid", "paste the whole token, with no spaces")


def parse_amount(value: Any, flag: str) -> float:
    """Accept a number that is not negative."""
    return parse_number(value, flag, least=0)


@dataclass(frozen=True)
class OneOf:
    """One of a few names. A dtype may also be given as torch's object, or as bf16, fp16 or fp32."""

    choices: tuple[str, ...]

    def __call__(self, value: Any, flag: str) -> str:
        name = str(value).removeprefix("torch.")
        name = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)
        if name not in self.choices:
            raise _bad(flag, value, "one of " + ", ".join(self.choices))
        return name
