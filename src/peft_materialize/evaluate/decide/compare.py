"""`compare`: the verdicts on the rows of one or more results folders, and the pick."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.findings import Finding, Policy, finding
from peft_materialize.common.locations.locate import exists
from peft_materialize.common.options.declaration import flag_of, option
from peft_materialize.common.options.parsers import Several, parse_text
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.results.names import listed, short_names
from peft_materialize.evaluate.results.outcome import Outcome
from peft_materialize.evaluate.results.rows import Row, input_findings, read_rows
from peft_materialize.evaluate.results.scores import is_about_noise

from . import lost_answers
from .columns import Columns
from .commands import average_command, merge_command
from .comparable import is_base_of, mixtures, was_saved_again
from .comparison import Comparison, is_untrained
from .goals import WhatToPick, headline, matching, resolve_guards, target_of
from .pick import Decision, Pick, decide, guard_doubts
from .verdict import Verdict, find_regressions, judge

_MOST_AVERAGED = 8
_RACED = ("dropped", "partial")


@dataclass(frozen=True)
class WhatToCompare(WhatToPick):
    """The goals, and the metrics to show."""

    metric: tuple[str, ...] = option((), Several(parse_text), "only this metric; repeat it for several", "NAME")


def compare_folders(
    folders: Sequence[Path], stated: Directions, wanted: WhatToCompare, policy: Policy, must_pick: bool = False
) -> Comparison:
    """Compare, with the target and the guards that the folders remember, unless others are given."""
    with os_errors(folders[0]):
        goals = wanted.or_remembered(*folders)
        return compare(folders, stated, WhatToCompare(goals.target, goals.guard, wanted.metric), policy, must_pick)


def compare(
    folders: Sequence[Path], stated: Directions, wanted: WhatToCompare, policy: Policy, must_pick: bool = False
) -> Comparison:
    """Judge each metric, and make the pick if there is a target or a guard, or if `must_pick` asks for one.

    A row that `policy` refuses does not compete. Nothing is raised for it until `Comparison.enforce`.
    """
    rows = _read_all_rows(folders, policy)
    contest = _Contest(rows, stated)
    metrics = _chosen_metrics(wanted.metric, contest.columns)
    main = headline(metrics, contest.columns)

    decision = None
    if metrics and (wanted.target or wanted.guard or must_pick):
        decision = contest.decide(wanted, main)
    verdicts = contest.verdicts(metrics, main, decision)
    tested = [verdict for verdict in verdicts.values() if verdict.gains]
    pick = None
    if decision:
        find_regressions(tested, decision.verdict)
        pick = contest.pick(decision)
    else:
        find_regressions(tested)

    findings = [*mixtures(rows), *contest.findings(verdicts, main, decision)]
    for found in (found for results in dict.fromkeys(folders) for found in input_findings(results)):
        # The table of an earlier task may still be read, but nothing is picked from it.
        if found.severity == "wrong" and not decision:
            found = replace(found, severity="doubt")
        findings.append(found)
    if pick:
        findings += guard_doubts(pick.guards)
        if not exists(pick.checkpoint):
            findings.append(finding("pick-gone", f"{pick.checkpoint} is gone, or on another machine"))
    for name in stated.unknown_among(contest.columns.scores):
        findings.append(finding("unknown-direction", f"no row has the metric {name}, whose direction was given"))
    comparison = Comparison(
        rows=list(contest.outcomes.values()),
        metrics=verdicts,
        pick=pick,
        headline=main,
        decision=decision,
        of_rows=list(_row_findings(rows, policy)),
        of_table=policy.judge(findings),
        stored=rows,
        base_of=contest.base_of,
    )
    is_stale = any(found.code == "task-changed" and not found.accepted for found in comparison.of_table)
    if comparison.is_shippable and not is_stale and not any(map(policy.refuses, comparison.findings)):
        comparison.next_step = _ship_command(folders, stated, wanted, policy, comparison)
    return comparison


def _ship_command(
    folders: Sequence[Path], stated: Directions, wanted: WhatToCompare, policy: Policy, comparison: Comparison
) -> str:
    """Return the command that ships this very pick. It leaves out the goals that the folders remember."""
    remembered = WhatToPick().or_remembered(*folders)
    target = wanted.target or (tuple(comparison.headline) if wanted.metric else ())
    flags = {
        "target": () if target == remembered.target else target or ("none",),
        "guard": () if wanted.guard == remembered.guard else wanted.guard or ("none",),
        **vars(stated),
        "accept": policy.accept,
    }
    here = Path.cwd()
    words = [str(folder.relative_to(here) if folder.is_relative_to(here) else folder) for folder in folders]
    words += [word for name, values in flags.items() for value in values for word in (flag_of(name), value)]
    return shlex.join(["materialize", "ship", *words, "--output", "shipped"])


def columns_of(rows: Sequence[Row], stated: Directions) -> Columns:
    """Line up the rows' scores, with the directions of this command and of each results folder."""
    remembered = {row.results: row.directions for row in rows}.values()
    bases = [row.name for row in rows if row.is_base]
    partial = {
        row.name: row.scores(partial=True)
        for row in rows
        if any(evaluated.outcome.status in _RACED for evaluated in row.current)
    }
    return Columns({row.name: row.scores() for row in rows}, bases, stated, *remembered, partial=partial)


