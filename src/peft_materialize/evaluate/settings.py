"""The options of a sweep."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.declaration import declared, option, option_name, parse_options, switch
from peft_materialize.common.options.parsers import (
    OneOf,
    Several,
    parse_amount,
    parse_count,
    parse_number,
    parse_path,
    parse_place,
    parse_text,
)
from peft_materialize.common.options.places import Place
from peft_materialize.common.options.recipe import OPTIONS, Recipe, make_recipe
from peft_materialize.common.units import parse_duration
from peft_materialize.serve.client import parse_url

from .attempts.evaluators.evaluation import Evaluation
from .decide.goals import WhatToPick
from .inputs.function_inputs import name_of
from .results.directions import Directions
from .runs.checkpoints import StepSelection, parse_steps
from .trackers import TRACKERS

NOT_SWEPT = ("model", "combine", "density", "output", "push_to")
RACE_SHARE = 0.3
AUTO = "auto"


def parse_words(value: Any, flag: str) -> tuple[str, ...]:
    """One text that is split as a shell would, or in a recipe a list."""
    if isinstance(value, list | tuple):
        return Several(parse_text)(value, flag)
    try:
        return tuple(shlex.split(parse_text(value, flag))) if value != "" else ()
    except ValueError as error:
        raise MaterializeError(f"{flag}: {error}", "quote it as for a shell") from error


def parse_name(value: Any, flag: str) -> str:
    """Parse an evaluation's name, which also names a folder."""
    if not re.fullmatch(r"(?!round-\d)\w[\w+-]{0,63}(\.\d[\w+-]*)*", name := parse_text(value, flag)):
        raise MaterializeError(f"{flag}: {name!r} is not valid", "give a name of letters, digits, _ and -")
    return name


def parse_evaluator(value: Any, flag: str) -> Any:
    """A function, or a command's words."""
    if callable(value):
        return value
    if isinstance(value, list | tuple):
        return tuple(str(word).lower() if isinstance(word, bool) else str(word) for word in value)
    return parse_words(value, flag)


def parse_evaluations(value: Any, flag: str) -> dict[str, Any]:
    """Parse a mapping from names to commands or functions."""
    if not isinstance(value, Mapping) or not value:
        raise MaterializeError("evaluations is not valid", "give one `name: command` a line below it")
    return {
        parse_name(name, "evaluations"): parse_evaluator(evaluator, f"evaluations: {name}")
        for name, evaluator in value.items()
    }


def parse_any_path(value: Any, flag: str) -> str:
    """Parse a path that need not exist."""
    return os.path.normpath(os.path.expanduser(parse_text(value, flag)))  # noqa: PTH111 (Path's raises on ~nobody)


def parse_dependency(value: Any, flag: str) -> str:
    """Parse a path that must exist."""
    if not parse_path(value, flag).exists():
        raise MaterializeError(f"{flag}: {value}: no such file or folder", "check the path")
    return parse_any_path(value, flag)


def parse_timeout(value: Any, flag: str) -> float:
    """A bare number is seconds, as for Python's and the shell's own timeouts."""
    return parse_duration(f"{value}s" if str(value)[-1:].isdigit() else value, flag)


def parse_race(value: Any, flag: str) -> float | str | None:
    """Parse a share of the items, `auto`, or a switch."""
    if value == AUTO:
        return AUTO
    if isinstance(value, bool):
        return RACE_SHARE if value else None
    share = parse_number(value, flag)
    if not 0 < share <= 1:
        raise MaterializeError(
            f"{flag}: {value!r} is not valid", "give auto, or a share above 0 and up to 1, such as 0.3"
        )
    return float(share)


