"""For one metric: which checkpoint is best, which are tied with it, and how each stands against the base.

The best was picked after looking at all of them, so each claim allows for that. docs/verdicts.md gives the method.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from peft_materialize.evaluate.results.digits import distinct_format, with_error
from peft_materialize.evaluate.results.names import listed

from .columns import Column, Measurement
from .multiplicity import effective_tests, largest_deficits
from .significance import LEVEL, Difference, are_paired, difference

Standing = Literal["better", "worse", "tied"]
_RACE_LOOKS = 3  # a race has up to this many chances to drop a row on a bad stretch of items
_LEADERS = 32  # the truly best row is taken to be among this many of the highest scores
_MISS_RATE = 0.2  # a count of items that would settle a tie is enough in all but this share of cases


@dataclass
class Verdict:
    """What the data say about one metric, or about the target."""

    metric: str
    lower_is_better: bool | None  # None: the direction is unknown, so there is no best
    rows: dict[str, Measurement] = field(repr=False)  # the bases' too
    best: str | None = None
    base: str | None = None  # the one that the best is compared with
    tied_with: list[str] = field(default_factory=list)  # also the rows that a race dropped and did not rule out
    untested: list[str] = field(default_factory=list)  # those of `tied_with` whose noise is unknown
    unpaired: list[str] = field(default_factory=list)  # those that had other samples than the best, or none
    unscored: list[str] = field(default_factory=list)  # the table's rows that should have this score, and lack it
    not_compared: list[str] = field(default_factory=list)  # checkpoints that are excluded, or have no score here
    told_apart: int = 0  # the number of checkpoints that are shown to be behind the best
    paired: bool = False
    vs_base: dict[str, Standing] = field(default_factory=dict)  # of each checkpoint that can be tested
    gains: dict[str, Difference] = field(default_factory=dict, repr=False)  # the same ones, minus their base
    leads: dict[str, Difference] = field(default_factory=dict, repr=False)  # the best, minus each rival
    behind_at_most: dict[str, float] = field(default_factory=dict)  # how far each may truly be behind the best, at 95%
    worse_on: list[str] = field(default_factory=list)  # other metrics, on which the best is worse than the base

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return -1 if self.lower_is_better else 1

    @property
    def direction(self) -> str:
        """The direction in words."""
        return "lower is better" if self.lower_is_better else "higher is better"

    @property
    def beats_base(self) -> bool | None:
        """Whether the best is shown to beat its base. None if there is no base, or the noise is unknown."""
        return self.vs_base[self.best] == "better" if self.best in self.vs_base else None

    @property
    def ties(self) -> list[str]:
        """The rows that were scored in full, were tested against the best, and cannot be told from it."""
        return [name for name in self.tied_with if name in self.rows and name not in self.untested]

    def items_to_settle(self, name: str) -> int | None:
        """Return about how many more items would show the best ahead of this tied row, if its lead is real."""
        if name not in self.tied_with or name not in self.leads:
            return None
        test = self.leads[name]
        against = -self.sign

        def is_settled(growth: float) -> bool:
            needed_lead = test.reach(against, LEVEL / 2, growth) + test.reach(against, _MISS_RATE, growth)
            return needed_lead < self.sign * test.lead

        return test.more_questions(is_settled)

    def as_json(self) -> dict[str, Any]:
        """Return the verdict as `--json` prints it."""
        rows = [
            {
                "name": name,
                "value": row.value,
                "stderr": row.stderr,
                "n": row.n,
                "vs_base": self.vs_base.get(name),
                "behind_at_most": self.behind_at_most.get(name),
                "items_to_settle": self.items_to_settle(name),
            }
            for name, row in self.rows.items()
        ]
        shown = ("best", "tied_with", "beats_base", "worse_on", "paired", "lower_is_better")
        return {name: getattr(self, name) for name in shown} | {"summary": self.summary, "rows": rows}

    def standing(self, name: str) -> str:
        """Return "best", "tied" or nothing, for a table."""
        if name == self.best:
            return "best"
        return "tied" if name in self.tied_with and name not in self.untested else ""

    def tie_note(self, name: str) -> str:
        """Say how far behind a tied row may be, and what would settle it. Other rows get no note."""
        if self.standing(name) != "tied" or name not in self.behind_at_most:
            return ""
        note = f"up to {self.behind_at_most[name]:.2g} behind"
        items = self.items_to_settle(name)
        if items:
            return f"{note}; about {items:,} more items would settle it"
        return f"{note}; no lead to settle" if self.leads[name].questions else note

    @functools.cached_property
    def show(self) -> Callable[[float], str]:
        """Formats a value with enough digits to tell the rows apart."""
        return distinct_format(row.value for row in self.rows.values())

    def score_of(self, name: str) -> str:
        """Return a row's score with its standard error, as text."""
        return with_error(self.show(self.rows[name].value), self.rows[name].stderr)

    @property
    def summary(self) -> str:
        """The verdict in a few sentences."""
        sentences = [self._ranking()]
        if self.worse_on:
            sentences.append(f"But it is worse than the base on {listed(self.worse_on, 12)}.")
        dropped = [name for name in self.tied_with if name not in self.rows]
        if dropped:
            sentences.append(f"The race dropped {listed(dropped)}, which may be as good.")
        if self.unscored:
            sentences.append(f"There is no score for {listed(self.unscored)}.")
        return " ".join(sentences)

    @property
    def _has_excluded(self) -> bool:
        return any(name in self.rows for name in self.not_compared)

    def _ranking(self) -> str:
        if self.lower_is_better is None:
            return (
                "No best is named, because the direction is unknown. "
                f"Pass --higher-is-better {self.metric} or --lower-is-better {self.metric}."
            )
        if self.best is None:
            return "A guard excluded every checkpoint." if self._has_excluded else "Only the base has a score."
        score = f"{self.score_of(self.best)}; {self.direction}"
        was_tested = self.ties or self.told_apart or self.beats_base is not None
        if not was_tested and self.rows[self.best].stderr is None:
            if len(self.rows) > 1 and len({row.value for row in self.rows.values()}) == 1:
                return f"Every row has the same score ({self.score_of(self.best)})."
            against = f", against {self.score_of(self.base)} for the base" if self.base else ""
            return f"{self.best} scores best ({score}){against}, but the noise is unknown, so that may be chance."
        among = " of those that no guard excluded" if self._has_excluded else ""
        text = ", ".join([f"{self.best} is best{among} ({score})", *self._against_rivals()])
        return f"{text}.{self._against_base()}"

    def _against_rivals(self) -> list[str]:
        clauses = []
        if self.ties:
            clauses.append(f"tied with {listed(self.ties)}")
        elif self.told_apart and not self.tied_with and not self.not_compared:
            clauses.append("ahead of every other checkpoint")
        elif self.told_apart and not self.untested:
            clauses.append(f"ahead of {self.told_apart} other{'s' if self.told_apart > 1 else ''}")
        if self.untested:
            clauses.append(f"untested against {listed(self.untested)}, where the noise is unknown")
        return clauses

    def _against_base(self) -> str:
        if self.base is None:
            return ""
        base = f"the base ({self.score_of(self.base)})"
        if self.best not in self.vs_base:
            return f" Whether it beats {base} cannot be said, since the noise is unknown."
        verbs = {"better": "beats", "worse": "is worse than", "tied": "cannot be told from"}
        return f" It {verbs[self.vs_base[self.best]]} {base}."


