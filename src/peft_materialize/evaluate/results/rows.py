"""A results folder's rows: each one's evaluations, judged together and joined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.findings import Finding, Policy, finding
from peft_materialize.common.findings.catalogue.scores import OF_ROWS

from .directions import Directions, read_directions
from .folders import named_evaluations, parked_rows
from .memory import Latest, Memory, changed_inputs, read_memory
from .outcome import BASE, Outcome, Status, read_outcome
from .scores import Score, Scores
from .store import scores_of, with_scores

# A row shows the first of these that one of its evaluations has.
_STATUSES: tuple[Status, ...] = ("failed", "interrupted", "running", "skipped", "dropped", "partial", "ok", "outdated")


@dataclass
class Evaluated:
    """One evaluation of one row."""

    folder: Path
    outcome: Outcome
    scores: Scores = field(default_factory=Scores)
    why_outdated: str | None = None


@dataclass
class Row:
    name: str  # with several results folders, it starts with its folder's name, and so does its run
    results: Path
    evaluations: list[Evaluated]
    is_base: bool
    label: str | None = None  # of its results folder, if there are several
    directions: Directions = field(default_factory=Directions)

    @property
    def current(self) -> list[Evaluated]:
        return [one for one in self.evaluations if not one.why_outdated]

    def scores(self, partial: bool = False) -> dict[str, Score]:
        """Those that compete. Only a race asks for the `partial` ones too."""
        wanted = ("ok", "partial", "dropped") if partial else ("ok",)
        counted = (one for one in self.current if one.outcome.status in wanted)
        return {name: score for one in counted for name, score in one.scores.metrics.items()}

    def joined(self) -> Outcome:
        """As the table shows it."""
        shown = [one.outcome for one in self.current or self.evaluations]
        lead = min(shown, key=lambda one: _STATUSES.index(one.status))
        scored = [one for one in shown if one.status in ("ok", "outdated")]
        metrics = {name: value for one in scored for name, value in one.metrics.items()}
        lower = {name: True for one in scored for name in one.lower_is_better}
        lower |= {name: False for one in scored for name in one.higher_is_better or ()}
        lower |= {name: said for name in metrics if (said := self.directions.is_lower(name)) is not None}
        named = {str(one.outcome.evaluation): one.outcome for one in self.evaluations if one.outcome.evaluation}
        return replace(
            lead.with_findings(found for one in shown for found in one.findings),
            name=self.name,
            run="--".join(filter(None, [self.label, lead.run or None])) or UNSET,
            evaluation=UNSET,
            evaluations=named or UNSET,
            metrics=metrics,
            stderr={name: value for one in scored for name, value in (one.stderr or {}).items()},
            n={name: value for one in scored for name, value in (one.n or {}).items()},
            lower_is_better=[name for name, is_lower in lower.items() if is_lower],
            higher_is_better=[name for name, is_lower in lower.items() if not is_lower],
        )


def stored_evaluations(results: Path) -> list[Evaluated]:
    """The base, then by run and step. Those of earlier sweeps, and of checkpoints since deleted, are among them."""
    found: dict[str, Evaluated] = {}
    rows = sorted(path for path in results.glob("*") if not path.name.startswith(".") and path.is_dir())
    for row in [*rows, *parked_rows(results)]:
        for folder, outcome in [(row, read_outcome(row)), *named_evaluations(row).items()]:
            # A folder that the user has copied or renamed counts only while none has the row's own name.
            if outcome and (outcome.label not in found or folder.as_posix().endswith(f"/{outcome.label}")):
                found[outcome.label] = Evaluated(folder, outcome)
    return sorted(found.values(), key=lambda one: _place(one.outcome))


def _place(outcome: Outcome) -> tuple[bool, str, int, float, str, str]:
    return outcome.name != BASE, outcome.run or "", outcome.step, outcome.scale or 0, outcome.name, outcome.label


def _why_outdated(outcome: Outcome, memory: Memory) -> str | None:
    if not (latest := memory.latest.get(outcome.evaluation or "")):
        return None
    if outcome.base_id and latest.base_ids and outcome.base_id not in latest.base_ids:
        return "it had another base, first stage or merge options"
    if outcome.command != latest.command:
        return "it had another command"
    changed = changed_inputs(outcome, latest.inputs, memory.written)
    changed = [name for name in changed if name in latest.inputs or not latest.some_inputs]
    return f"{changed[0]} has changed since" if changed else None


def _mark_outdated(stored: Sequence[Evaluated], memory: Memory) -> None:
    """A row that failed is never outdated if it came after the latest success: its sweep may have had no other."""
    finished = [one.outcome for one in stored if one.outcome.is_evaluated or one.outcome.parts]
    finished.sort(key=lambda outcome: outcome.started, reverse=True)
    for outcome in finished:  # a folder of an older release remembers no sweep
        latest = Latest(
            outcome.command, outcome.inputs, list(filter(None, [outcome.base_id or ""])), bool(outcome.some_inputs)
        )
        memory.latest.setdefault(outcome.evaluation or "", latest)
    for one in stored:
        is_new_failure = not one.outcome.is_evaluated and (not finished or one.outcome.started >= finished[0].started)
        one.why_outdated = None if is_new_failure else _why_outdated(one.outcome, memory)
    # Of one row's evaluations, those count that had the same model as its newest.
    models: dict[str, object] = {}
    for one in sorted(stored, key=lambda one: one.outcome.started, reverse=True):
        name, key = one.outcome.name, one.outcome.key
        if key and name != BASE and not one.why_outdated and key != models.setdefault(name, key):
            one.why_outdated = "its checkpoint was saved again, or merged in another way"


def _audit(current: Sequence[Evaluated]) -> Iterator[tuple[Evaluated, Finding]]:
    """What shows only when evaluations are set side by side."""
    ran = [one for one in current if one.outcome.is_evaluated or one.outcome.status in ("partial", "dropped")]
    code = "no-score" if any(one.scores.metrics for one in ran) else "nothing-scored"
    first_with: dict[tuple[object, ...], Outcome] = {}
    for one in sorted(ran, key=lambda one: one.outcome.finished or ""):
        if not one.scores.metrics:
            yield one, finding(code, f"the command left no scores in {one.folder}")
        for name, digest in one.scores.loss_digests.items() if one.outcome.weights_id else ():
            first = first_with.setdefault((one.outcome.evaluation, name, digest), one.outcome)
            if first.weights_id != one.outcome.weights_id:
                message = f"every loss of {name} is exactly {first.name}'s, though their weights differ"
                yield one, finding("cached-answers", message)
                break


def read_rows(results: Path, policy: Policy, label: str | None = None, samples: bool = True) -> list[Row]:
    """Without `samples`, only the outcomes are read, as they were stored."""
    stored = stored_evaluations(results)
    _mark_outdated(stored, read_memory(results))
    current = [one for one in stored if not one.why_outdated]
    if samples:
        for one in current:
            if one.outcome.is_evaluated or one.outcome.parts:
                one.scores = scores_of(one.folder, one.outcome)
                one.outcome = with_scores(one.outcome, one.scores).with_findings((), replacing=OF_ROWS)
        for one, found in list(_audit(current)):
            one.outcome = one.outcome.with_findings([found])
        for one in current:
            one.outcome = one.outcome.judged(policy)
    rows: dict[str, Row] = {}
    directions = read_directions(results)
    for one in stored:
        if one.why_outdated:
            one.outcome = replace(one.outcome, status="outdated", refused=UNSET, error=None)
        name = f"{label}--{one.outcome.name}" if label else one.outcome.name
        rows.setdefault(name, Row(name, results, [], one.outcome.name == BASE, label, directions)).evaluations += [one]
    return list(rows.values())
