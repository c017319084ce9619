"""The options of a merge, validated once for flags, YAML and Python alike."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import MaterializeError
from ..units import parse_size

ENGINES = ("auto", "stream", "transformers")
DTYPES = ("auto", "bfloat16", "float16", "float32")
ROUNDINGS = ("nearest", "stochastic")
DEFAULT_TOLERANCE = 0.1
PathLike = str | os.PathLike[str]
Adapters = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Recipe:
    adapter: tuple[str, ...]
    base: str | None = None
    output: Path | None = None
    engine: str = "auto"
    device_map: str | None = None
    max_memory: Mapping[str | int, int] | None = None
    device: str = "cpu"
    dtype: str = "auto"
    scale: tuple[float, ...] = (1.0,)
    max_shard_size: int | None = None
    rounding: str = "nearest"
    min_delta_kept: float | None = None
    lora_alpha: float | None = None
    lora_r: int | None = None
    target_modules: tuple[str, ...] = ()
    allow_partial: bool = False
    ignore_keys: tuple[str, ...] = ()
    overwrite: bool = False
    trust_remote_code: bool = False
    rehash: bool = False
    workers: int | None = None
    dry_run: bool = False
    verify: bool = False
    tolerance: float = DEFAULT_TOLERANCE
    prompts: Path | None = None
    push_to: str | None = None
    public: bool = False
    # None: the usual HF_TOKEN or login. False: anonymous.
    token: str | bool | None = field(default=None, repr=False)
    # Every input is a Hub id, and nothing on this machine is looked at. For pages that strangers can reach.
    hub_only: bool = False

    def content_options(self) -> dict[str, Any]:
        """The options that change values or files."""
        return {
            "dtype": self.dtype,
            "scale": list(self.scale),
            "rounding": self.rounding,
            "max_shard_size": self.max_shard_size,
            "lora_alpha": self.lora_alpha,
            "target_modules": sorted(set(self.target_modules)),
            "ignore_keys": sorted(set(self.ignore_keys)),
        }


def _bad(flag: str, value: object, expected: str) -> MaterializeError:
    return MaterializeError(f"{flag}: {value!r} is not valid", f"give {expected}")


def _text(value: Any, flag: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise _bad(flag, value, "a text that is not empty; in a recipe, put it in quotes")
    return text


def parse_path(value: Any, flag: str) -> Path:
    """An absolute path without symlinks."""
    return Path(os.path.realpath(os.path.expanduser(_text(value, flag))))  # noqa: PTH111 (Path's raises on ~nobody)


def parse_number(value: Any, flag: str, least: float = -math.inf) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e30 or number < least:  # the arithmetic is in fp32
        raise _bad(flag, value, "a finite number below 1e30" + (f", at least {least:g}" if least > -math.inf else ""))
    return number + 0.0  # -0.0 and 0.0 must give one key


def parse_count(value: Any, flag: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", str(value)):
        raise _bad(flag, value, "a whole number, at least 1")
    return int(value)


def parse_switch(value: Any, flag: str) -> bool:
    if not isinstance(value, bool):
        raise _bad(flag, value, "true or false")
    return value


def _choice(choices: tuple[str, ...]) -> Callable[[Any, str], str]:
    def parse(value: Any, flag: str) -> str:
        name = str(value).removeprefix("torch.")
        name = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)
        if name not in choices:
            raise _bad(flag, value, "one of " + ", ".join(choices))
        return name

    return parse


def _several(parse: Callable[[Any, str], Any], commas: bool = False) -> Callable[[Any, str], tuple[Any, ...]]:
    def parse_all(value: Any, flag: str) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if commas:
            items = [part.strip() for item in items for part in _text(item, flag).split(",") if part.strip()] or [""]
        return tuple(parse(item, flag) for item in items)

    return parse_all


def _regex(value: Any, flag: str) -> str:
    try:
        return re.compile(_text(value, flag)).pattern
    except re.error as error:
        raise _bad(flag, value, f"a regular expression ({error})") from error


def _device(value: Any, flag: str) -> str:
    if not re.fullmatch(r"cpu|mps|(cuda|npu)(:\d+)?", str(value)):
        raise _bad(flag, value, "cpu, cuda, cuda:N, mps, npu or npu:N")
    return str(value)


def _device_map(value: Any, flag: str) -> str:
    if not re.fullmatch(r"auto|balanced|balanced_low_0|sequential|cpu|mps|disk|\d+|(cuda|npu|xpu)(:\d+)?", str(value)):
        raise _bad(flag, value, "auto, balanced, balanced_low_0, sequential, or one device such as cpu or cuda:0")
    return str(value)


def _max_memory(value: Any, flag: str) -> dict[str | int, int]:
    pairs = (
        value.items() if isinstance(value, Mapping) else [part.partition("=")[::2] for part in str(value).split(",")]
    )
    limits: dict[str | int, int] = {}
    for device, size in pairs:
        name = str(device).strip()
        if not re.fullmatch(r"cpu|mps|disk|[0-9]+", name):
            raise _bad(flag, value, "a limit for each device, like cpu=4GB,0=20GB")
        limits[int(name) if name.isdigit() else name] = parse_size(size, flag)
    return limits


def parse_shard_size(value: Any, flag: str) -> int:
    if (size := parse_size(value, flag)) < 1:
        raise _bad(flag, value, "a size above zero, like 5GB")
    return size


def _token(value: Any, flag: str) -> str | bool:
    if value is False or (isinstance(value, str) and re.fullmatch(r"[!-~]+", value.strip())):
        return value and value.strip()
    raise MaterializeError("the token is not valid", "paste the whole token, with no spaces")


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "adapter": _several(_text),
    "base": _text,
    "output": parse_path,
    "engine": _choice(ENGINES),
    "device_map": _device_map,
    "max_memory": _max_memory,
    "device": _device,
    "dtype": _choice(DTYPES),
    "scale": _several(parse_number),
    "max_shard_size": parse_shard_size,
    "rounding": _choice(ROUNDINGS),
    "min_delta_kept": lambda value, flag: parse_number(value, flag, 0),
    "lora_alpha": parse_number,
    "lora_r": parse_count,
    "target_modules": _several(_text, commas=True),
    "ignore_keys": _several(_regex),
    "workers": parse_count,
    "tolerance": lambda value, flag: parse_number(value, flag, 0),
    "prompts": parse_path,
    "push_to": _text,
    "token": _token,
} | dict.fromkeys(
    ("allow_partial", "overwrite", "trust_remote_code", "rehash", "dry_run", "verify", "public"), parse_switch
)


def option_name(spelling: object) -> str:
    """The keyword for any accepted spelling of an option."""
    name = str(spelling).removeprefix("--").replace("-", "_")
    return {"base_model": "base", "adapters": "adapter"}.get(name, name)


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each option on its own. None means left out."""
    parsed = {}
    for spelling, value in options.items():
        name = option_name(spelling)
        if name not in _PARSERS:
            near = difflib.get_close_matches(name, _PARSERS, 1)
            raise MaterializeError(
                f"unknown option {spelling!r}", f"use {near[0]}" if near else "see materialize --help"
            )
        if value is not None:
            parsed[name] = _PARSERS[name](value, "--" + name.replace("_", "-"))
    return parsed


