"""Chooses a race's rounds. For --race auto, it estimates the wall time of each plan from measured costs.

Each round costs every row in it a swap and a start of the harness, so fewer rounds may be faster.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from peft_materialize.evaluate.decide.race import MOST_ROUNDS, plan_rounds
from peft_materialize.evaluate.results.memory import Round
from peft_materialize.evaluate.results.outcome import Outcome, Timings
from peft_materialize.evaluate.results.scores import count_items

from .race import Course

# Only --race auto may plan so few. docs/verdicts.md says how much less often they find the best than four do.
_FEWEST_ROUNDS = 3
# More rounds pick a little better, so one is given up only to save this share of the time, and these seconds.
_WORTH_SHARE = 0.08
_WORTH_SECONDS = 10.0
# --race auto races only if that should take less than this share of a full sweep, since an estimate can be off.
_AUTO_SHARE = 0.8
_AUTO_SHARE_WITH_GUARDS = 0.6  # rows that come back for a turn are in no plan

Outcomes = Mapping[str | None, Outcome]  # one row's, by evaluation


@dataclass(frozen=True)
class Costs:
    """The seconds that each step of scoring a row takes."""

    model: float  # a merge or a swap
    start: Mapping[str | None, float]  # of each evaluation's command
    item: Mapping[str | None, float]


def _timings(outcome: Outcome) -> Timings:
    return outcome.timings or Timings(command=outcome.seconds or 0.0)


def measure_costs(course: Course, base: Outcomes, probe: Outcomes) -> Costs:
    """Work out the costs from the base's row, and from one checkpoint's first round, if `probe` has that."""
    start, item = {}, {}
    model = 0.0
    for name in course.evaluations:
        total = max(1, count_items(course.everything[name]))
        whole = _timings(base[name])
        start[name] = whole.harness_start or 0.0
        if name in probe:
            runs = len(probe[name].parts or ()) or 1
            short = _timings(probe[name])
            seconds, share = short.command / runs, (probe[name].items or total) / runs / total
            model += short.model / runs
            if short.harness_start is not None:  # a small round is also slow for its size, which counts as its start
                start[name] = max(seconds - share * (whole.command - start[name]), short.harness_start / runs)
            elif share < 1:  # seconds = start + share * (whole - start)
                start[name] = max(0.0, (seconds - share * whole.command) / (1 - share))
        start[name] = min(start[name], whole.command)
        item[name] = (whole.command - start[name]) / total
    return Costs(model, start, item)


def expected_seconds(course: Course, plan: Sequence[Round], costs: Costs, jobs: int) -> float:
    """Return the wall time that a plan's rounds should take."""
    seconds = 0.0
    done = dict.fromkeys(course.evaluations, 0)
    for stage in plan:
        items = course.everything if stage is plan[-1] else course.items(stage.items)
        of_row = costs.model
        for name, own in items.items():
            if count_items(own) > done[name] or not own:
                of_row += costs.start[name] + costs.item[name] * (count_items(own) - done[name])
            done[name] = count_items(own)
        seconds += math.ceil(stage.rows / jobs) * of_row
    return seconds


class Planner:
    """Chooses among the plans that score the same share of the items."""

    def __init__(self, course: Course, entrants: int, share: float, is_auto: bool, jobs: int) -> None:
        self._course = course
        self._is_auto = is_auto
        self._jobs = jobs
        total = len(course.order)
        fewest = _FEWEST_ROUNDS if is_auto else MOST_ROUNDS
        self.plans = [plan_rounds(entrants, total, share, most) for most in range(MOST_ROUNDS, fewest - 1, -1)]
        self.full = [Round(entrants, total)]

    @property
    def probe_items(self) -> int:
        """The size of a first round that serves every plan."""
        return max(plan[0].items for plan in self.plans)

    def seconds(self, plan: Sequence[Round], costs: Costs) -> float:
        """Return the wall time that a plan should take with this sweep's jobs."""
        return expected_seconds(self._course, plan, costs, self._jobs)

    def choose(self, costs: Costs) -> list[Round]:
        """Return the plan with the most rounds that are worth their time, or for --race auto perhaps the full sweep."""
        chosen = self.plans[0]
        for plan in self.plans[1:]:
            longer = self.seconds(chosen, costs)
            if longer - self.seconds(plan, costs) > max(_WORTH_SECONDS, _WORTH_SHARE * longer):
                chosen = plan
        limit = _AUTO_SHARE_WITH_GUARDS if self._course.guards else _AUTO_SHARE
        if self._is_auto and self.seconds(chosen, costs) >= limit * self.seconds(self.full, costs):
            return self.full
        return chosen

    def without_probe(self, base: Outcomes) -> list[Round] | None:
        """Return the plan, or None if a first round must be timed before it can be chosen."""
        if not self._is_auto:
            return self.plans[0]
        # The base's times leave out a swap and a slower start, which can only make a race worse.
        lowest_costs = measure_costs(self._course, base, {})
        return self.full if self.choose(lowest_costs) == self.full else None
