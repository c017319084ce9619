"""Whether a checkpoint has lost too much against its base on a guard."""

from dataclasses import dataclass
from typing import Literal

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.results.digits import distinct_format

from .columns import Column, Columns
from .goals import Guard
from .significance import LEVEL, difference

Result = Literal["passed", "inconclusive", "failed"]
_DEFAULT_MARGIN = 0.05  # of a share's whole range, or else of the base's score
_ROUNDING = 1e-12


@dataclass(frozen=True)
class GuardResult:
    """How one checkpoint stands on one task of a guard. A drop is positive if it is worse than the base."""

    name: str  # the checkpoint's
    metric: str
    result: Result
    passed: bool  # false only if it failed, so an inconclusive one competes
    lower_is_better: bool
    drop: float | None = None  # None: it or its base has no score there
    largest_drop: float | None = None  # that the data still allow, at 95%. None: the noise is unknown
    margin: float | None = None
    value: float | None = None
    base_value: float | None = None
    items_to_settle: int | None = None  # about how many more would settle an inconclusive one

    @property
    def sentence(self) -> str:
        """The result with both scores, the direction and the reason."""
        if self.drop is None or self.value is None or self.base_value is None:
            return f"guard {self.metric}: failed, since it or its base has no score there."
        show = distinct_format([self.value, self.base_value])
        direction = "lower" if self.lower_is_better else "higher"
        scores = f"{show(self.value)} against the base's {show(self.base_value)} ({direction} is better)"
        return f"guard {self.metric}: {self.result}, {scores}. {self.reason}"

    @property
    def reason(self) -> str:
        """Why it has this result, as a sentence."""
        assert self.drop is not None and self.margin is not None
        margin = f"the margin of {self.margin:.3g}"
        if self.result == "failed" and self.drop > self.margin + _ROUNDING:
            return f"The drop of {self.drop:.3g} is over {margin}."
        if self.result == "failed" and self.drop > 0:
            return "The drop is small, but more than chance."
        if self.result == "failed":
            return "A sample is infinitely bad."
        if self.largest_drop is None:
            return f"That is within {margin}, but its noise is unknown."
        if self.result == "passed":
            return f"The data rule out a drop over {margin}."
        seen = "It shows no drop"
        if self.drop > _ROUNDING:
            seen = f"The drop of {self.drop:.3g} is within the margin"
        more = f": about {self.items_to_settle:,} more would settle it" if self.items_to_settle else ""
        return f"{seen}, but there are too few items to rule out one over {self.margin:.3g}{more}."


def margin_of(guard: Guard, metric: str, columns: Columns, base: str) -> float:
    """Return the margin that was given, or else 5 points of a share, or else 5% of the size of the base's score."""
    if guard.margin is not None:
        return guard.margin
    size = columns.share_scale(metric) or abs(columns[metric].rows[base].value)
    if not size:
        raise MaterializeError(
            f"the base scores 0 on the guard {metric}, so it has no default margin",
            f"give one, as in --guard {guard.name}=0.01",
        )
    return _DEFAULT_MARGIN * size


def check_guard(guard: Guard, columns: Columns, name: str, base: str | None) -> list[GuardResult]:
    """Return the checkpoint's result on each of the guard's tasks."""
    results = []
    for task in guard.tasks:
        column = columns[task.name]
        if base is None or base not in column.rows or name not in column.rows:
            results.append(GuardResult(name, task.name, "failed", False, task.is_lower))
        else:
            results.append(_check_task(guard, column, margin_of(guard, task.name, columns, base), name, base))
    return results


def failures_on_its_items(guard: Guard, columns: Columns, name: str, base: str | None) -> list[GuardResult]:
    """Return the tasks that a row which a race dropped has failed, on the items that it was scored on."""
    results = []
    for task in guard.tasks:
        column = columns[task.name]
        if base is not None and base in column.rows and (name in column.rows or name in column.partial):
            results.append(_check_task(guard, column, margin_of(guard, task.name, columns, base), name, base))
    return [result for result in results if not result.passed]


def _check_task(guard: Guard, column: Column, margin: float, name: str, base: str) -> GuardResult:
    ours = column.rows.get(name) or column.partial[name]
    theirs = column.rows[base]
    worse = -column.sign
    test = difference(ours, theirs)
    lead = test.lead if test else ours.adjusted - theirs.adjusted
    drop = worse * lead + 0.0  # which turns -0.0 into 0.0
    largest_drop = max(0.0, test.at_most(worse)) if test else None
    is_shown_worse = test is not None and test.p_of_lead(worse) <= LEVEL / len(guard.tasks)
    items = None
    result: Result = "passed"
    if drop > margin + _ROUNDING or ours.diverged > theirs.diverged or (guard.margin is None and is_shown_worse):
        result = "failed"
    elif test and test.at_most(worse) > margin + _ROUNDING:
        result = "inconclusive"
        items = test.more_questions(lambda growth: drop + test.reach(worse, LEVEL, growth) <= margin)
    elif not test and guard.margin is None:  # with no measure of noise, a margin of the user's own settles it
        result = "inconclusive"
    return GuardResult(
        name,
        column.name,
        result,
        passed=result != "failed",
        lower_is_better=bool(column.is_lower),
        drop=drop,
        largest_drop=largest_drop,
        margin=margin,
        value=ours.value,
        base_value=theirs.value,
        items_to_settle=items,
    )