def make_recipe(options: Mapping[str, Any]) -> Recipe:
    values = parse_options(options)
    if not (adapters := len(values.get("adapter", ()))):
        raise MaterializeError("no adapter was given", "pass --adapter CHECKPOINT")
    scales = values.get("scale", (1.0,))
    if len(scales) not in (1, adapters):
        raise MaterializeError(
            f"--scale was given {len(scales)} times and --adapter {adapters}", "give it once, or once per adapter"
        )
    values["scale"] = scales if len(scales) == adapters else scales * adapters
    if "device_map" in values or "max_memory" in values:
        if values.get("engine") == "stream":
            raise MaterializeError(
                "--device-map and --max-memory belong to the transformers engine", "drop them, or drop --engine stream"
            )
        values["engine"] = "transformers"
    if "push_to" in values and "output" in values:
        raise MaterializeError("--push-to and --output are two destinations", "give one of them")
    if values.get("public") and "push_to" not in values:
        raise MaterializeError("--public only applies to an upload", "add --push-to REPO")
    if not values.get("verify") and (unused := values.keys() & {"prompts", "tolerance"}):
        raise MaterializeError(f"--{min(unused)} only applies to the logit check", "add --verify")
    if values.get("lora_alpha") == 0:
        raise MaterializeError("--lora-alpha is 0, which would merge nothing", "give the alpha used in training")
    return Recipe(**values)