def _read_all_rows(folders: Sequence[Path], policy: Policy) -> list[Row]:
    labels = short_names(folders)
    rows = []
    for results, label in labels.items():
        own = read_rows(results, policy, label if len(labels) > 1 else None)
        if not own:
            state = "holds no sweep's results" if results.is_dir() else "is not a folder"
            raise MaterializeError(f"{results} {state}", "pass a sweep's --results")
        rows += own
    for row in rows:
        for evaluated in () if row.is_base else row.current:
            outcome = evaluated.outcome
            if outcome.status == "ok" and was_saved_again(outcome, evaluated.folder):
                changed = finding("checkpoint-changed", f"{outcome.path} was saved again, with other weights")
                evaluated.outcome = outcome.with_findings([changed]).judged(policy)
    return rows


def _chosen_metrics(names: Sequence[str], columns: Columns) -> list[str]:
    known = columns.scores
    if names:
        return sorted({metric for name in names for metric in matching(name, known)})
    return sorted(metric for metric in known if not is_about_noise(metric, known))


def _competitors(rows: Sequence[Row], outcomes: Mapping[str, Outcome]) -> list[Row]:
    """Return the trained checkpoints, each once.

    Adding a run or --scales to a sweep renames its rows, and the old ones stay. The latest name is kept.
    """
    trained = [row for row in rows if row.current and not row.is_base and not is_untrained(outcomes[row.name])]
    name_of_model = {}
    for row in sorted(trained, key=lambda row: outcomes[row.name].started):
        outcome = outcomes[row.name]
        name_of_model[row.results, outcome.path, outcome.model_id or row.name, *sorted(row.scores())] = row.name
    names = set(name_of_model.values())
    return [row for row in trained if row.name in names]


