"""What `compare` and `sweep` give back."""

import html
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.findings import Finding, Policy, findings_as_json, warnings_in
from peft_materialize.common.options.places import Place
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.outcome import Outcome
from peft_materialize.evaluate.results.rows import Row

from .commands import path_is_not_enough
from .pick import Decision, Pick
from .verdict import Verdict

_MOST_SENTENCES = 4  # with more metrics than this, they get one sentence together


def named_findings(found: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Put each row's name in front of its finding. Rows with the same finding share one."""
    names: dict[Finding, list[str]] = defaultdict(list)
    for name, finding in dict.fromkeys(found):
        names[finding].append(name)
    return [replace(finding, message=f"{listed(rows)}: {finding.message}") for finding, rows in names.items()]


def is_untrained(outcome: Outcome) -> bool:
    """Whether the row's model is the base itself, as that of step 0 or of scale 0 is."""
    return outcome.scale == 0 or any(finding.code == "untrained" for finding in outcome.findings)


@dataclass(repr=False)
class Comparison:
    """The rows of one or more sweeps, the verdict on each metric, and the pick."""

    rows: list[Outcome] = field(default_factory=list)
    metrics: dict[str, Verdict] = field(default_factory=dict)
    pick: Pick | None = None
    headline: list[str] = field(default_factory=list)  # the metrics, without those that a harness's group stands for
    decision: Decision | None = None  # only with a target
    of_rows: list[tuple[str, Finding]] = field(default_factory=list)  # findings, each with its row's name
    of_table: list[Finding] = field(default_factory=list)  # findings about the rows together
    stored: list[Row] = field(default_factory=list)  # the rows, with their folders and samples
    base_of: dict[str, str | None] = field(default_factory=dict)  # each competing checkpoint's base row
    next_step: str | None = None  # the command that ships the pick, if there is one to ship

    @property
    def findings(self) -> list[Finding]:
        """Those of the rows, each with its rows' names, and then those of the table."""
        return [*named_findings(self.of_rows), *self.of_table]

    def enforce(self, policy: Policy, rows: Collection[str] | None = None) -> None:
        """Raise if the policy refuses a finding of the table, or of these rows. The error has this as its `result`."""
        of_rows = named_findings((name, finding) for name, finding in self.of_rows if rows is None or name in rows)
        try:
            policy.enforce([*of_rows, *self.of_table])
        except CheckFailed as error:
            error.result = self  # type: ignore[attr-defined]
            raise

    def require_scores(self, policy: Policy) -> None:
        """Raise if no row has any score."""
        if not self.metrics:
            self.enforce(policy)
            raise MaterializeError(
                "no row has a score",
                "have the command write metrics.json, samples.jsonl or a harness's log into {results}",
            )

    @property
    def has_base(self) -> bool:
        """Whether there is a base to beat. Its row counts even if it failed."""
        return any(row.is_base for row in self.stored) or any(self.base_of.values())

    @property
    def is_shippable(self) -> bool:
        """Whether the leading metric has a best checkpoint, and that beats the base if there is one."""
        return bool(self.lead and self.lead.best and (self.lead.beats_base or not self.has_base))

    def shippable(self) -> Pick:
        """Return the pick. Raise if there is none, or if there is a base that it is not shown to beat."""
        decision = self.decision
        assert decision
        summary = "\n  ".join([decision.ranking, *decision.guard_lines()])
        if not self.pick and decision.excluded:
            if all(result.drop is None for result in decision.excluded):
                raise CheckFailed(summary, "sweep again, so that the base and each checkpoint have the guard's score")
            raise CheckFailed(
                summary,
                "keep the base, or try an earlier checkpoint or a smaller --scales, which change it less. "
                "To allow the drop, pass --guard METRIC=MARGIN",
            )
        if not self.pick:
            raise CheckFailed(summary, "see why the rows failed, and sweep again")
        if not self.is_shippable:
            hint = "evaluate on more samples, or keep the base"
            if self._is_worse_than_base:
                hint = "keep the base"
            raise CheckFailed(f"{self.pick.name} is not shown to beat the base. {summary}", hint)
        return self.pick

    def path_to_ship(self, policy: Policy) -> Place:
        """Return the pick's path, for a script that gets nothing else. Raise if the path alone would mislead it."""
        pick = self.shippable()
        rows = {row.name: row for row in self.stored}
        assert self.decision
        rivals = [rows[name] for name in self.decision.guards if name != pick.name]
        policy.enforce(path_is_not_enough(rows[pick.name], pick.command, rivals))
        return pick.checkpoint

    @property
    def lead(self) -> Verdict | None:
        """The verdict on the target, or else on the only headline metric."""
        if self.decision:
            return self.decision.verdict
        return self.metrics[self.headline[0]] if len(self.headline) == 1 else None

    @property
    def leader(self) -> str | None:
        """The best checkpoint on the leading metric, or else the one that is best or tied on most headline metrics."""
        if self.lead:
            return self.lead.best
        leader = max(self.base_of, key=self._top_places, default=None)
        return leader if leader and self._top_places(leader)[0] else None

    def _top_places(self, name: str) -> tuple[int, int]:
        """Return on how many headline metrics the row is best or tied, and on how many it is best."""
        standings = [self.metrics[metric].standing(name) for metric in self.headline]
        return sum(map(bool, standings)), standings.count("best")

    @property
    def _is_worse_than_base(self) -> bool:
        return bool(self.lead and self.lead.vs_base.get(self.lead.best or "") == "worse")

    @property
    def advice(self) -> str | None:
        """What to do, in a few words. It says "Ship" only where `--pick` would print a path."""
        lead = self.lead
        if self._is_worse_than_base or (self.decision and not self.pick and self.decision.excluded):
            return "Keep the base"
        if not (self.pick and lead):
            # With several metrics and no target, the base is to be kept if it beats the best checkpoint on each.
            standings = {self.metrics[name].vs_base.get(self.metrics[name].best or "") for name in self.headline}
            return "Keep the base" if standings == {"worse"} else None
        if self.is_shippable:
            return f"Ship {self.pick.name}"
        if lead.base and lead.sign * (lead.rows[self.pick.name].adjusted - lead.rows[lead.base].adjusted) <= 0:
            return "Keep the base"
        return f"Keep the base, or evaluate {self.pick.name} further"

    @property
    def deciding(self) -> list[str]:
        """The metrics to show first: the target's, the guards', and the other headline ones if they are few."""
        if not self.decision:
            return self.headline
        target = self.decision.target
        guarded = [task.name for guard in self.decision.guarded for task in guard.tasks]
        # Of a guard with many tasks, only those that are not in order.
        if len(guarded) > _MOST_SENTENCES:
            results = [result for own in self.decision.guards.values() for result in own]
            failed = {result.metric for result in results if not result.passed}
            guarded = [metric for metric in guarded if metric in failed][:_MOST_SENTENCES]
        parts = list(target.weights) if len(target.weights) <= _MOST_SENTENCES else []
        others = self.headline if len(self.headline) <= _MOST_SENTENCES else []
        return [name for name in dict.fromkeys([target.name, *parts, *guarded, *others]) if name in self.metrics]

    def standing(self, row: Outcome) -> str:
        """Return a word for the table: the row's standing on the target, or else on the only headline metric."""
        if row.status in ("dropped", "outdated"):
            return row.status
        if row.status == "ok" and is_untrained(row):
            return "untrained"
        if self.decision and self.decision.is_excluded(row.name):
            return "excluded"
        return self.lead.standing(row.name) if self.lead else ""

    def label(self, row: Outcome) -> str:
        """Return the standing, or else a status that is not "ok", with the number of items that a race scored."""
        word = self.standing(row) or ("" if row.status == "ok" else row.status)
        return f"{word} after {row.items} items" if row.status in ("dropped", "partial") else word

    def sentences(self) -> list[str]:
        """Return the verdict in words, which stay few however many metrics there are."""
        if self.decision:
            return self._decision_sentences(self.decision)
        if len(self.headline) <= _MOST_SENTENCES:
            return [f"{name}: {self.metrics[name].summary}" for name in self.headline]
        leader = self.leader
        if not leader:
            return [f"{len(self.headline)} metrics, and no checkpoint is best on any."]
        text = f"{len(self.headline)} metrics: {leader} is best or tied on {self._top_places(leader)[0]}"
        for standing, most in (("worse", 12), ("better", 4)):
            metrics = [verdict.metric for verdict in self.metrics.values() if verdict.vs_base.get(leader) == standing]
            if metrics:
                text += f"; {standing} than the base on {listed(metrics, most)}"
        return [f"{text}. For one pick, pass --target METRIC."]

    def _decision_sentences(self, decision: Decision) -> list[str]:
        pick = self.pick
        opening = self.advice or "There is no pick"
        if pick and self.is_shippable:
            opening = f"pick: {pick.name}"
        sentences = [f"{opening}. {decision.ranking}", *decision.guard_lines()]
        if pick and pick.average and not self._is_worse_than_base:
            sentences.append(f"to try the average of the tied ones: {pick.average}")
        return sentences

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        data: dict[str, Any] = {"metrics": {name: verdict.as_json() for name, verdict in self.metrics.items()}}
        if self.decision:
            data["pick"] = self.pick and self.pick.as_json()
            data["target"] = {"name": self.decision.verdict.metric} | self.decision.verdict.as_json()
            data["excluded"] = msgspec.to_builtins(self.decision.excluded)
        data["next_step"] = self.next_step
        data["summary"] = "\n".join(self.sentences())
        return data | {"findings": findings_as_json(self.findings), "warnings": warnings_in(self.findings)}

    def columns(self, metrics: Collection[str] | None = None) -> list[Verdict]:
        """Return the verdicts of these metrics, or of the headline ones, with the target's first."""
        verdicts = [self.metrics[name] for name in (self.headline if metrics is None else metrics)]
        if not self.decision:
            return verdicts
        target = self.decision.verdict
        return [target, *(verdict for verdict in verdicts if verdict is not target)]

    def table(self, metrics: Collection[str] | None = None) -> list[list[str]]:
        """Return a header and a line for each row, as text: its name, its standing, and each score with its error."""
        verdicts = self.columns(metrics)
        cells = [["name", "", *(verdict.metric for verdict in verdicts)]]
        for row in self.rows:
            scores = [verdict.score_of(row.name) if row.name in verdict.rows else "-" for verdict in verdicts]
            cells.append([row.name, self.label(row), *scores])
        return cells

    def __repr__(self) -> str:
        cells = self.table()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        return "\n".join([*lines, *self.sentences()])

    def _repr_html_(self) -> str:
        """Return the sentences and the table, for a notebook."""
        parts = [f"<p>{html.escape(text)}</p>" for text in (*self.sentences(), *warnings_in(self.findings))]
        parts.append("<table>")
        for number, line in enumerate(self.table()):
            tag = "td" if number else "th"
            parts.append("<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line) + "</tr>")
        return "".join([*parts, "</table>"])
