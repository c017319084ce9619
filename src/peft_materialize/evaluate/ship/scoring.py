"""Running the sweep's evaluations on a smaller model's very files, and judging it as its checkpoint was judged.

Its row lies in `<results>/.shipped/`, where no sweep and no `compare` looks, so it never competes for the pick.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import holds_weights
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.evaluators.command import check_command, unfilled
from peft_materialize.evaluate.attempts.evaluators.evaluation import CommandFailed, Evaluation, run_evaluation
from peft_materialize.evaluate.attempts.evaluators.items import Selection
from peft_materialize.evaluate.decide.compare import columns_of
from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.decide.guards import GuardResult
from peft_materialize.evaluate.decide.pick import decide, guard_doubts
from peft_materialize.evaluate.decide.significance import are_paired
from peft_materialize.evaluate.decide.verdict import Verdict, judge
from peft_materialize.evaluate.harnesses.questions import harness_difference, question_difference
from peft_materialize.evaluate.inputs.function_inputs import function_task
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.snapshots import SnapshotStore
from peft_materialize.evaluate.inputs.task import changed_words, command_task, has_same_command
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.outcome import LOG
from peft_materialize.evaluate.results.rows import Evaluated, Row
from peft_materialize.evaluate.results.store import read_scores, with_scores
from peft_materialize.evaluate.scheduling.executors.local_executor import gpu_slots
from peft_materialize.serve.vllm.launcher.installation import vllm_package
from peft_materialize.serve.vllm.launcher.server import FolderServer, Launch

from .gain import GainKept, gain_kept
from .models import Model
from .settings import Shipment

_DONE = ".done"  # beside an evaluation's folder, which its command may clear
_LINES_SHOWN = 8


@dataclass(frozen=True)
class SmallerVerdict:
    """How the smaller model stands against the base."""

    name: str  # of its row
    verdicts: dict[str, Verdict]  # by metric, the target's too
    beats_base: bool
    guards: list[GuardResult]
    gain_kept: GainKept | None
    findings: list[Finding]
    sentences: list[str]


class Scorer:
    """Opening one checks that the given evaluations are the sweep's own, before any slow work."""

    def __init__(self, shipment: Shipment, comparison: Comparison, row: Row, method: str, folder: Path) -> None:
        """`folder` gets the scores."""
        self._shipment = shipment
        self._sweep = shipment.sweep
        self._comparison = comparison
        self._row = row
        self._folder = folder
        self.name = f"{row.name}-{'converted' if method == 'convert' else method}"
        self._pairs = self._paired_evaluations()
        commands = [evaluation.command for evaluation, _ in self._pairs if not evaluation.function]
        self._serves = self._sweep.serve or any("{url}" in unfilled(command, {}) for command in commands)
        if not comparison.base_of.get(row.name):
            raise MaterializeError(
                "a smaller model is judged against the base, which has no scores", "sweep with --include-base"
            )
        if self._sweep.executor != "local":
            raise MaterializeError(
                "ship scores its model on this machine", "run it on a GPU node, with --executor local"
            )
        for command in commands:
            check_command(command)
        if self._serves:
            vllm_package()
            Launch(self._sweep.vllm_args)  # which refuses the flags that are ours to set

    def _paired_evaluations(self) -> list[tuple[Evaluation, Evaluated]]:
        """Pair each given evaluation with the checkpoint's own. Those of the target and the guards must be given."""
        own = {evaluated.outcome.evaluation or None: evaluated for evaluated in self._row.current}
        given = {evaluation.name: evaluation for evaluation in self._sweep.to_run}
        if list(given) == [None] and len(own) == 1:  # a lone command needs no name
            given = dict.fromkeys(own, given[None])
        decision = self._comparison.decision
        assert decision
        deciding = {*decision.target.weights, *(task.name for guard in decision.guarded for task in guard.tasks)}
        needed = [name for name, evaluated in own.items() if deciding & evaluated.scores.metrics.keys()]
        missing = [name or "with no name" for name in needed if name not in given]
        if missing:
            raise MaterializeError(
                f"the evaluation {listed(missing)} decides the pick, and was not given",
                "pass the sweep's own --config, with every evaluation that holds the target or a guard",
            )
        return [(evaluation, own[name]) for name, evaluation in given.items() if name in own]

    def differences(self) -> Iterator[Finding]:
        """Yield a finding for each given evaluation that is not the one that scored the checkpoint."""
        for evaluation, evaluated in () if self._sweep.keep_scores else self._pairs:
            reason = _difference(evaluation, evaluated, self._row.results)
            if reason:
                subject = f"the evaluation {evaluation.name}" if evaluation.name else "the evaluation"
                yield finding("other-evaluation", f"{subject} is not the one that scored {self._row.name}: {reason}")

    def _stem(self, model: Model, evaluation: Evaluation, evaluated: Evaluated) -> str:
        """Return the start of the name of a folder that holds these very scores."""
        files = {name: record.sha256 for name, record in model.manifest.files.items()}
        variables = function_task(evaluation.function).variables if evaluation.function else {}
        task = [evaluation.command, variables, self._sweep.vllm_args, self._serves, evaluated.outcome.inputs]
        return f"{evaluated.outcome.evaluation or 'scores'}-{digest_of([files, task, evaluated.outcome.started])[:12]}"

    def _finished(self, stem: str) -> Path | None:
        marks = sorted(self._folder.glob(f"{stem}-*{_DONE}"), key=lambda mark: mark.stat().st_mtime_ns)
        folders = [mark.with_name(mark.name.removesuffix(_DONE)) for mark in marks]
        return next((folder for folder in reversed(folders) if folder.is_dir()), None)

    def recall(self, model: Model) -> SmallerVerdict | None:
        """Return the verdict, if an earlier `ship` ran every evaluation on these very files."""
        found = [self._finished(self._stem(model, *pair)) for pair in self._pairs]
        folders = [folder for folder in found if folder]
        if self._sweep.redo or len(folders) < len(found):
            return None
        return self._judge(model, folders)

    def score(self, model: Model, source: Path, progress: Progress) -> SmallerVerdict:
        """Run each evaluation that has not yet run on these files, which lie in `source`."""
        slot = gpu_slots(1, self._sweep.num_gpus)[0]
        values = {"model": str(source), "name": self.name}
        self._folder.mkdir(parents=True, exist_ok=True)
        folders = []
        with ExitStack() as stack:
            for evaluation, evaluated in self._pairs:
                stem = self._stem(model, evaluation, evaluated)
                folder = None if self._sweep.redo else self._finished(stem)
                if not folder:
                    if self._serves and "url" not in values:
                        values |= self._start_server(source, slot, stack, progress)
                    folder = self._folder / f"{stem}-{os.urandom(4).hex()}"  # no other process writes to it
                    progress.on_note(f"scoring {self.name}; the results are in {folder}")
                    _run(evaluation, values, folder, slot, progress)
                folders.append(folder)
        return self._judge(model, folders)

    def _start_server(
        self, source: Path, slot: Mapping[str, str], stack: ExitStack, progress: Progress
    ) -> dict[str, str]:
        log = self._folder / "vllm.log"
        progress.on_note(f"starting vLLM; its output is in {log}")
        with log.open("ab") as output:
            server = FolderServer(source, Launch(self._sweep.vllm_args, env=slot), output)
        stack.callback(server.stop)
        server.wait_until_ready(f"in {log}", progress)
        return {"url": server.client.url, "model": server.name, "tokenizer": str(source)}

    def _read_row(self, model: Model, folders: list[Path]) -> tuple[Row, list[Finding]]:
        """Return the smaller model's row, and what is wrong with its scores beside the checkpoint's own."""
        # A conversion to 16 bits may lose nothing, and then rightly gives the very same losses.
        size = sum(record.size for name, record in model.manifest.files.items() if holds_weights(name))
        is_quantized = size < 2 * model.manifest.param_count
        evaluations = []
        findings: list[Finding] = []
        for (_, full), folder in zip(self._pairs, folders, strict=True):
            scores = read_scores(folder)
            scores = scores.named(full.outcome.evaluation) if full.outcome.evaluation else scores
            findings += scores.findings
            if reason := question_difference(scores, full.scores):
                findings.append(
                    finding("other-questions", f"it was asked other questions than {self._row.name}: {reason}")
                )
            if reason := harness_difference(scores, full.scores):
                findings.append(finding("harness-changed", f"{reason} as {self._row.name} did"))
            if is_quantized and scores.loss_digests.items() & full.scores.loss_digests.items():
                findings.append(finding("cached-answers", f"every loss is exactly {self._row.name}'s, at full size"))
            outcome = replace(full.outcome, name=self.name, status="ok", parts=UNSET, findings=[])
            evaluations.append(Evaluated(folder, with_scores(outcome, scores), scores))
        row = Row(self.name, self._row.results, evaluations, is_base=False, directions=self._row.directions)
        return row, [replace(found, message=f"{self.name}: {found.message}") for found in findings]

    def _judge(self, model: Model, folders: list[Path]) -> SmallerVerdict:
        """The smaller model takes its checkpoint's place among the rivals, so that its tests allow for the choice."""
        comparison = self._comparison
        full = self._row.name
        name = self.name
        assert comparison.decision
        target = comparison.decision.target
        guards = comparison.decision.guarded
        row, findings = self._read_row(model, folders)
        columns = columns_of([*comparison.stored, row], self._shipment.directions)
        base = comparison.base_of[full]
        base_of = {(name if rival == full else rival): own for rival, own in comparison.base_of.items()}
        decision = decide(target, guards, columns, base_of)
        verdict = decision.verdict
        if name not in verdict.rows or base is None:
            self._shipment.policy.enforce(findings)
            raise CheckFailed(f"{name} has no score on {target.name}", f"see the logs in {self._folder}")
        verdicts = {
            metric: judge(columns[metric], {name: base}, metrics=len(comparison.metrics))
            for metric in comparison.metrics.keys() & row.scores().keys()
        }
        smaller = verdict.rows[name]
        full_size = verdict.rows[full]
        kept = gain_kept(smaller, full_size, verdict.rows[base])
        scores = f"{name} has {verdict.score_of(name)} on {target.name}, against {verdict.score_of(full)} at full size"
        scores += f" and the base's {verdict.score_of(base)}"
        beats_base = verdict.vs_base.get(name) == "better"
        if not beats_base:
            findings.append(finding("gain-lost", f"{scores}, and is not shown to beat the base"))
        results = decision.guards[name]
        findings += [finding("guard-failed", f"{name}: {result.sentence}") for result in results if not result.passed]
        findings += guard_doubts(results)
        if smaller.missing > full_size.missing:
            findings.append(finding("samples-missing", f"{name} had {smaller.missing} samples fewer than others"))
        if full_size.paired and not are_paired(smaller, full_size):
            findings.append(finding("not-paired", f"{name} is not compared in pairs with {full}"))
        sentences = [f"{scores}." + (f" It keeps {kept} of the gain." if kept else "")]
        sentences += [result.sentence for result in results if result.passed][:_LINES_SHOWN]
        return SmallerVerdict(name, verdicts | {target.name: verdict}, beats_base, results, kept, findings, sentences)