@dataclass(frozen=True)
class WhatToSweep:
    """The sweep's own flags."""

    checkpoints: tuple[Place, ...] = option(
        (), Several(parse_place), "a run's folder or URL, or a glob of its checkpoints; repeat it for several", "DIR"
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
        None, parse_timeout, "stop watching after this long with no new checkpoint, such as 2h", "TIME"
    )
    report_to: tuple[str, ...] = option(
        (), Several(OneOf(tuple(TRACKERS)), commas=True, as_set=True), "log the scores against step", ",".join(TRACKERS)
    )
    evaluation: str | None = option(None, parse_name, "names this command; a row keeps its other evaluations", "NAME")
    evaluations: Mapping[str, Any] | None = option(None, parse_evaluations, None)
    depends: tuple[str, ...] = option(
        (), Several(parse_dependency), "one more file or folder that scores depend on", "PATH"
    )
    ignore_changes: tuple[str, ...] = option(
        (), Several(parse_any_path), "a file or folder that no score depends on, such as the command's cache", "PATH"
    )
    redo: bool = switch("evaluate the chosen rows again")
    keep_scores: bool = switch("a changed file, command or --vllm-args does not matter, so finished rows stay done")
    timeout: float | None = option(None, parse_timeout, "for each evaluation, such as 2h; its row then fails", "TIME")
    race: float | str | None = option(
        None,
        parse_race,
        "find the best on --target with this share of the items (0.3); auto: only if that saves time",
        "SHARE|auto",
        bare=str(RACE_SHARE),
    )
    cold_harness: bool = switch("start lm-eval or Inspect anew for each evaluation, in place of forking a warm one")
    jobs: int | None = option(None, parse_count, "evaluations at once", "N")
    serve: bool = switch("start one vLLM, and swap each checkpoint into it; the command gets its {url} and {model}")
    vllm_args: tuple[str, ...] = option((), parse_words, "more flags for that vLLM, as one quoted text", '"..."')
    url: str | None = option(None, parse_url, "the same, with a server that materialize serve started", "URL")
    executor: str = option("local", OneOf(("local", "ray")), "where to run")
    ray_address: str | None = option(None, parse_text, "default: the cluster that this machine is part of", "ADDRESS")
    num_gpus: float | None = option(
        None, parse_amount, "for each job; default: 1, or all for a lone job on this machine", "N"
    )


@dataclass(frozen=True, kw_only=True)
class Sweep(WhatToSweep, WhatToPick):
    """All the settings of one sweep."""

    recipe: Recipe  # each checkpoint is applied after its adapters, at its one scale
    to_run: tuple[Evaluation, ...]
    directions: Directions

    @property
    def selection(self) -> StepSelection:
        """Which of each run's checkpoints are swept."""
        return StepSelection(self.steps, self.every, self.last)


def _evaluations(own: WhatToSweep, evaluate: Any) -> tuple[Evaluation, ...]:
    """One that is given directly takes the place of a recipe's."""
    named: Mapping[Any, Any] = own.evaluations or {}
    if isinstance(evaluate, Mapping):
        named = parse_evaluations(evaluate, "evaluate")
    elif evaluate:
        named = {own.evaluation: parse_evaluator(evaluate, "evaluate")}
    if own.evaluation and named:
        if own.evaluation not in named:
            raise MaterializeError(f"there is no evaluation {own.evaluation}", f"give one of {', '.join(named)}")
        named = {own.evaluation: named[own.evaluation]}
    evaluations = []
    for name, evaluator in named.items():
        if callable(evaluator):
            evaluations.append(Evaluation(name, (f"{name_of(evaluator)}()",), evaluator, own.timeout))
        else:
            evaluations.append(Evaluation(name, evaluator, None, own.timeout))
    return tuple(evaluations)


def make_sweep(options: Mapping[str, Any], evaluate: Any) -> Sweep:
    """From flags, a recipe's lines or keywords."""
    groups = (WhatToSweep, WhatToPick, Directions)
    parsed = parse_options(
        OPTIONS | {name: entry for group in groups for name, entry in declared(group).items()}, options
    )
    own, picking, directions = ({name: parsed[name] for name in declared(group) if name in parsed} for group in groups)
    if absent := [name for name in ("checkpoints", "results") if not own.get(name)]:
        raise MaterializeError(f"sweep needs --{absent[0]}", "see materialize sweep --help")
    if found := [name for name in NOT_SWEPT if name in parsed]:
        raise MaterializeError(
            f"a sweep takes no {found[0]}, since it merges each checkpoint into the cache", "remove it"
        )
    if "scales" in own and "scale" in parsed:
        raise MaterializeError("--scale and --scales both set the checkpoints' scale", "give one of them")
    of_merge = {name: value for name, value in options.items() if option_name(name) in OPTIONS.keys() - {"adapter"}}
    recipe = make_recipe(of_merge | {"adapter": "each checkpoint"})
    goals = WhatToPick(**picking).or_remembered(own["results"])
    own["include_base"] = bool(own.get("include_base") or own.get("race") or goals.guard)
    return Sweep(
        **own,
        target=goals.target,
        guard=goals.guard,
        recipe=replace(recipe, adapter=parsed.get("adapter", ()), in_sweep=True),
        to_run=_evaluations(WhatToSweep(**own), evaluate),
        directions=Directions(**directions),
    )
