"""For one metric: which checkpoint is best, which are tied with it, and whether it beats the base."""

from dataclasses import dataclass, field
from typing import Any

from ..results.digits import distinct_format, with_error
from .significance import Measurement, difference_test, mismatch

LEVEL = 0.05
_NAMED = 6


@dataclass
class Verdict:
    metric: str
    lower_is_better: bool | None  # None: nobody has said, so there is no best
    rows: dict[str, Measurement]  # the bases' too
    best: str | None = None
    base: str | None = None  # the one that the best is compared with
    tied_with: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # those of `tied_with` whose noise is unknown
    unscored: list[str] = field(default_factory=list)  # the table's other rows
    told_apart: int = 0
    beats_base: bool | None = None
    worse_than_base: bool = False
    paired: bool = False
    warnings: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        rows = [{"name": name, "value": row.value, "stderr": row.stderr, "n": row.n} for name, row in self.rows.items()]
        shown = ("best", "tied_with", "beats_base", "paired", "lower_is_better")
        return {name: getattr(self, name) for name in shown} | {"summary": self.sentence(), "rows": rows}

    def standing(self, name: str) -> str:
        return "best" if name == self.best else "tied" if name in self.tied_with and name not in self.untested else ""

    def sentence(self) -> str:
        parts = [self._ranking()]
        if self.best and (ours := self.rows[self.best].samples):
            others = [name for name, row in self.rows.items() if row.samples and mismatch(ours, row.samples)]
            parts += [f"It was scored on other samples than {_listed(others)}."] if others else []
        return " ".join([*parts, f"There is no score for {_listed(self.unscored)}."] if self.unscored else parts)

    def _ranking(self) -> str:
        if self.lower_is_better is None:
            return (
                "No best is named, because the direction is unknown. "
                f"Pass --higher-is-better {self.metric} or --lower-is-better {self.metric}."
            )
        if self.best is None:
            return "Only the base has a score."
        show = distinct_format(row.value for row in self.rows.values())
        scores = {name: with_error(show(row.value), row.stderr) for name, row in self.rows.items()}
        tied = [name for name in self.tied_with if name not in self.untested]
        side, base = "lower" if self.lower_is_better else "higher", f"the base ({scores.get(self.base or '')})"
        if not (tied or self.told_apart or self.beats_base is not None) and self.rows[self.best].stderr is None:
            if len(self.rows) > 1 and len({row.value for row in self.rows.values()}) == 1:
                return f"Every row has the same score ({scores[self.best]})."
            against = f", against {scores[self.base]} for the base" if self.base else ""
            return (
                f"{self.best} scores best ({scores[self.best]}; {side} is better){against}, "
                "but the noise is unknown, so that may be chance."
            )
        clauses = [f"tied with {_listed(tied)}"] if tied else []
        if self.told_apart and not self.tied_with:
            clauses.append("ahead of every other checkpoint")
        if self.untested:
            clauses.append(f"untested against {_listed(self.untested)}, where the noise is unknown")
        text = ", ".join([f"{self.best} is best ({scores[self.best]}; {side} is better)", *clauses])
        if self.base is None:
            return f"{text}."
        if self.beats_base is None:
            return f"{text}. Whether it beats {base} cannot be said, since the noise is unknown."
        outcome = "beats" if self.beats_base else "is worse than" if self.worse_than_base else "cannot be told from"
        return f"{text}. It {outcome} {base}."


def _listed(names: list[str]) -> str:
    *first, last = names if len(names) <= _NAMED else [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last


def judge(metric: str, lower: bool | None, rows: dict[str, Measurement], base_of: dict[str, str | None]) -> Verdict:
    """`base_of` has each checkpoint among the rows, with the row of its base.

    The best was picked after looking, so each p-value is corrected (Bonferroni) for every comparison that might have
    been made in its place: k against the base, and k(k-1)/2 between checkpoints.
    """
    verdict = Verdict(metric, lower, rows)
    if lower is None or not base_of:
        return verdict
    sign, count = -1 if lower else 1, len(base_of)
    best = verdict.best = max(base_of, key=lambda name: sign * rows[name].unrounded)
    verdict.base = base_of[best]
    others = [name for name in (*base_of, verdict.base) if name is not None and name != best]
    tests = {name: difference_test(rows[best], rows[name]) for name in others}
    for name, test in tests.items():
        if name != verdict.base:
            if test and test.p * count * (count - 1) / 2 <= LEVEL:
                verdict.told_apart += 1
            else:
                verdict.tied_with.append(name)
                verdict.untested += [] if test else [name]
        elif test:
            differs, lead = test.p * count <= LEVEL, sign * (rows[best].unrounded - rows[name].unrounded)
            verdict.beats_base, verdict.worse_than_base = differs and lead > 0, differs and lead < 0
    verdict.paired = bool(tests) and all(test and test.paired for test in tests.values())
    unpaired = [name for name, test in tests.items() if not (test and test.paired)]
    verdict.warnings = _pairing_warnings(verdict, best, unpaired)
    return verdict


def _pairing_warnings(verdict: Verdict, best: str, unpaired: list[str]) -> list[str]:
    reasons = {}
    for name in unpaired:
        ours, theirs = verdict.rows[best].samples, verdict.rows[name].samples
        if ours or theirs:
            reasons[name] = f"they have {mismatch(ours, theirs)}" if ours and theirs else "only one of them has samples"
    if not reasons:
        return []
    first, *rest = reasons
    more = f", and neither are {best} and {_listed(rest)}" if rest else ""
    return [f"{verdict.metric}: {best} and {first} are not compared in pairs, since {reasons[first]}{more}"]
