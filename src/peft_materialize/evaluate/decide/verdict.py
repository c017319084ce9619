"""For one metric: which checkpoint is best, which are tied with it, and how each stands against the base."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from peft_materialize.evaluate.results.digits import distinct_format, with_error
from peft_materialize.evaluate.results.names import listed

from .columns import Column, Measurement
from .significance import LEVEL, Difference, difference

Standing = Literal["better", "worse", "tied"]


@dataclass
class Verdict:
    metric: str
    lower_is_better: bool | None  # None: nobody has said, so there is no best
    rows: dict[str, Measurement] = field(repr=False)  # the bases' too
    best: str | None = None
    base: str | None = None  # the one that the best is compared with
    tied_with: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # those of `tied_with` whose noise is unknown
    unpaired: list[str] = field(default_factory=list)  # those that had other samples than the best, or none
    unscored: list[str] = field(default_factory=list)  # the table's other rows
    told_apart: int = 0
    paired: bool = False
    vs_base: dict[str, Standing] = field(default_factory=dict)  # of each checkpoint that can be tested
    gains: dict[str, Difference] = field(default_factory=dict, repr=False)  # the same ones, minus their base
    worse_on: list[str] = field(default_factory=list)  # other metrics, on which the best is worse than the base

    @property
    def beats_base(self) -> bool | None:
        return self.vs_base[self.best] == "better" if self.best in self.vs_base else None

    def as_json(self) -> dict[str, Any]:
        rows = [
            {"name": name, "value": row.value, "stderr": row.stderr, "n": row.n, "vs_base": self.vs_base.get(name)}
            for name, row in self.rows.items()
        ]
        shown = ("best", "tied_with", "beats_base", "worse_on", "paired", "lower_is_better")
        return {name: getattr(self, name) for name in shown} | {"summary": self.summary, "rows": rows}

    def standing(self, name: str) -> str:
        return "best" if name == self.best else "tied" if name in self.tied_with and name not in self.untested else ""

    @functools.cached_property
    def show(self) -> Callable[[float], str]:
        return distinct_format(row.value for row in self.rows.values())

    def score_of(self, name: str) -> str:
        return with_error(self.show(self.rows[name].value), self.rows[name].stderr)

    @property
    def summary(self) -> str:
        parts = [self._ranking()]
        if self.worse_on:
            parts.append(f"But it is worse than the base on {listed(self.worse_on)}.")
        return " ".join([*parts, f"There is no score for {listed(self.unscored)}."] if self.unscored else parts)

    def _ranking(self) -> str:
        if self.lower_is_better is None:
            return (
                "No best is named, because the direction is unknown. "
                f"Pass --higher-is-better {self.metric} or --lower-is-better {self.metric}."
            )
        if self.best is None:
            return "Only the base has a score."
        tied = [name for name in self.tied_with if name not in self.untested]
        score = f"{self.score_of(self.best)}; {'lower' if self.lower_is_better else 'higher'} is better"
        if not (tied or self.told_apart or self.beats_base is not None) and self.rows[self.best].stderr is None:
            if len(self.rows) > 1 and len({row.value for row in self.rows.values()}) == 1:
                return f"Every row has the same score ({self.score_of(self.best)})."
            against = f", against {self.score_of(self.base)} for the base" if self.base else ""
            return f"{self.best} scores best ({score}){against}, but the noise is unknown, so that may be chance."
        clauses = [f"tied with {listed(tied)}"] if tied else []
        if self.told_apart and not self.tied_with:
            clauses.append("ahead of every other checkpoint")
        if self.untested:
            clauses.append(f"untested against {listed(self.untested)}, where the noise is unknown")
        text = ", ".join([f"{self.best} is best ({score})", *clauses])
        if self.base is None:
            return f"{text}."
        base = f"the base ({self.score_of(self.base)})"
        if self.beats_base is None:
            return f"{text}. Whether it beats {base} cannot be said, since the noise is unknown."
        outcome = {"better": "beats", "worse": "is worse than", "tied": "cannot be told from"}[self.vs_base[self.best]]
        return f"{text}. It {outcome} {base}."


def judge(column: Column, base_of: Mapping[str, str | None], entrants: int = 0, metrics: int = 1) -> Verdict:
    """`base_of` has each competing checkpoint, with the row of its base.

    The best was picked after looking, so each p-value is corrected (Bonferroni) for every comparison that might have
    been made in its place: k against the base for each of the `metrics`, and k(k-1)/2 between checkpoints. k counts
    all `entrants`, also those that a race dropped or a guard excluded, so that no way of choosing raises the error.
    """
    verdict, rows = Verdict(column.name, column.is_lower, column.rows), column.rows
    if column.is_lower is None or not (ranked := column.ranked(base_of)):
        return verdict
    best = verdict.best = ranked[0]
    count = max(entrants, len(ranked))
    verdict.base = base_of[best] if base_of[best] in rows else None
    tests = {name: difference(rows[best], rows[name]) for name in base_of if name in rows and name != best}
    for name, test in tests.items():
        if rows[name].diverged > rows[best].diverged or (test and test.p * count * (count - 1) / 2 <= LEVEL):
            verdict.told_apart += 1
        else:
            verdict.tied_with.append(name)
            verdict.untested += [] if test else [name]
    for name in ranked:
        if (base := base_of[name]) in rows and (gain := difference(rows[name], rows[base])):
            verdict.gains[name] = gain
            differs = gain.p * count * metrics <= LEVEL
            verdict.vs_base[name] = "tied" if not differs else "better" if column.sign * gain.lead > 0 else "worse"
            if rows[name].diverged > rows[base].diverged:
                verdict.vs_base[name] = "worse"
    if verdict.base:
        tests[verdict.base] = verdict.gains.get(best)
    verdict.unpaired = [name for name, test in tests.items() if not (test and test.paired)]
    verdict.paired = bool(tests) and not verdict.unpaired
    return verdict


def find_regressions(verdicts: Sequence[Verdict], target: Verdict | None = None) -> None:
    """Mark where a metric's best, or the `target`'s, is worse than the base.

    These few rows are the ones that may be shipped, so they get a test of their own: one-sided, and corrected for
    their number and that of the metrics.
    """
    leading = [*verdicts, target] if target else verdicts
    watched = {verdict.best for verdict in leading if verdict.best}
    for verdict in verdicts if len(verdicts) > 1 else ():
        for name in watched & verdict.gains.keys():
            gain, sign = verdict.gains[name], -1 if verdict.lower_is_better else 1
            if sign * gain.lead < 0 and gain.p / 2 * len(watched) * (len(verdicts) - 1) <= LEVEL:
                verdict.vs_base[name] = "worse"
    worse = {name: [one.metric for one in verdicts if one.vs_base.get(name) == "worse"] for name in watched}
    for verdict in leading:
        verdict.worse_on = [metric for metric in worse.get(verdict.best or "", ()) if metric != verdict.metric]
