"""The options of a sweep."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import MaterializeError
from ..options.declaration import option, switch
from ..options.parsers import OneOf, Several, parse_amount, parse_count, parse_number, parse_path, parse_text
from ..options.recipe import Recipe
from ..results.directions import Directions
from ..serving.client import parse_url
from ..units import parse_duration
from .runs.checkpoints import Selection, parse_steps
from .trackers import TRACKERS


def parse_words(value: Any, flag: str) -> tuple[str, ...]:
    """One text that is split as a shell would, or in a recipe a list."""
    if isinstance(value, list):
        return Several(parse_text)(value, flag)
    try:
        return tuple(shlex.split(parse_text(value, flag))) if value != "" else ()
    except ValueError as error:
        raise MaterializeError(f"{flag}: {error}", "quote it as for a shell") from error


@dataclass(frozen=True)
class WhatToSweep:
    checkpoints: tuple[Path, ...] = option(
        (), Several(parse_path), "a training run's folder; repeat it for several runs in one table", "DIR"
    )
    results: Path = option(None, parse_path, "gets a folder for each checkpoint, and the table", "DIR")
    steps: tuple[range, ...] = option((), parse_steps, "only these steps, such as 100,200,500-900 or 0-9000:1000")
    every: int = option(1, parse_count, "only the Nth, 2Nth, ... checkpoint", "N")
    last: int | None = option(None, parse_count, "only the last N checkpoints", "N", bare="1")
    scales: tuple[float, ...] = option(
        (), Several(parse_number, commas=True, as_set=True), "each checkpoint at each scale, such as 0.5,1", "S,S"
    )
    include_base: bool = switch("evaluate the base too, with the checkpoints' tokenizer and template")
    watch: bool = switch("follow a run that is still training")
    idle_timeout: float | None = option(
        None, parse_duration, "stop watching after this long with no new checkpoint, such as 2h", "TIME"
    )
    report_to: tuple[str, ...] = option(
        (), Several(OneOf(tuple(TRACKERS)), commas=True, as_set=True), "log the scores against step", ",".join(TRACKERS)
    )
    jobs: int | None = option(
        None, parse_count, "evaluations at once; locally, each gets one GPU of CUDA_VISIBLE_DEVICES", "N"
    )
    serve: bool = switch("start one vLLM, and swap each checkpoint into it; the command gets its {url} and {model}")
    vllm_args: tuple[str, ...] = option((), parse_words, "more flags for that vLLM, as one quoted text", '"..."')
    url: str | None = option(None, parse_url, "the same, with a server that materialize serve started", "URL")
    executor: str = option("local", OneOf(("local", "ray")), "where to run")
    ray_address: str | None = option(None, parse_text, "default: the cluster that this machine is part of", "ADDRESS")
    num_gpus: float | None = option(
        None, parse_amount, "for each evaluation on Ray; default: 1 if the cluster has any", "N"
    )


@dataclass(frozen=True, kw_only=True)
class Sweep(WhatToSweep):
    recipe: Recipe  # each checkpoint is applied after its adapters, at its one scale
    command: tuple[str, ...]
    directions: Directions

    @property
    def selection(self) -> Selection:
        return Selection(self.steps, self.every, self.last)