def _difference(evaluation: Evaluation, evaluated: Evaluated, results: Path) -> str | None:
    """Say how an evaluation differs from the one that gave these scores, or return None."""
    attempt = evaluated.attempt
    assert attempt
    old = attempt.task
    new = function_task(evaluation.function) if evaluation.function else command_task(evaluation.command)
    if not has_same_command(old, new):
        return changed_words(old.command, new.command)
    shared = (old.variables.keys() & new.variables.keys()) - attempt.variables_after.keys()
    changed = sorted(name for name in shared if old.variables[name] != new.variables[name])
    if not changed and old.directory and old.directory != new.directory:
        # `compare` has checked the files of the sweep's folder. In this one, the same words may name others.
        snapshots = SnapshotStore(results)
        listing = InputReader(replace(old, directory=new.directory), results).read()
        changed = [
            change.key
            for change in snapshots.changes(attempt.after, snapshots.add(listing))
            if change.old and change.new
        ]
    return f"{listed(changed)} differs" if changed else None


def _run(
    evaluation: Evaluation, values: Mapping[str, str], folder: Path, slot: Mapping[str, str], progress: Progress
) -> None:
    """Run one evaluation into a new folder, and mark it as done if it left scores."""
    folder.mkdir()
    log_path = folder.with_name(f"{folder.name}.{LOG}")
    selection = Selection()
    try:
        with log_path.open("wb") as log:
            run_evaluation(evaluation, {**values, "results": str(folder)}, selection, slot, Path.cwd(), log, progress)
    except CommandFailed as error:
        lines = log_path.read_text(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
        message = "\n  ".join(
            [f"{values['name']} could not be scored: {error.message}", *(line[-300:] for line in lines)]
        )
        raise CheckFailed(message, "mend that, and ship again") from error
    scores = read_scores(folder)
    if scores.metrics and all(found.severity != "wrong" for found in scores.findings):
        folder.with_name(folder.name + _DONE).touch()
