"""One checkpoint to ship: the best on the target, among those that no guard excludes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.places import Place
from peft_materialize.evaluate.results.digits import distinct_format
from peft_materialize.evaluate.results.names import listed

from .columns import Columns
from .goals import Goal, Guard
from .guards import GuardResult, check_guard, failures_on_its_items
from .verdict import Verdict, judge

_GUARD_LINES = 6  # with more tasks than this, the rest are counted


@dataclass(frozen=True)
class Pick:
    """The checkpoint that the verdict names."""

    name: str
    checkpoint: Place
    beats_base: bool | None
    tied_with: list[str]
    excluded: list[GuardResult]  # the other checkpoints' failures
    guards: list[GuardResult]  # its own results
    scale: float | None = None
    command: str | None = None  # merges it as it was scored
    average: str | None = None  # the command that averages it with those that are tied

    def as_json(self) -> dict[str, Any]:
        """Return the pick as `--json` prints it."""
        return asdict(self) | {"checkpoint": str(self.checkpoint)}


@dataclass
class Decision:
    """The verdict on the target, with each checkpoint's results on the guards."""

    verdict: Verdict
    guards: dict[str, list[GuardResult]] = field(repr=False)  # for each checkpoint that has the target in full
    target: Goal = field(repr=False)
    guarded: list[Guard] = field(repr=False)
    failed_in_race: list[GuardResult] = field(repr=False)  # of the rows that a race dropped, on their own items

    @property
    def excluded(self) -> list[GuardResult]:
        """Every failure of a guard, by any checkpoint."""
        failed = [result for results in self.guards.values() for result in results if not result.passed]
        return [*failed, *self.failed_in_race]

    def is_excluded(self, name: str) -> bool:
        """Whether this checkpoint was scored in full, and failed a guard."""
        return not all(result.passed for result in self.guards.get(name, ()))

    @property
    def ranking(self) -> str:
        """The verdict on the target, as a sentence."""
        if self.verdict.best:
            return f"On {self.verdict.metric}, {self.verdict.summary}"
        if self.excluded:
            return "A guard excluded every checkpoint."
        return f"No trained checkpoint has a score on {self.verdict.metric}."

    def guard_lines(self) -> list[str]:
        """Return a line for each of the best checkpoint's guards, and one for each guard that excluded others."""
        own = sorted(self.guards.get(self.verdict.best or "", ()), key=lambda result: result.result == "passed")
        lines = [result.sentence for result in own[:_GUARD_LINES]]
        if own[_GUARD_LINES:]:
            passed = sum(result.result == "passed" for result in own[_GUARD_LINES:])
            lines.append(f"{len(own) - _GUARD_LINES} more guarded tasks: {passed} passed, and none failed.")
        failures: dict[tuple[str, float | None], list[GuardResult]] = {}
        for result in self.excluded:
            failures.setdefault((result.metric, result.base_value), []).append(result)
        lines += [_exclusion_line(results) for results in list(failures.values())[:_GUARD_LINES]]
        if len(failures) > _GUARD_LINES:
            lines.append(f"Checkpoints failed {len(failures) - _GUARD_LINES} more guarded tasks, which --json lists.")
        return lines


def _exclusion_line(results: Sequence[GuardResult]) -> str:
    """Name the checkpoints that failed one task against one base."""
    first = results[0]
    if first.base_value is None:
        names = listed([result.name for result in results])
        return f"guard {first.metric} excluded {names}: not compared with a base, for lack of a score."
    values = {result.name: result.value for result in results if result.value is not None}
    show = distinct_format([first.base_value, *values.values()])
    names = listed([f"{name} ({show(value)})" for name, value in values.items()])
    direction = "lower" if first.lower_is_better else "higher"
    return (
        f"guard {first.metric} excluded {names}, against the base's {show(first.base_value)} ({direction} is better)."
    )


def decide(
    target: Goal, guards: Sequence[Guard], columns: Columns, base_of: Mapping[str, str | None], entrants: int = 0
) -> Decision:
    """Check each checkpoint's guards, and judge the target among those that failed none."""
    column = target.column(columns)
    results = {}
    excluded = set()
    failed_in_race = []
    for name, base in base_of.items():
        if name in column.rows:
            results[name] = [result for guard in guards for result in check_guard(guard, columns, name, base)]
            if not all(result.passed for result in results[name]):
                excluded.add(name)
        else:
            failed_in_race += [
                result for guard in guards for result in failures_on_its_items(guard, columns, name, base)
            ]
    excluded.update(result.name for result in failed_in_race)
    return Decision(judge(column, base_of, entrants, excluded=excluded), results, target, list(guards), failed_in_race)


def guard_doubts(results: Sequence[GuardResult]) -> Iterator[Finding]:
    """Yield a finding for the inconclusive guards of the checkpoint that is to be shipped."""
    inconclusive = [result for result in results if result.result == "inconclusive"]
    untested = [result.metric for result in inconclusive if result.largest_drop is None]
    if untested:
        yield finding("guard-untested", f"the noise of {listed(untested)} is unknown")
    tested = [result for result in inconclusive if result.largest_drop is not None]
    if tested:
        widest = max(tested, key=lambda result: result.items_to_settle or 0)
        message = f"{widest.name}: {listed([result.metric for result in tested])} had too few items to rule out a drop"
        message += " over the margin"
        if len(tested) == 1:
            message += f" of {widest.margin:.3g}"
        if widest.items_to_settle:
            message += f". About {widest.items_to_settle:,} more in {widest.metric} would settle it"
        yield finding("guard-inconclusive", message)