class _Contest:
    """The rows that compete, and the base that each is compared with."""

    def __init__(self, rows: list[Row], stated: Directions) -> None:
        self.rows = {row.name: row for row in rows}
        self.columns = columns_of(rows, stated)
        self.outcomes = {row.name: row.joined() for row in rows}
        scored = [row for row in rows if row.scores()]
        bases = {row.results: row for row in scored if row.is_base}
        if not bases:  # an untrained step is the base under another name
            bases = {row.results: row for row in scored if is_untrained(self.outcomes[row.name])}
        self._has_base = bool(bases)
        self.base_of: dict[str, str | None] = {}
        for row in _competitors(rows, self.outcomes):
            base = bases.get(row.results) or next(iter(bases.values()), None)  # the first, for a folder that has none
            self.base_of[row.name] = base.name if base and is_base_of(base, row) else None

    def decide(self, goals: WhatToPick, main: list[str]) -> Decision:
        """Apply the target and the guards. The only headline metric is the target if none was given."""
        if not goals.target and len(main) != 1:
            raise MaterializeError("a pick needs a metric to pick by", f"pass --target with one of: {listed(main, 30)}")
        if goals.guard and self.base_of and not any(self.base_of.values()):
            raise MaterializeError("--guard compares with the base, which has no scores", "sweep with --include-base")
        guards = resolve_guards(goals.guard, self.columns)
        target = target_of(goals.target or main, self.columns)
        return decide(target, guards, self.columns, self.base_of)

    def verdicts(self, metrics: list[str], main: list[str], decision: Decision | None) -> dict[str, Verdict]:
        """Judge each metric. A headline metric's tests allow for the other headline metrics, and a subtask's for all.

        The target has one verdict, which is the decision's, so that no two parts of a result can disagree.
        """
        directed = {metric for metric in metrics if self.columns.is_lower(metric) is not None}
        directed_main = directed.intersection(main)
        expected = [name for name, row in self.rows.items() if row.current and self.outcomes[name].status != "dropped"]
        raced = {name for name in self.base_of if self.outcomes[name].status in _RACED}
        verdicts = {}
        for metric in metrics:
            column = self.columns[metric]
            if decision and decision.verdict.metric == metric:
                verdict = decision.verdict
            else:
                tests = len(directed_main if metric in directed_main else directed)
                entrants = len(raced | (self.base_of.keys() & column.rows.keys()))
                verdict = judge(column, self.base_of, entrants, tests)
            verdict.unscored = [name for name in expected if name not in column.rows]
            verdicts[metric] = verdict
        return verdicts

    def pick(self, decision: Decision) -> Pick | None:
        verdict = decision.verdict
        best = verdict.best
        if not best:
            return None
        tied = sorted(verdict.ties, key=lambda name: -verdict.sign * verdict.rows[name].adjusted)
        averaged = [self.rows[name] for name in [best, *tied][:_MOST_AVERAGED]]
        return Pick(
            name=best,
            checkpoint=self.outcomes[best].path,
            beats_base=verdict.beats_base,
            tied_with=verdict.tied_with,
            excluded=decision.excluded,
            guards=decision.guards[best],
            scale=self.outcomes[best].scale or None,
            command=merge_command(self.rows[best]),
            average=average_command(averaged),
        )

    def findings(self, verdicts: Mapping[str, Verdict], main: list[str], decision: Decision | None) -> list[Finding]:
        """Return what is doubtful about comparing these rows."""
        findings = list(_sample_findings([verdicts[metric] for metric in dict.fromkeys([*main, *verdicts])]))
        if decision:
            findings += lost_answers.on_ranking(decision.verdict, decision.target.weights, self.columns, self.rows)
            findings += lost_answers.on_guards(decision, self.base_of, self.columns, self.rows)
        else:
            for metric in main:
                if lost := list(lost_answers.on_ranking(verdicts[metric], [metric], self.columns, self.rows)):
                    findings += lost
                    break
        without_base = [name for name, base in self.base_of.items() if self._has_base and not base]
        if without_base:
            message = f"{listed(without_base)}: the base's row had another base or merge options"
            findings.append(finding("other-base", message))
        return findings


def _row_findings(rows: Sequence[Row], policy: Policy) -> Iterator[tuple[str, Finding]]:
    """Yield each finding about a single row, with the row's name."""
    for row in rows:
        for evaluated in row.evaluations:
            outcome = evaluated.outcome
            subject = f"its {outcome.evaluation}" if outcome.evaluation else "it"
            if evaluated.why_outdated:
                yield row.name, finding("row-outdated", f"{subject} does not compete, since {evaluated.why_outdated}")
                continue
            for found in policy.judge(outcome.findings):
                yield row.name, found
            if outcome.status not in ("ok", "dropped") and not any(map(policy.refuses, outcome.findings)):
                unscored = finding("row-unscored", f"{subject} has no score: its status is {outcome.status}")
                yield row.name, policy.judge([unscored])[0]


def _sample_findings(verdicts: Sequence[Verdict]) -> Iterator[Finding]:
    """Yield the findings about rows whose samples differ. Each kind is given for the first metric that shows it."""
    for verdict in verdicts:
        lacking = {name: row.missing for name, row in verdict.rows.items() if row.missing}
        if lacking:
            most = max(lacking.values())
            message = f"{verdict.metric}: {listed(list(lacking))} had up to {most} samples fewer than others"
            yield finding("samples-missing", message)
            break
    for verdict in verdicts:
        best_has_samples = verdict.best and verdict.rows[verdict.best].paired
        unpaired = [name for name in verdict.unpaired if best_has_samples or verdict.rows[name].paired]
        if unpaired:
            message = f"{verdict.metric}: {verdict.best} is not compared in pairs with {listed(unpaired)}"
            yield finding("not-paired", f"{message}: the ids or prompts differ, or are absent")
            break
