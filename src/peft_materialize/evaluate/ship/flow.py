"""`ship`: take the verdict, make the model that was scored, score it again if it is smaller, and publish it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import CheckFailed, MaterializeError, os_errors
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import CARD
from peft_materialize.common.options.recipe import Recipe, make_recipe
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.decide.compare import WhatToCompare, compare_folders
from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.decide.pick import guard_doubts
from peft_materialize.evaluate.reports.pages import sweep_html
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.outcome import OUTCOME
from peft_materialize.evaluate.results.rows import Row, input_findings
from peft_materialize.merge.outputs.model_card import EVALUATION
from peft_materialize.merge.outputs.target import refuse_inputs
from peft_materialize.merge.pipeline import Result
from peft_materialize.merge.publish import find_published, publish_folder

from .card import model_card
from .evidence import Evidence, evaluation_json
from .models import Model, ModelSource
from .scoring import Scorer, SmallerVerdict
from .settings import Shipment

REPORT = "report.html"


@dataclass(frozen=True)
class Shipped:
    """What `ship` published."""

    name: str  # of the checkpoint's row
    path: Path | None  # None for a bucket or the Hub
    url: str | None
    cached: bool  # whether it was there already
    visibility: str | None  # of a Hub repo: "private" or "public"
    evaluation: dict[str, Any] = field(repr=False)  # the content of evaluation.json
    manifest: dict[str, Any] = field(repr=False)
    findings: list[Finding] = field(repr=False)


def run_ship(shipment: Shipment, progress: Progress) -> Shipped:
    """Publish the pick with its card. Every refusal leaves the destination as it was."""
    destination = _destination(shipment)
    comparison = compare_folders(
        shipment.folders, shipment.directions, WhatToCompare(shipment.target, shipment.guard), shipment.policy, True
    )
    comparison.require_scores(shipment.policy)
    comparison.enforce(shipment.policy)
    row = _chosen_row(comparison, shipment.checkpoint)
    shipping = _Shipping(shipment, comparison, row, progress)
    shipping.gate([*comparison.findings, *_doubts_of_choice(comparison, row)])
    for sentence in comparison.sentences():
        progress.on_note(sentence)

    with os_errors():
        source = ModelSource(row, shipment, progress)
        scorer = shipping.scorer_for(source)
        _check_destination(destination, source, progress)

        # A rerun finds its model at the destination, and then merges, converts and scores nothing.
        model = None if source.merge.recipe.verify else source.recall()
        smaller = scorer.recall(model) if scorer and model else None
        if model and (smaller or not scorer):
            shipping.gate(smaller.findings if smaller else [])
            evaluation, extra = shipping.documents(model, source.method, smaller)
            result = find_published(extra, model.manifest, destination, progress)
            if result:
                return shipping.finish(result, evaluation, smaller)

        with source.built() as (model, folder):
            smaller = scorer.score(model, folder, progress) if scorer else None
            if smaller:
                shipping.gate([*smaller.findings, *input_findings(row.results)])  # the task may have changed meanwhile
            evaluation, extra = shipping.documents(model, source.method, smaller)
            result = publish_folder(folder, extra, model.manifest, destination, progress)
        return shipping.finish(result, evaluation, smaller)


class _Shipping:
    """Keeps the findings of one `ship`, which go through the gate and into the card."""

    def __init__(self, shipment: Shipment, comparison: Comparison, row: Row, progress: Progress) -> None:
        self._shipment = shipment
        self._comparison = comparison
        self._row = row
        self._progress = progress
        self._findings: list[Finding] = []

    def gate(self, findings: Sequence[Finding]) -> None:
        """Raise if the policy refuses one of these findings, and otherwise report those that are new."""
        new = [found for found in self._shipment.policy.enforce(findings) if found not in self._findings]
        self._findings += new
        self._progress.report(new)

    def scorer_for(self, source: ModelSource) -> Scorer | None:
        """Return what scores a smaller model. A model that is not smaller has its scores already."""
        if not source.method:
            return None
        if not self._shipment.sweep.to_run:
            self.gate(
                [finding("unscored", "the smaller model would ship with no score, since no evaluation was given")]
            )
            return None
        scorer = Scorer(self._shipment, self._comparison, self._row, source.method, source.folder)
        self.gate(list(scorer.differences()))
        return scorer

    def documents(
        self, model: Model, method: str | None, smaller: SmallerVerdict | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Return the content of evaluation.json, and the files that go beside the model."""
        findings = [*self._findings, *model.manifest.findings]
        evaluation = evaluation_json(Evidence(self._comparison, self._row, model, method, smaller, findings))
        extra = {CARD: model_card(evaluation, model.origin), EVALUATION: json_bytes(evaluation)}
        if self._shipment.with_report:
            page = sweep_html(self._shipment.folders, self._comparison, self._shipment.policy)
            extra[REPORT] = page.encode(errors="replace")
        return evaluation, extra

    def finish(self, result: Result, evaluation: dict[str, Any], smaller: SmallerVerdict | None) -> Shipped:
        for sentence in smaller.sentences if smaller else ():
            self._progress.on_note(sentence)
        findings = list(dict.fromkeys([*self._findings, *result.findings]))
        return Shipped(
            self._row.name,
            result.path,
            result.url,
            result.cached,
            result.visibility,
            evaluation,
            result.manifest,
            findings,
        )


def _destination(shipment: Shipment) -> Recipe:
    """Return a recipe that says only where to write, and what may pass."""
    shared = {name: shipment.merge_options.get(name) for name in ("strict", "accept", "token", "workers", "rehash")}
    return make_recipe(shipment.destination | shared | {"adapter": "the pick"})


def _check_destination(destination: Recipe, source: ModelSource, progress: Progress) -> None:
    """Raise now, and not after an hour of quantizing, if the destination cannot take the model."""
    if destination.output:
        refuse_inputs(destination.output, source.merge)
        if (destination.output / OUTCOME).exists():
            raise MaterializeError(f"{destination.output} is a row of a sweep's results", "choose another output path")
    find_published({}, source.placeholder(), destination, progress)


def _chosen_row(comparison: Comparison, name: str | None) -> Row:
    """Return the pick's row, or the one that --checkpoint names."""
    rows = {row.name: row for row in comparison.stored}
    if name is None:
        return rows[comparison.shippable().name]
    assert comparison.decision
    scored = list(comparison.decision.guards)
    hint = f"give one of: {listed(scored or ['none'], 30)}"
    if name not in rows:
        raise MaterializeError(f"there is no row {name}", hint)
    if name not in scored:
        raise CheckFailed(
            f"{name} is no trained checkpoint with a whole score on {comparison.decision.verdict.metric}", hint
        )
    return rows[name]


def _doubts_of_choice(comparison: Comparison, row: Row) -> Iterator[Finding]:
    """Yield what speaks against a row that the user chose. The pick has none of this."""
    decision = comparison.decision
    assert decision
    results = decision.guards[row.name]
    reasons = [result.sentence for result in results if not result.passed][:1]
    if comparison.has_base and decision.verdict.vs_base.get(row.name) != "better":
        reasons.append(f"It is not shown to beat the base on {decision.verdict.metric}.")
    if reasons:
        yield finding("chosen-by-hand", f"{row.name}: {' '.join(reasons)}")
    if row.name != decision.verdict.best:
        yield from guard_doubts(results)
