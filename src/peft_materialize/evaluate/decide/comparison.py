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

_SENTENCES = 4  # with more metrics than this, they get one sentence together


def named_findings(found: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Each with its row's name in front. Rows with the same finding share one."""
    names: dict[Finding, list[str]] = defaultdict(list)
    for name, one in dict.fromkeys(found):
        names[one].append(name)
    return [replace(one, message=f"{listed(rows)}: {one.message}") for one, rows in names.items()]


@dataclass(repr=False)
class Comparison:
    rows: list[Outcome] = field(default_factory=list)
    metrics: dict[str, Verdict] = field(default_factory=dict)
    pick: Pick | None = None
    headline: list[str] = field(default_factory=list)  # the metrics, without those that a harness's group stands for
    decision: Decision | None = None  # with a target
    of_rows: list[tuple[str, Finding]] = field(default_factory=list)
    of_table: list[Finding] = field(default_factory=list)
    stored: list[Row] = field(default_factory=list)  # with their folders and samples

    @property
    def findings(self) -> list[Finding]:
        return [*named_findings(self.of_rows), *self.of_table]

    def enforce(self, policy: Policy, rows: Collection[str] | None = None) -> None:
        """The gate, over the table's own findings and those of these rows. The error has this as its `result`."""
        own = named_findings(pair for pair in self.of_rows if rows is None or pair[0] in rows)
        try:
            policy.enforce([*own, *self.of_table])
        except CheckFailed as error:
            error.result = self  # type: ignore[attr-defined]
            raise

    def require_scores(self, policy: Policy) -> None:
        if not self.metrics:
            self.enforce(policy)
            raise MaterializeError(
                "no row has a score",
                "have the command write metrics.json, samples.jsonl or a harness's log into {results}",
            )

    def shippable(self) -> Pick:
        """The pick, unless there is a base's row that it is not shown to beat."""
        assert self.decision
        if not self.pick:
            raise CheckFailed(self.decision.summary, "train further, or loosen a --guard")
        if not self.pick.beats_base and any(row.is_base for row in self.stored):
            raise CheckFailed(
                f"{self.pick.name} is not shown to beat the base. {self.decision.summary}",
                "evaluate on more samples, or keep the base",
            )
        return self.pick

    def path_to_ship(self, policy: Policy) -> Place:
        """For a script that gets nothing else."""
        pick, rows = self.shippable(), {row.name: row for row in self.stored}
        assert self.decision
        rivals = [rows[name] for name in self.decision.guards if name != pick.name]
        policy.enforce(path_is_not_enough(rows[pick.name], pick.command, rivals))
        return pick.checkpoint

    @property
    def deciding(self) -> list[str]:
        """The headline metrics if they are few, and else those of them that the target and the guards name."""
        if len(self.headline) <= _SENTENCES or not self.decision:
            return self.headline
        guards = [result.metric for results in self.decision.guards.values() for result in results]
        return [name for name in dict.fromkeys([self.decision.verdict.metric, *guards]) if name in self.metrics]

    def standing(self, row: Outcome) -> str:
        """A word for the table: on the target, or else on the only headline metric."""
        if row.status in ("dropped", "outdated"):
            return row.status
        if self.decision and not all(result.passed for result in self.decision.guards.get(row.name, ())):
            return "excluded"
        return self.lead.standing(row.name) if self.lead else ""

    @property
    def lead(self) -> Verdict | None:
        if self.decision:
            return self.decision.verdict
        return self.metrics[self.headline[0]] if len(self.headline) == 1 else None

    def sentences(self) -> list[str]:
        """The verdict in words, which stay few however many metrics there are."""
        if self.decision:
            head = f"pick: {self.pick.name}. " if self.pick else "pick: none. "
            average = (
                [f"to try the average of the tied ones: {self.pick.average}"] if self.pick and self.pick.average else []
            )
            return [head + self.decision.summary, *average]
        if len(self.headline) <= _SENTENCES:
            return [f"{name}: {self.metrics[name].summary}" for name in self.headline]
        verdicts = [self.metrics[name] for name in self.headline]
        tops = {row.name: sum(bool(one.standing(row.name)) for one in verdicts) for row in self.rows}
        leader = max(tops, key=lambda name: (tops[name], sum(one.best == name for one in verdicts)))
        text = f"{len(verdicts)} metrics: {leader} is best or tied on {tops[leader]}"
        for standing in ("better", "worse"):
            if found := [one.metric for one in self.metrics.values() if one.vs_base.get(leader) == standing]:
                text += f"; {standing} than the base on {listed(found, 4)}"
        return [f"{text}. For one pick, pass --target METRIC."]

    def as_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"metrics": {name: verdict.as_json() for name, verdict in self.metrics.items()}}
        if self.decision:
            data["pick"] = self.pick and self.pick.as_json()
            data["target"] = {"name": self.decision.verdict.metric} | self.decision.verdict.as_json()
            data["excluded"] = msgspec.to_builtins(self.decision.excluded)
        data["summary"] = "\n".join(self.sentences())
        return data | {"findings": findings_as_json(self.findings), "warnings": warnings_in(self.findings)}

    def table(self, metrics: Collection[str] | None = None) -> list[list[str]]:
        """A header and a line for each row, as text: its name, its standing, and each score with its error."""
        verdicts = [self.metrics[name] for name in (self.headline if metrics is None else metrics)]
        if self.decision and self.decision.verdict.metric not in self.metrics:
            verdicts.insert(0, self.decision.verdict)
        cells = [["name", "", *(verdict.metric for verdict in verdicts)]]
        for row in self.rows:
            word = self.standing(row) or ("" if row.status == "ok" else row.status)
            word += f" at {row.items}" if row.status in ("dropped", "partial") else ""
            scores = [one.score_of(row.name) if row.name in one.rows else "-" for one in verdicts]
            cells.append([row.name, word, *scores])
        return cells

    def __repr__(self) -> str:
        cells = self.table()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells), *self.sentences()])

    def _repr_html_(self) -> str:
        """For a notebook."""
        lines = [
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line) + "</tr>"
            for number, line in enumerate(self.table())
            for tag in ["td" if number else "th"]
        ]
        said = [*self.sentences(), *warnings_in(self.findings)]
        return "".join([*(f"<p>{html.escape(text)}</p>" for text in said), "<table>", *lines, "</table>"])
