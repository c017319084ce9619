"""What the report of a sweep shows. It draws no conclusion of its own: each one is the `Comparison`'s."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft_materialize.common.findings import Policy
from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.decide.significance import LEVEL
from peft_materialize.evaluate.decide.verdict import Verdict
from peft_materialize.evaluate.results.losses import read_losses
from peft_materialize.evaluate.results.memory import read_memory
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.outcome import Outcome

from . import charts
from .answers import Changed, add_texts, changed_answers
from .charts import Chart, Datum, Style, chart, styles_of
from .provenance import bases_of, evaluations_of
from .redaction import without_secrets

_OPEN_CHARTS = 6
_MOST_BROKEN = 12  # metrics whose broken answers are listed under the verdict
_DROPPED_STYLE = Style("#9ca3af", "2 3")


@dataclass(frozen=True)
class Section:
    """One metric: its verdict, its chart, and the answers that changed."""

    verdict: Verdict
    about_pick: str  # how the pick stands on it, where the verdict's own sentence does not say
    chart: Chart | None
    changes: list[Changed]


@dataclass(frozen=True)
class Gain:
    """A line of the table that sets the leader beside the base."""

    metric: str
    before: str
    after: str
    mark: str


@dataclass(frozen=True)
class Leader:
    """The checkpoint that the page leads with."""

    name: str
    shown: list[Gain]  # the target, all that got worse, and the guards
    folded: list[Gain]
    broken: list[Changed]


@dataclass(frozen=True)
class TableRow:
    """One row of the table of all checkpoints."""

    name: str
    marks: list[str]
    cells: list[tuple[str, str]]  # each score, with its mark
    note: str


@dataclass(frozen=True)
class RaceChart:
    """The rounds of one folder's race, and the name of its target."""

    target: str
    chart: Chart


class _Page:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.pick = comparison.pick.name if comparison.pick else None
        self.rows = {row.name: row for row in comparison.stored}
        self.trained = [row for row in comparison.rows if not self.rows[row.name].is_base]
        self.styles = styles_of([(row.run or "", row.series) for row in self.trained])

    def _is_excluded(self, name: str) -> bool:
        return bool(self.comparison.decision and self.comparison.decision.is_excluded(name))

    def _datum(self, row: Outcome, verdict: Verdict) -> Datum:
        if row.name not in verdict.rows:
            return Datum(row.step, None, title=f"{row.name}: {self.comparison.label(row) or 'no score'}")
        standing = verdict.standing(row.name)
        if row.name == self.pick:
            standing = "pick"
        elif self._is_excluded(row.name):
            standing = "excluded"
        elif self.pick and standing == "best":  # the ring is the pick's alone
            standing = ""
        measured = verdict.rows[row.name]
        title = f"{row.name}: {verdict.score_of(row.name)}" + (f" ({standing})" if standing else "")
        return Datum(row.step, measured.value, measured.stderr, title, standing, row.name)

    def _metric_chart(self, verdict: Verdict) -> Chart | None:
        if not self.trained:
            return None
        series: dict[str, list[Datum]] = defaultdict(list)
        for row in self.trained:
            series[row.series].append(self._datum(row, verdict))
        bases = [row for row in self.comparison.rows if self.rows[row.name].is_base and row.name in verdict.rows]
        return chart(series, self.styles, [self._datum(row, verdict) for row in bases])

    def _changes(self, verdict: Verdict, name: str | None) -> list[Changed]:
        base = self.comparison.base_of.get(name or "")
        if not name or not base or name not in verdict.gains or not verdict.gains[name].paired:
            return []
        return changed_answers(verdict.metric, bool(verdict.lower_is_better), self.rows[base], self.rows[name])

    def _about_pick(self, verdict: Verdict) -> str:
        sentences = []
        if verdict.best and self._is_excluded(verdict.best):
            sentences.append(f"A guard excluded {verdict.best}.")
        if self.pick in verdict.rows and self.pick != verdict.best:
            endings = {"better": ", better than the base", "worse": ", worse than the base"}
            ending = endings.get(verdict.vs_base.get(self.pick, ""), "")
            sentences.append(f"The pick, {self.pick}, has {verdict.score_of(self.pick)}{ending}.")
        return " ".join(sentences)

    def section(self, verdict: Verdict, with_answers: bool) -> Section:
        changes = self._changes(verdict, self.pick or verdict.best) if with_answers else []
        return Section(verdict, self._about_pick(verdict), self._metric_chart(verdict), changes)

    def table_row(self, row: Outcome, verdicts: Sequence[Verdict]) -> TableRow:
        """With one leading metric, the row is marked. With several, each of its scores is."""
        lead = self.comparison.lead
        marks = ["pick" if row.name == self.pick else self.comparison.label(row)]
        if lead and row.status == "dropped" and row.name in lead.tied_with:
            marks.append("may be tied")
        cells = []
        for verdict in verdicts:
            score = verdict.score_of(row.name) if row.name in verdict.rows else "-"
            cells.append((score, "" if lead else verdict.standing(row.name)))
        note = lead.tie_note(row.name) if lead else ""
        return TableRow(row.name, [mark for mark in marks if mark], cells, note)

    def loss_charts(self) -> dict[str, Chart]:
        """Chart the trainer's losses. A checkpoint has the whole history up to its step, so the latest one is read."""
        by_run: dict[str, list[Outcome]] = defaultdict(list)
        for row in sorted(self.trained, key=lambda row: -row.step):
            by_run[row.run or ""].append(row)
        series: dict[str, dict[str, list[Datum]]] = defaultdict(dict)
        for run, latest_first in sorted(by_run.items()):
            found = (read_losses(row.path, self.rows[row.name].evaluations[0].folder) for row in latest_first)
            for name, points in next(filter(None, found), {}).items():
                where = f" in {run}" if run else ""
                series[name][run] = [_loss_datum(step, loss, where) for step, loss in points]
        return {name: chart(lines, self.styles) for name, lines in series.items()}

    def race_chart(self, results: Path) -> RaceChart | None:
        """Draw a line for each checkpoint, which ends where it was dropped. Each finalist has its own colour."""
        outcomes = {
            self.rows[row.name].evaluations[0].outcome.name: row
            for row in self.trained
            if self.rows[row.name].results == results
        }
        if not any(row.status == "dropped" for row in outcomes.values()):
            return None
        memory = read_memory(results)
        lines: dict[str, list[Datum]] = defaultdict(list)
        for race_round in memory.race:
            for name, score in race_round.scores.items():
                if name in outcomes:
                    title = f"{outcomes[name].name}: {score:.4g} on {race_round.items} items"
                    lines[name].append(Datum(race_round.items, score, title=title))
        dropped = {}
        finalists = {}
        for name, row in outcomes.items():
            if name in lines:
                standing = "pick" if row.name == self.pick else self.comparison.standing(row)
                line = [*lines[name][:-1], replace(lines[name][-1], standing=standing)]
                if standing == "dropped":
                    dropped[row.name] = line
                else:
                    finalists[f"{row.name} ({standing})" if standing else row.name] = line
        if not lines:
            return None
        styles = dict.fromkeys(dropped, _DROPPED_STYLE) | styles_of([(name, name) for name in finalists])
        return RaceChart(listed(memory.target or ["the target"]), chart(dropped | finalists, styles, unnamed=dropped))

    def leader(self) -> Leader | None:
        """Set the pick, or else the best checkpoint, beside its base. What got worse comes before what got better."""
        comparison = self.comparison
        name = comparison.leader
        base = comparison.base_of.get(name or "")
        if not name or not base:
            return None
        lead = comparison.lead
        deciding = comparison.deciding if lead else []
        verdicts = [
            verdict for verdict in comparison.columns(comparison.metrics) if {name, base} <= verdict.rows.keys()
        ]

        def mark_of(verdict: Verdict) -> str:
            standing = verdict.vs_base.get(name, "")
            # With many metrics, a real drop may not pass the corrected test. It is shown, under a weaker word.
            if standing == "tied" and verdict.gains[name].p_of_lead(-verdict.sign) <= LEVEL:
                return "may be worse"
            return standing

        def place_of(verdict: Verdict) -> int:
            mark = mark_of(verdict)
            tests = [verdict is lead, mark == "worse", mark == "may be worse", verdict.metric in deciding, True]
            return tests.index(True)

        def gain_of(verdict: Verdict) -> Gain:
            before, after = (verdict.show(verdict.rows[row].value) for row in (base, name))
            return Gain(verdict.metric, before, after, mark_of(verdict))

        verdicts.sort(key=place_of)
        important = [verdict for verdict in verdicts if place_of(verdict) < 4 or len(verdicts) <= _OPEN_CHARTS]
        changes = [change for verdict in important[:_MOST_BROKEN] for change in self._changes(verdict, name)]
        return Leader(
            name,
            shown=[gain_of(verdict) for verdict in important],
            folded=[gain_of(verdict) for verdict in verdicts[len(important) :]],
            broken=[change for change in changes if change.way == "worse" and change.count],
        )


