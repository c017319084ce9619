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
from peft_materialize.evaluate.results.names import listed, name_matches
from peft_materialize.evaluate.results.scores import is_about_noise

from .columns import Column, Columns


@dataclass(frozen=True)
class Goal:
    """A weighted sum of metrics."""

    name: str
    weights: dict[str, float]
    is_lower: bool

    def column(self, columns: Columns) -> Column:
        """Return each row's score on this goal."""
        return columns.combined(self.name, self.weights, self.is_lower)

    def over_tasks(self, columns: Columns) -> "Goal":
        """Return the same sum, with each group's members in its place."""
        weights: dict[str, float] = defaultdict(float)
        for metric, weight in self.weights.items():
            for member, share in (columns.members(metric) or {metric: 1.0}).items():
                weights[member] += weight * share
        return Goal(self.name, dict(weights), self.is_lower)


@dataclass(frozen=True)
class Guard:
    """One `--guard METRIC[=MARGIN]`."""

    name: str
    margin: float | None  # None: the default margin, and the paired test too
    tasks: tuple[Goal, ...] = ()  # the metrics that it must hold on. Filled in by `resolve_guards`


def split_guard(text: str) -> Guard:
    """Parse `METRIC[=MARGIN]`. A metric's own name may end in `,k=5`, which is no margin."""
    match = re.fullmatch(r"(.+?)\s*=\s*([^=/]*)", text)
    if match and not (re.search(r",\w+$", match[1]) and re.fullmatch(r"[1-9]\d*", match[2])):
        return Guard(match[1], parse_amount(match[2], f"--guard {match[1]}"))
    return Guard(text, None)


def parse_guard(value: Any, flag: str) -> str:
    """Check a `--guard`, and return it as text, which is how results folders store it."""
    text = parse_text(value, flag)
    split_guard(text)
    return text


@dataclass(frozen=True)
class WhatToPick:
    """The target and the guards, as the user gave them."""

    target: tuple[str, ...] = option((), Several(parse_text), "the metric to pick by; repeated, their mean", "METRIC")
    guard: tuple[str, ...] = option(
        (),
        Several(parse_guard),
        "exclude checkpoints that drop from the base by more than the margin; by default 5 points, or a paired test",
        "METRIC[=MARGIN]",
    )

    def or_remembered(self, *folders: Path) -> "WhatToPick":
        """Fill in what was not given with the first folder's target, and with every folder's guards.

        `none` stands for no target, or no guard.
        """
        memories = [read_memory(results) for results in folders]
        target = self.target or next((memory.target for memory in memories if memory.target), ())
        guards = self.guard or [guard for memory in memories for guard in memory.guard]
        return WhatToPick(_without_none(target), _without_none(guards))


def _without_none(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(names) if name != "none")


def matching(name: str, metrics: Iterable[str]) -> list[str]:
    """Return the metrics that a user's name matches. It is an error if there are none."""
    known = set(metrics)
    candidates = sorted(metric for metric in known if not is_about_noise(metric, known))
    found = [metric for metric in candidates if name_matches(name, metric)]
    if not found:
        known_names = listed(candidates or ["none"], 30)
        raise MaterializeError(f"no row has the metric {name}", f"the metrics are: {known_names}")
    return found


def headline(metrics: Sequence[str], columns: Columns) -> list[str]:
    """Return these metrics without those that a harness's group among them stands for."""
    covered = {member for metric in metrics for member in columns.members(metric)}
    return [metric for metric in metrics if metric not in covered]


def _metrics_named(name: str, columns: Columns) -> list[str]:
    """A metric's full name stands for it alone. Any other name stands for all that it matches, groups for members."""
    return [name] if name in columns.scores else headline(matching(name, columns.scores), columns)


def _direction_of(metric: str, columns: Columns) -> bool:
    """Return whether lower is better, for a metric that a pick depends on. Where that is in doubt, ask."""
    flags = f"--higher-is-better {metric} or --lower-is-better {metric}"
    is_lower = columns.is_lower(metric)
    if is_lower is None:
        raise MaterializeError(f"the direction of {metric} is unknown", f"pass {flags}")
    if columns.stated_direction(metric) is None and (unmatched := columns.unmatched_directions()):
        raise MaterializeError(
            f"a direction was given for {listed(unmatched)}, which matches no metric, and none for {metric}",
            f"check its spelling, or pass {flags}",
        )
    return is_lower


def resolve(name: str, columns: Columns) -> Goal:
    """Return the goal that one `--target` stands for. Several matches stand for their pooled samples."""
    found = _metrics_named(name, columns)
    directions = {_direction_of(metric, columns) for metric in found}
    if len(directions) > 1:
        raise MaterializeError(f"{name} matches {listed(found)}, whose directions differ", "name one of them in full")
    sizes = {metric: columns.typical(metric).n or 0 for metric in found}
    if not all(sizes.values()):
        sizes = dict.fromkeys(found, 1)
    total = sum(sizes.values())
    weights = {metric: size / total for metric, size in sizes.items()}
    return Goal(found[0] if len(found) == 1 else name, weights, directions.pop())


def resolve_guards(texts: Iterable[str], columns: Columns) -> list[Guard]:
    """Return each `--guard` with its tasks. They are not pooled, since a small one could then collapse unseen."""
    guards = []
    for guard in map(split_guard, texts):
        metrics = _metrics_named(guard.name, columns)
        tasks = tuple(Goal(metric, {metric: 1.0}, _direction_of(metric, columns)) for metric in metrics)
        guards.append(Guard(guard.name, guard.margin, tasks))
    return guards


def target_of(names: Sequence[str], columns: Columns) -> Goal:
    """Return the mean of the named goals. If their directions differ, those that should be low count negatively."""
    goals = [resolve(name, columns) for name in dict.fromkeys(names)]
    if len(goals) == 1:
        return goals[0]
    is_lower = all(goal.is_lower for goal in goals)
    weights: dict[str, float] = defaultdict(float)
    labels = []
    for goal in goals:
        sign = 1 if goal.is_lower == is_lower else -1
        labels.append(goal.name if sign > 0 else f"minus {goal.name}")
        for metric, weight in goal.weights.items():
            weights[metric] += sign * weight / len(goals)
    return Goal(f"the mean of {listed(labels)}", dict(weights), is_lower)
