"""What the report of a sweep shows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.decide.verdict import Verdict
from peft_materialize.evaluate.results.losses import read_losses
from peft_materialize.evaluate.results.memory import read_memory
from peft_materialize.evaluate.results.outcome import Outcome

from . import charts
from .answers import Changed, add_texts, changed_answers
from .charts import Chart, Datum, Style, chart, styles_of

_OPEN_CHARTS = 6


@dataclass(frozen=True)
class Section:
    verdict: Verdict
    chart: Chart | None
    changes: list[Changed]


class _Page:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.rows = {row.name: row for row in comparison.stored}
        self.trained = [row for row in comparison.rows if not self.rows[row.name].is_base]
        self.styles = styles_of([(row.run or "", row.series) for row in self.trained])

    def _no_score(self, row: Outcome) -> Datum:
        return Datum(row.step, None, title=f"{row.name}: {'no score' if row.status == 'ok' else row.status}")

    def metric_chart(self, verdict: Verdict) -> Chart | None:
        def datum(row: Outcome) -> Datum:
            one, title = verdict.rows[row.name], f"{row.name}: {verdict.score_of(row.name)}"
            return Datum(row.step, one.value, one.stderr, title, verdict.standing(row.name), row.name)

        series: dict[str, list[Datum]] = defaultdict(list)
        for row in self.trained:
            series[row.series].append(datum(row) if row.name in verdict.rows else self._no_score(row))
        bases = [datum(row) for row in self.comparison.rows if self.rows[row.name].is_base and row.name in verdict.rows]
        return chart(series, self.styles, bases) if series else None

    def changes(self, verdict: Verdict, name: str | None, base: str | None) -> list[Changed]:
        if not name or not base or name not in verdict.gains or not verdict.gains[name].paired:
            return []
        return changed_answers(verdict.metric, bool(verdict.lower_is_better), self.rows[base], self.rows[name])

    def section(self, verdict: Verdict, with_answers: bool) -> Section:
        changes = self.changes(verdict, verdict.best, verdict.base) if with_answers else []
        return Section(verdict, self.metric_chart(verdict), changes)

    def loss_charts(self) -> dict[str, Chart]:
        """A checkpoint has the whole history up to its step, so each run's latest one is read."""
        by_run: dict[str, list[Outcome]] = defaultdict(list)
        for row in sorted(self.trained, key=lambda row: -row.step):
            by_run[row.run or ""].append(row)
        series: dict[str, dict[str, list[Datum]]] = defaultdict(dict)
        for run, latest_first in sorted(by_run.items()):
            found = (read_losses(row.path, self.rows[row.name].evaluations[0].folder) for row in latest_first)
            for name, points in next(filter(None, found), {}).items():
                series[name][run] = [Datum(step, loss) for step, loss in points]
        return {name: chart(lines, self.styles) for name, lines in series.items()}

    def race_chart(self, results: Path) -> Chart | None:
        """A line for each checkpoint, which ends where it was dropped."""
        own = {
            self.rows[row.name].evaluations[0].outcome.name: row
            for row in self.trained
            if self.rows[row.name].results == results
        }
        if not any(row.status == "dropped" for row in own.values()):
            return None
        series: dict[str, list[Datum]] = defaultdict(list)
        for one in read_memory(results).race:
            for name in own.keys() & one.scores.keys():
                title = f"{own[name].name}: {one.scores[name]:.4g} on {one.items} items"
                series[name].append(Datum(one.items, one.scores[name], title=title))
        styles = {}
        for name, line in series.items():
            standing = self.comparison.standing(own[name])
            line[-1] = Datum(line[-1].step, line[-1].value, None, line[-1].title, standing, str(own[name].step))
            styles[name] = Style(self.styles[own[name].series].colour, "2 3" if standing == "dropped" else "none")
        return chart(dict(sorted(series.items())), styles) if series else None

    def leader(self) -> dict[str, Any] | None:
        """The pick, or else the only headline metric's best: how it stands against the base, and what it broke."""
        comparison = self.comparison
        if not comparison.lead or not (name := comparison.lead.best) or not (base := comparison.lead.base):
            return None
        verdicts = [
            verdict
            for metric, verdict in comparison.metrics.items()
            if {name, base} <= verdict.rows.keys()
            and (metric in comparison.deciding or verdict.vs_base.get(name) in ("better", "worse"))
        ]
        verdicts.sort(key=lambda one: (one.metric not in comparison.deciding, one.vs_base.get(name) != "worse"))
        changes = [change for one in verdicts[:_OPEN_CHARTS] for change in self.changes(one, name, base)]
        broken = [change for change in changes if change.way == "worse" and change.count]
        return {"name": name, "base": base, "verdicts": verdicts, "broken": broken}


def sweep_page(folders: Sequence[Path], comparison: Comparison) -> dict[str, Any]:
    page = _Page(comparison)
    main = (comparison.deciding or comparison.headline)[:_OPEN_CHARTS]
    sections = [page.section(comparison.metrics[name], with_answers=True) for name in main]
    others = [
        page.section(verdict, with_answers=False) for name, verdict in comparison.metrics.items() if name not in main
    ]
    leader = page.leader()
    add_texts(
        [*(leader["broken"] if leader else ()), *(one for section in sections for one in section.changes)], page.rows
    )
    failures = [f"{row.name} {row.status}: {row.error}" for row in comparison.rows if row.error and not row.refused]
    findings = sorted(comparison.findings, key=lambda one: ("wrong", "doubt", "note").index(one.severity))
    return {
        "folders": folders,
        "sentences": comparison.sentences(),
        "pick": comparison.pick,
        "leader": leader,
        "warnings": [f"{one.message} [{one.code}]" for one in findings if one.severity != "note"] + failures,
        "notes": [f"{one.message} [{one.code}]" for one in findings if one.severity == "note"],
        "table": comparison.table([*main, *(name for name in comparison.metrics if name not in main)]),
        "races": list(filter(None, map(page.race_chart, folders))),
        "sections": sections,
        "others": others,
        "losses": page.loss_charts(),
        "frame": charts,
    }