def _loss_datum(step: int, loss: float | None, where: str) -> Datum:
    if loss is None:
        return Datum(step, None, title=f"NaN or infinite from step {step}{where}")
    return Datum(step, loss)


def _title(comparison: Comparison, policy: Policy) -> str:
    advice = comparison.advice
    if advice and advice.startswith("Ship") and any(map(policy.refuses, comparison.findings)):
        return "Ship nothing until the errors below are mended"
    return advice or "Sweep report"


def sweep_page(folders: Sequence[Path], comparison: Comparison, policy: Policy) -> dict[str, Any]:
    """Return the values of sweep.html."""
    page = _Page(comparison)
    main = comparison.columns((comparison.deciding or comparison.headline)[:_OPEN_CHARTS])
    main_names = {verdict.metric for verdict in main}
    rest = [verdict for metric, verdict in comparison.metrics.items() if metric not in main_names]
    sections = [page.section(verdict, with_answers=True) for verdict in main]
    leader = page.leader()
    changes = [change for section in sections for change in section.changes]
    add_texts([*(leader.broken if leader else ()), *changes], page.rows)

    findings = sorted(comparison.findings, key=lambda finding: ("wrong", "doubt", "note").index(finding.severity))
    warnings = [
        f"{finding.message} [{finding.code}]\nWhat to do: {finding.hint}"
        for finding in findings
        if finding.severity != "note"
    ]
    warnings += [f"{row.name} {row.status}: {row.error}" for row in comparison.rows if row.error and not row.refused]
    notes = [f"{finding.message} [{finding.code}]" for finding in findings if finding.severity == "note"]
    return {
        "title": _title(comparison, policy),
        "folders": folders,
        "sentences": comparison.sentences(),
        "pick": comparison.pick,
        "leader": leader,
        "warnings": [without_secrets(text) for text in warnings],
        "notes": [without_secrets(text) for text in notes],
        "columns": [verdict.metric for verdict in (*main, *rest)],
        "table": [page.table_row(row, [*main, *rest]) for row in comparison.rows],
        "races": list(filter(None, map(page.race_chart, folders))),
        "sections": sections,
        "others": [page.section(verdict, with_answers=False) for verdict in rest],
        "losses": page.loss_charts(),
        "bases": bases_of(comparison.stored),
        "evaluations": evaluations_of(comparison.stored),
        "frame": charts,
    }
