"""evaluation.json: why this checkpoint was chosen, in a form that may be published.

It holds names, numbers and hashes. No prompt, answer, command, message or path is ever put into it.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from peft_materialize.common.findings import Finding
from peft_materialize.common.version import __version__
from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.decide.guards import GuardResult
from peft_materialize.evaluate.decide.verdict import Verdict
from peft_materialize.evaluate.results.rows import Row

from .models import Model
from .scoring import SmallerVerdict

SCHEMA = "materialize_evaluation_v1"


@dataclass(frozen=True)
class Evidence:
    """All that `ship` knows of the model that it is about to publish."""

    comparison: Comparison
    row: Row
    model: Model
    method: str | None  # of making it smaller: "fp8" or "convert"
    smaller: SmallerVerdict | None  # None also for a smaller model that was not scored
    findings: Sequence[Finding]


def _score(verdict: Verdict | None, name: str | None) -> dict[str, Any] | None:
    if not verdict or not name or name not in verdict.rows:
        return None
    row = verdict.rows[name]
    return {"value": row.value, "stderr": row.stderr, "n": row.n}


def _guard(result: GuardResult) -> dict[str, Any]:
    return {key: value for key, value in asdict(result).items() if key != "name"}


def _scores(evidence: Evidence) -> list[dict[str, Any]]:
    """Return each metric's scores, the target's first. `shipped` is null for files that were not scored."""
    comparison = evidence.comparison
    name = evidence.row.name
    smaller = evidence.smaller
    shown_first = {*comparison.headline, *comparison.deciding}
    entries = []
    for verdict in comparison.columns(dict.fromkeys([*comparison.deciding, *comparison.headline, *comparison.metrics])):
        if name not in verdict.rows:
            continue
        shipped = _score(verdict, name)
        vs_base = verdict.vs_base.get(name)
        if smaller and verdict.metric in smaller.verdicts:
            own = smaller.verdicts[verdict.metric]
            shipped = _score(own, smaller.name)
            vs_base = own.vs_base.get(smaller.name)
        elif evidence.method:
            shipped = vs_base = None
        entries.append(
            {
                "metric": verdict.metric,
                "lower_is_better": verdict.lower_is_better,
                "is_subtask": verdict is not comparison.lead and verdict.metric not in shown_first,
                "base": _score(verdict, comparison.base_of.get(name)),
                "checkpoint": _score(verdict, name),
                "shipped": shipped,
                "vs_base": vs_base,
            }
        )
    return entries


def _smaller(evidence: Evidence) -> dict[str, Any] | None:
    if not evidence.method:
        return None
    smaller = evidence.smaller
    if not smaller:
        return {"method": evidence.method, "scored": False, "gain_kept": None, "beats_base": None, "guards": []}
    return {
        "method": evidence.method,
        "scored": True,
        "gain_kept": asdict(smaller.gain_kept) if smaller.gain_kept else None,
        "beats_base": smaller.beats_base,
        "guards": [_guard(result) for result in smaller.guards],
    }


def evaluation_json(evidence: Evidence) -> dict[str, Any]:
    """Return the content of evaluation.json. The same results always give the same content."""
    comparison = evidence.comparison
    row = evidence.row
    model = evidence.model
    decision = comparison.decision
    outcome = row.joined()
    assert decision
    target = decision.verdict
    standing = target.vs_base.get(row.name)
    scores = [evaluated.scores for evaluated in row.current]
    return {
        "schema": SCHEMA,
        "base": {"name": model.origin.name, "hub_id": model.origin.hub_id, "commit": model.manifest.base_commit},
        "checkpoint": {"name": row.name, "step": outcome.step, "scale": outcome.scale or None},
        "is_pick": row.name == target.best,
        "pick": target.best,
        "target": target.metric,
        "beats_base": standing and standing == "better",
        "checkpoints_compared": len(comparison.base_of),
        "scores": _scores(evidence),
        "guards": [_guard(result) for result in decision.guards[row.name]],
        "excluded": list(dict.fromkeys(result.name for result in decision.excluded)),
        "ties": [{"name": name, "behind_at_most": target.behind_at_most.get(name)} for name in target.tied_with],
        "smaller": _smaller(evidence),
        "findings": sorted({found.code for found in evidence.findings if found.severity != "note"}),
        "evaluated": (outcome.finished or outcome.started)[:10],
        "harnesses": {name: version for own in scores for name, version in own.harnesses.items()},
        "task_versions": {task: facts.get("version") for own in scores for task, facts in own.tasks.items()},
        "versions": {"peft-materialize": __version__},
        "hashes": {
            "scored_merge": model.scored_key,
            "adapter_sha256": model.manifest.adapter_sha256,
            "files": {name: record.sha256 for name, record in model.manifest.files.items()},
        },
    }
