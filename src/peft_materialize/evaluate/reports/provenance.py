"""Where the scores came from: the base, each evaluation's command and harness, and the date."""

from collections.abc import Sequence
from dataclasses import dataclass

from peft_materialize.evaluate.results.rows import Row
from peft_materialize.merge.manifest import MergeManifest, read_manifest

from .redaction import command_without_secrets, without_secrets


@dataclass(frozen=True)
class EvaluationFacts:
    """What the page says of one evaluation. Its command has no secrets."""

    name: str
    command: str
    harnesses: str  # as in "lm-eval 0.4.13"
    dates: str


def bases_of(rows: Sequence[Row]) -> list[str]:
    """Return the base of each results folder, with its commit if it came from the Hub."""
    bases = {}
    for row in rows:
        if row.results not in bases and row.current:
            manifest = read_manifest(row.current[0].folder)
            if isinstance(manifest, MergeManifest) and manifest.base_model:
                commit = f" at {manifest.base_commit}" if manifest.base_commit else ""
                bases[row.results] = without_secrets(manifest.base_model) + commit
    return list(dict.fromkeys(bases.values()))


def evaluations_of(rows: Sequence[Row]) -> list[EvaluationFacts]:
    """Return one entry for each name and command among the evaluations that are not outdated."""
    groups: dict[tuple[str, tuple[str, ...]], tuple[set[str], set[str]]] = {}
    for row in rows:
        for evaluated in row.current:
            outcome = evaluated.outcome
            harnesses, dates = groups.setdefault((outcome.evaluation or "", tuple(outcome.command)), (set(), set()))
            harnesses.update(f"{name} {version}" for name, version in evaluated.scores.harnesses.items())
            dates.add((outcome.finished or outcome.started)[:10])
    facts = []
    for (name, command), (harnesses, dates) in groups.items():
        span = " to ".join(dict.fromkeys([min(dates), max(dates)]))
        facts.append(EvaluationFacts(name, command_without_secrets(command), ", ".join(sorted(harnesses)), span))
    return facts