def judge(
    column: Column,
    base_of: Mapping[str, str | None],
    entrants: int = 0,
    metrics: int = 1,
    excluded: Collection[str] = (),
) -> Verdict:
    """Rank the checkpoints on one metric, and test the best against its rivals and each one against its base.

    Args:
        column: the metric.
        base_of: each competing checkpoint, with the row of its base.
        entrants: the number of checkpoints that might have won, if that is more than `column` has.
        metrics: the number of metrics on which a win over the base might be claimed.
        excluded: the checkpoints that failed a guard. They are compared with the base, and cannot be best or tied.
    """
    verdict = Verdict(column.name, column.is_lower, column.rows)
    if column.is_lower is None:
        return verdict
    measured = [name for name in base_of if name in column.rows or name in column.partial]
    candidates = [name for name in measured if name not in excluded]
    verdict.not_compared = [name for name in base_of if name not in candidates]
    unseen = max(0, entrants - len(measured))
    _compare_with_bases(verdict, base_of, len(measured) + unseen, metrics)
    ranked = column.ranked(candidates)
    if not ranked:
        return verdict
    best = verdict.best = ranked[0]
    _compare_with_best(verdict, column, [name for name in candidates if name != best], unseen)
    _bound_deficits(verdict, ranked, len(candidates) + unseen)
    tests = {name: verdict.leads.get(name) for name in candidates if name in column.rows and name != best}
    base = base_of[best]
    if base is not None and base in column.rows:
        verdict.base = base
        tests[base] = verdict.gains.get(best)
    verdict.unpaired = [name for name, test in tests.items() if not (test and test.paired)]
    verdict.paired = bool(tests) and not verdict.unpaired
    return verdict


