"""`--target` and `--guard`: from the names that users give to the metrics that they stand for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import Several, parse_amount, parse_text
from peft_materialize.evaluate.results.memory import read_memory
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.scores import is_about_noise

from .columns import Column, Columns


@dataclass(frozen=True)
class Guard:
    name: str
    margin: float | None  # None: a test decides


def split_guard(text: str) -> Guard:
    """A metric's own name may end in `,k=5`, which is no margin."""
    match = re.fullmatch(r"(.+?)\s*=\s*([^=/]*)", text)
    if match and not (re.search(r",\w+$", match[1]) and re.fullmatch(r"[1-9]\d*", match[2])):
        return Guard(match[1], parse_amount(match[2], f"--guard {match[1]}"))
    return Guard(text, None)


def parse_guard(value: Any, flag: str) -> str:
    split_guard(text := parse_text(value, flag))
    return text


@dataclass(frozen=True)
class WhatToPick:
    target: tuple[str, ...] = option((), Several(parse_text), "the metric to pick by; repeated, their mean", "METRIC")
    guard: tuple[str, ...] = option(
        (),
        Several(parse_guard),
        "exclude checkpoints that are worse than the base on it: by a test, or by more than the margin",
        "METRIC[=MARGIN]",
    )

    def or_remembered(self, results: Path) -> "WhatToPick":
        """The folder's own stand in for those that are not given. `none` stands for no target, or no guard."""
        memory = read_memory(results)
        given = self.target or memory.target, self.guard or memory.guard
        return WhatToPick(*(tuple(name for name in names if name != "none") for names in given))


def _has_parts(metric: str, name: str) -> bool:
    """Whether the parts of `name` are whole parts of the metric's, in order."""
    parts = iter(re.split(r"[/,:|]", metric))
    return all(part in parts for part in re.split(r"[/,:|]", name))


def matching(name: str, metrics: Iterable[str]) -> list[str]:
    known = set(metrics)
    candidates = sorted(metric for metric in known if not is_about_noise(metric, known))
    if not (found := [metric for metric in candidates if _has_parts(metric, name)]):
        raise MaterializeError(
            f"no row has the metric {name}", f"the metrics are: {listed(candidates or ['none'], 30)}"
        )
    return found


def headline(metrics: Sequence[str], columns: Columns) -> list[str]:
    """Without those that a group among them stands for."""
    covered = {member for metric in metrics for member in columns.members(metric)}
    return [metric for metric in metrics if metric not in covered]


@dataclass(frozen=True)
class Goal:
    """A weighted sum of metrics."""

    name: str
    weights: dict[str, float]
    is_lower: bool

    def column(self, columns: Columns) -> Column:
        return columns.combined(self.name, self.weights, self.is_lower)

    def over_tasks(self, columns: Columns) -> "Goal":
        """The same sum, with each group's members in its place."""
        weights: dict[str, float] = defaultdict(float)
        for metric, weight in self.weights.items():
            for member, share in (columns.members(metric) or {metric: 1.0}).items():
                weights[member] += weight * share
        return Goal(self.name, dict(weights), self.is_lower)


def resolve(name: str, columns: Columns) -> Goal:
    """Several matches stand for the harness's own group, or else for their pooled samples."""
    found = [name] if name in columns.scores else headline(matching(name, columns.scores), columns)
    directions = {metric: columns.is_lower(metric) for metric in found}
    if unknown := [metric for metric, is_lower in directions.items() if is_lower is None]:
        raise MaterializeError(
            f"the direction of {unknown[0]} is unknown",
            f"pass --higher-is-better {unknown[0]} or --lower-is-better {unknown[0]}",
        )
    if len(set(directions.values())) > 1:
        raise MaterializeError(f"{name} matches {listed(found)}, whose directions differ", "name one of them in full")
    sizes = {metric: columns.typical(metric).n or 0 for metric in found}
    sizes = sizes if all(sizes.values()) else dict.fromkeys(found, 1)
    weights = {metric: size / sum(sizes.values()) for metric, size in sizes.items()}
    return Goal(found[0] if len(found) == 1 else name, weights, bool(directions[found[0]]))


def target_of(names: Sequence[str], columns: Columns) -> Goal:
    """The mean of the named ones. If their directions differ, those that should be low count negatively."""
    goals = [resolve(name, columns) for name in dict.fromkeys(names)]
    if len(goals) == 1:
        return goals[0]
    is_lower, weights = all(goal.is_lower for goal in goals), defaultdict[str, float](float)
    for goal in goals:
        for metric, weight in goal.weights.items():
            weights[metric] += (1 if goal.is_lower == is_lower else -1) * weight / len(goals)
    parts = [goal.name if goal.is_lower == is_lower else f"minus {goal.name}" for goal in goals]
    return Goal(f"the mean of {listed(parts)}", dict(weights), is_lower)
