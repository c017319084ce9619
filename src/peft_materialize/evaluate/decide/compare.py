"""`compare`: the verdicts on the rows of one or more results folders, and the pick."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.findings import Finding, Policy, finding
from peft_materialize.common.locations.locate import exists
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import Several, parse_text
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.results.names import listed, short_names
from peft_materialize.evaluate.results.outcome import Outcome
from peft_materialize.evaluate.results.rows import Row, read_rows
from peft_materialize.evaluate.results.scores import is_about_noise

from .columns import Column, Columns
from .commands import average_command, merge_command
from .comparable import is_base_of, mixtures, was_saved_again
from .comparison import Comparison
from .goals import WhatToPick, headline, matching, resolve, split_guard, target_of
from .pick import Decision, Pick, decide
from .verdict import Verdict, find_regressions, judge

_AVERAGED = 8


@dataclass(frozen=True)
class WhatToCompare(WhatToPick):
    metric: tuple[str, ...] = option((), Several(parse_text), "only this metric; repeat it for several", "NAME")


def _rows(folders: Sequence[Path], policy: Policy) -> list[Row]:
    labels, rows = short_names(folders), []
    for results, label in labels.items():
        if not (own := read_rows(results, policy, label if len(labels) > 1 else None)):
            state = "holds no sweep's results" if results.is_dir() else "is not a folder"
            raise MaterializeError(f"{results} {state}", "pass a sweep's --results")
        rows += own
    for one in (one for row in rows if not row.is_base for one in row.current):
        if one.outcome.status == "ok" and was_saved_again(one.outcome, one.folder):
            changed = finding("checkpoint-changed", f"{one.outcome.path} was saved again, with other weights")
            one.outcome = one.outcome.with_findings([changed]).judged(policy)
    return rows


def _competitors(rows: Sequence[Row], outcomes: Mapping[str, Outcome]) -> list[Row]:
    """The checkpoints, each once. Adding a run or --scales to a sweep renames its rows, and the old ones stay."""
    by_model = {}
    for row in sorted(
        (row for row in rows if row.current and not row.is_base), key=lambda row: outcomes[row.name].started
    ):
        outcome = outcomes[row.name]
        by_model[row.results, outcome.path, outcome.model_id or row.name, *sorted(row.scores())] = row.name
    names = set(by_model.values())
    return [row for row in rows if row.name in names]


def _row_findings(rows: Sequence[Row], policy: Policy) -> Iterator[tuple[str, Finding]]:
    for row in rows:
        for one in row.evaluations:
            outcome, subject = one.outcome, f"its {one.outcome.evaluation}" if one.outcome.evaluation else "it"
            if one.why_outdated:
                yield row.name, finding("row-outdated", f"{subject} does not compete, since {one.why_outdated}")
                continue
            yield from ((row.name, found) for found in policy.judge(outcome.findings))
            if outcome.status not in ("ok", "dropped") and not any(map(policy.refuses, outcome.findings)):
                unscored = finding("row-unscored", f"{subject} has no score: its status is {outcome.status}")
                yield row.name, policy.judge([unscored])[0]


def _table_findings(verdicts: Sequence[Verdict]) -> Iterator[Finding]:
    """Of each kind, the first metric that shows it."""
    for verdict in verdicts:
        if lacking := {name: row.missing for name, row in verdict.rows.items() if row.missing}:
            said = (
                f"{verdict.metric}: {listed(list(lacking))} had up to {max(lacking.values())} samples fewer than others"
            )
            yield finding("samples-missing", said)
            break
    for verdict in verdicts:
        has_samples = verdict.best and verdict.rows[verdict.best].paired
        if odd := [name for name in verdict.unpaired if has_samples or verdict.rows[name].paired]:
            said = (
                f"{verdict.best} is not compared in pairs with {listed(odd)}: the ids or prompts differ, or are absent"
            )
            yield finding("not-paired", f"{verdict.metric}: {said}")
            break


def _pick(decision: Decision, rows: Sequence[Row], outcomes: Mapping[str, Outcome]) -> Pick | None:
    verdict, by_name = decision.verdict, {row.name: row for row in rows}
    if not (best := verdict.best):
        return None
    tied = [name for name in verdict.tied_with if name not in verdict.untested]
    tied.sort(key=lambda name: verdict.rows[name].adjusted, reverse=not verdict.lower_is_better)
    return Pick(
        best,
        outcomes[best].path,
        verdict.beats_base,
        verdict.tied_with,
        decision.excluded,
        decision.guards[best],
        outcomes[best].scale or None,
        merge_command(by_name[best]),
        average_command([by_name[name] for name in [best, *tied][:_AVERAGED]]),
    )


def columns_of(rows: Sequence[Row], stated: Directions) -> Columns:
    remembered = {row.results: row.directions for row in rows}.values()
    bases = [row.name for row in rows if row.is_base]
    return Columns({row.name: row.scores() for row in rows}, bases, stated, *remembered)


class _Field:
    """The rows that compete, and the base that each is compared with."""

    def __init__(self, rows: list[Row], stated: Directions) -> None:
        self.rows, self.columns = rows, columns_of(rows, stated)
        self.outcomes = outcomes = {row.name: row.joined() for row in rows}
        bases = {row.results: row for row in rows if row.is_base and row.scores()}
        self.base_of: dict[str, str | None] = {}
        for row in _competitors(rows, outcomes):
            base = bases.get(row.results) or next(iter(bases.values()), None)  # the first, for a folder that has none
            self.base_of[row.name] = base.name if base and is_base_of(base, row) else None
        self.without_base = [name for name, base in self.base_of.items() if bases and not base]
        self._raced = {name for name in self.base_of if outcomes[name].status in ("dropped", "partial")}

    def _entrants(self, column: Column) -> int:
        return len(self._raced | (self.base_of.keys() & column.rows.keys()))

    def verdicts(self, names: list[str], main: list[str]) -> dict[str, Verdict]:
        """A headline metric's tests allow for the other headline metrics, and a subtask's for all."""
        judged = {name for name in names if self.columns.is_lower(name) is not None}
        expected = [row.name for row in self.rows if row.current and self.outcomes[row.name].status != "dropped"]
        verdicts = {}
        for name in names:
            column, tests = self.columns[name], len(judged.intersection(main) if name in main else judged)
            verdicts[name] = judge(column, self.base_of, self._entrants(column), tests)
            verdicts[name].unscored = [row for row in expected if row not in column.rows]
        return verdicts

    def decision(self, goals: WhatToPick, main: list[str]) -> Decision:
        if not (targets := goals.target or tuple(main if len(main) == 1 else ())):
            raise MaterializeError("a pick needs a metric to pick by", f"pass --target with one of: {listed(main, 30)}")
        if goals.guard and self.base_of and not any(self.base_of.values()):
            raise MaterializeError("--guard compares with the base, which has no scores", "sweep with --include-base")
        guards = [
            (resolve(one.name, self.columns).column(self.columns), one.margin) for one in map(split_guard, goals.guard)
        ]
        target = target_of(targets, self.columns).column(self.columns)
        return decide(target, guards, self.base_of, self._entrants(target))


def _pick_findings(pick: Pick, guards: Sequence[str]) -> Iterator[Finding]:
    for result, guard in zip(pick.guards, map(split_guard, guards), strict=True):
        if guard.margin is None and result.largest_drop is None:
            yield finding("guard-untested", f"the noise of {result.metric} is unknown")
    if not exists(pick.checkpoint):
        yield finding("pick-gone", f"{pick.checkpoint} is gone, or on another machine")


def compare(
    folders: Sequence[Path], stated: Directions, wanted: WhatToCompare, policy: Policy, must_pick: bool = False
) -> Comparison:
    """A row that `policy` refuses does not compete. Nothing is raised for it until `Comparison.enforce`."""
    field = _Field(rows := _rows(folders, policy), stated)
    known = field.columns.scores
    names = sorted({name for one in wanted.metric for name in matching(one, known)})
    names = names or sorted(name for name in known if not is_about_noise(name, known))
    main = headline(names, field.columns)
    verdicts, findings = field.verdicts(names, main), mixtures(rows)
    goals = WhatToPick(wanted.target, wanted.guard)
    decision = field.decision(goals, main) if names and (goals.target or goals.guard or must_pick) else None
    pick = _pick(decision, rows, field.outcomes) if decision else None
    find_regressions([one for one in verdicts.values() if one.gains], decision.verdict if decision else None)
    findings += _pick_findings(pick, goals.guard) if pick else ()
    findings += _table_findings([verdicts[name] for name in dict.fromkeys([*main, *names])])
    if field.without_base:
        said = f"{listed(field.without_base)}: the base's row had another base or merge options"
        findings.append(finding("other-base", said))
    for name in stated.unknown_among(known):
        findings.append(finding("unknown-direction", f"no row has the metric {name}, whose direction was given"))
    of_rows, outcomes = list(_row_findings(rows, policy)), list(field.outcomes.values())
    return Comparison(outcomes, verdicts, pick, main, decision, of_rows, policy.judge(findings), rows)


def compare_folders(
    folders: Sequence[Path], stated: Directions, wanted: WhatToCompare, policy: Policy, must_pick: bool = False
) -> Comparison:
    """With the target and the guards that the first folder remembers, unless others are given."""
    with os_errors(folders[0]):
        goals = wanted.or_remembered(folders[0])
        return compare(folders, stated, WhatToCompare(goals.target, goals.guard, wanted.metric), policy, must_pick)