def _compare_with_bases(verdict: Verdict, base_of: Mapping[str, str | None], entrants: int, metrics: int) -> None:
    """Fill in `gains` and `vs_base`.

    "Better" is a one-sided test, corrected by the max-t method. "Worse" is two-sided, with Bonferroni's correction.
    """
    rows = verdict.rows
    level = LEVEL / metrics
    pairs = {name: (rows[name], rows[base]) for name, base in base_of.items() if name in rows and base and base in rows}
    for name, (row, base_row) in pairs.items():
        gain = difference(row, base_row)
        if gain:
            verdict.gains[name] = gain
    p_values = {name: gain.p_of_win(verdict.sign) for name, gain in verdict.gains.items()}
    tests: float = entrants
    if any(level / entrants < p <= level for p in p_values.values()):  # otherwise the simulation changes nothing
        tests = effective_tests(list(pairs.values()), level) + entrants - len(pairs)
    for name, gain in verdict.gains.items():
        row, base_row = pairs[name]
        if row.diverged > base_row.diverged or gain.p_of_lead(-verdict.sign) <= level / 2 / entrants:
            verdict.vs_base[name] = "worse"
        elif p_values[name] <= level / tests:
            verdict.vs_base[name] = "better"
        else:
            verdict.vs_base[name] = "tied"


def _compare_with_best(verdict: Verdict, column: Column, rivals: Sequence[str], unseen: int) -> None:
    """Fill in `leads` and the ties.

    The best is the sole winner if it beats every rival in a two-sided test. That needs no correction, since a false
    claim must get past the truly best rival. Otherwise a rival is ruled out only by a test that is corrected for all
    pairs of checkpoints, since of many equal ones, the luckiest and the unluckiest lie far apart.
    """
    assert verdict.best
    best = column.rows[verdict.best]
    count = 1 + len(rivals) + unseen
    corrected_level = LEVEL / max(1, count * (count - 1) / 2)
    p_values = {}
    for name in rivals:
        row = column.rows.get(name) or column.partial[name]
        lead = difference(best, row) if name in column.rows or are_paired(best, row) else None
        if lead:
            verdict.leads[name] = lead
        if row.diverged > best.diverged:
            p_values[name] = 0.0
        elif lead:
            p_values[name] = 2 * lead.p_of_win(column.sign)
    undecided = []
    for name in rivals:
        level = corrected_level if name in column.rows else corrected_level / _RACE_LOOKS
        if p_values.get(name, 1) > level:
            undecided.append(name)
    is_sole_winner = not unseen and all(name in column.rows and p_values.get(name, 1) <= LEVEL for name in undecided)
    verdict.tied_with = [] if is_sole_winner else undecided
    verdict.untested = [name for name in verdict.tied_with if name not in p_values]
    verdict.told_apart = len(rivals) - len(verdict.tied_with)


def _bound_deficits(verdict: Verdict, ranked: Sequence[str], entrants: int) -> None:
    """Fill in `behind_at_most`. The bounds hold for all rows at once, whichever row is truly the best."""
    rows = verdict.rows
    sign = verdict.sign
    best = ranked[0]
    level = LEVEL / max(1, entrants - 1)
    bounds = {name: lead.at_most(sign, level) for name, lead in verdict.leads.items()}
    if not verdict.untested:
        of_ties = [verdict.leads[name].at_most(-sign, level) for name in verdict.tied_with]
        bounds[best] = max(of_ties, default=0.0)
    paired = [name for name in ranked if are_paired(rows[name], rows[best])]
    leaders = [rows[name] for name in paired if name == best or name in verdict.tied_with][:_LEADERS]
    if len(leaders) > 1:
        deficits = largest_deficits([rows[name] for name in paired], leaders, sign, level)
        for name, deficit in zip(paired, deficits.tolist(), strict=True):
            if name in bounds:
                bounds[name] = max(bounds[name], deficit)
    for name, bound in bounds.items():
        if name not in rows or not rows[name].diverged:
            verdict.behind_at_most[name] = max(0.0, bound)


def find_regressions(verdicts: Sequence[Verdict], target: Verdict | None = None) -> None:
    """Mark where the pick, or without one each metric's best, is worse than the base.

    These few rows are the ones that may be shipped, so they get a test of their own: one-sided, and corrected for
    their number and that of the metrics.
    """
    leading = [target] if target and target.best else verdicts
    watched = {verdict.best for verdict in leading if verdict.best}
    for verdict in verdicts if len(verdicts) > 1 else ():
        for name in watched & verdict.gains.keys():
            if verdict.gains[name].p_of_lead(-verdict.sign) * len(watched) * (len(verdicts) - 1) <= LEVEL:
                verdict.vs_base[name] = "worse"
    worse_on: dict[str, list[str]] = {}
    for verdict in verdicts:
        for name, standing in verdict.vs_base.items():
            if standing == "worse":
                worse_on.setdefault(name, []).append(verdict.metric)
    for verdict in [*verdicts, *leading]:
        verdict.worse_on = [metric for metric in worse_on.get(verdict.best or "", ()) if metric != verdict.metric]
