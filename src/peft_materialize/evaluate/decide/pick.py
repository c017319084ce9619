"""One checkpoint to ship: the best on the target, among those that pass the guards."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from peft_materialize.common.options.places import Place
from peft_materialize.evaluate.results.names import listed

from .columns import Column
from .significance import LEVEL, difference
from .verdict import Verdict, judge


@dataclass(frozen=True)
class GuardResult:
    """How one checkpoint stands on one guard. A drop is positive if it is worse than the base."""

    name: str
    metric: str
    passed: bool
    drop: float | None  # None: it or its base has no score there
    largest_drop: float | None  # that the data still allow, at 95%. None: the noise is unknown


@dataclass(frozen=True)
class Pick:
    name: str
    checkpoint: Place
    beats_base: bool | None
    tied_with: list[str]
    excluded: list[GuardResult]
    guards: list[GuardResult]  # its own
    scale: float | None = None
    command: str | None = None  # that merges it as it was scored
    average: str | None = None  # the command that averages it with those that are tied

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"checkpoint": str(self.checkpoint)}


def check_guard(column: Column, margin: float | None, name: str, base: str | None) -> GuardResult:
    if name not in column.rows or base not in column.rows:
        return GuardResult(name, column.name, False, None, None)
    ours, theirs = column.rows[name], column.rows[base]
    test = difference(ours, theirs)
    drop = -column.sign * (test.lead if test else ours.adjusted - theirs.adjusted) + 0.0
    may_be_chance = margin is None and test is not None and test.p / 2 > LEVEL
    passed = may_be_chance or drop <= (margin or 0) + 1e-12
    largest = max(0.0, test.high if column.is_lower else -test.low) if test else None
    return GuardResult(name, column.name, passed and ours.diverged <= theirs.diverged, drop, largest)


@dataclass
class Decision:
    verdict: Verdict  # on the target, among those that passed
    guards: dict[str, list[GuardResult]] = field(repr=False)  # by checkpoint

    @property
    def excluded(self) -> list[GuardResult]:
        return [result for results in self.guards.values() for result in results if not result.passed]

    @property
    def summary(self) -> str:
        failing: dict[str, list[str]] = {}
        for result in self.excluded:
            cause = "not compared with a base" if result.drop is None else "worse than the base"
            failing.setdefault(f"{cause} on {result.metric}", []).append(result.name)
        exclusions = [f"Excluded as {cause}: {listed(names)}." for cause, names in failing.items()]
        if not (best := self.verdict.best):
            return " ".join(
                ["No checkpoint qualifies.", *(exclusions or [f"None has a score on {self.verdict.metric}."])]
            )
        allowed = [
            f"On {one.metric}, the data allow a drop from the base of up to {one.largest_drop:.2g}."
            if one.largest_drop
            else f"On {one.metric}, {'its noise is unknown' if one.largest_drop is None else 'the data allow no drop'}."
            for one in self.guards[best]
        ]
        return " ".join([f"On {self.verdict.metric}, {self.verdict.summary}", *allowed, *exclusions])


def decide(
    target: Column, guards: Sequence[tuple[Column, float | None]], base_of: Mapping[str, str | None], entrants: int
) -> Decision:
    results = {
        name: [check_guard(column, margin, name, base) for column, margin in guards]
        for name, base in base_of.items()
        if name in target.rows
    }
    passed = {name: base_of[name] for name, own in results.items() if all(result.passed for result in own)}
    return Decision(judge(target, passed, max(entrants, len(results))), results)
