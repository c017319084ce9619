"""Doing one job: prepare the row's model, run its evaluations, record their attempts, and only then free the model."""

import dataclasses
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.disk import list_files, replace_file
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, Refused
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.harnesses.warm.pool import WarmHarnesses
from peft_materialize.evaluate.inputs.function_inputs import function_task
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.snapshots import Snapshot, SnapshotStore
from peft_materialize.evaluate.results.attempts import Attempt, History, last_attempts, new_id
from peft_materialize.evaluate.results.folders import RowFolders
from peft_materialize.evaluate.results.losses import keep_losses
from peft_materialize.evaluate.results.model_identity import WantedModel, todays_findings, weights_id
from peft_materialize.evaluate.results.outcome import BASE, LOG, Outcome, Timings, write_outcome
from peft_materialize.evaluate.results.scores import AnswerCounts, Items
from peft_materialize.evaluate.results.store import attempted_items, read_items, with_answers, without, write_items
from peft_materialize.evaluate.runs.contents import is_deleted
from peft_materialize.merge.checks.prompts import read_prompts
from peft_materialize.merge.manifest import parse_manifest, read_manifest
from peft_materialize.merge.pipeline import Merge, open_merge

from .evaluators.evaluation import CommandFailed, Finished, TimedOut, run_evaluation
from .evaluators.items import Selection
from .job import Answer, Assignment, Job, RowModel, now
from .models.base_copy import BaseCopy
from .models.provider import Prepared, Provider, RowProgress
from .reuse import close_killed_attempts, find_scores, record_reuse, reusing, runs_behind, show, with_todays_scores

_TAIL_LINES = 8
_TAIL_BYTES = 8192
_LONGEST_LINE = 300


@dataclasses.dataclass
class Machine:
    """What the jobs of one sweep share on one machine."""

    sweep: str  # its id
    history: History
    snapshots: SnapshotStore
    provider: Provider
    harnesses: WarmHarnesses
    readers: dict[str | None, InputReader] = dataclasses.field(default_factory=dict)
    base_copy: BaseCopy = dataclasses.field(default_factory=BaseCopy)

    def reader(self, assignment: Assignment) -> InputReader:
        name = assignment.evaluation.name
        if name not in self.readers:
            self.readers[name] = InputReader(assignment.task, self.history.results)
        return self.readers[name]

    def read_inputs(self, assignment: Assignment) -> Snapshot:
        snapshot = self.snapshots.add(self.reader(assignment).read())
        self.snapshots.save(snapshot)
        return snapshot

    def close(self) -> None:
        with closing(self.base_copy), closing(self.provider):
            self.harnesses.close()


class RowRun:
    """Call `prepare`, then `evaluate` if it says so, and `finish` in any case. The row must be claimed."""

    def __init__(self, job: Job, machine: Machine, progress: Progress) -> None:
        self.job = job
        self._machine = machine
        self._progress = RowProgress(progress)
        self._runs = [_EvaluationRun(job, assignment, machine, self._progress) for assignment in job.assignments]
        self._held = ExitStack()
        self._prepared: Prepared | None = None

    @property
    def answers(self) -> list[Answer]:
        return [run.answer for run in self._runs]

    def _close_killed_attempts(self) -> None:
        """Take over the cache entries that a killed sweep has built for this row."""
        machine, row = self._machine, self.job.row
        if not machine.history.open_ids(row.name):
            return
        inputs = {assignment.evaluation.name: machine.read_inputs(assignment) for assignment in self.job.assignments}
        for attempt in close_killed_attempts(machine.history, row.name, row.recipe.policy, inputs):
            if attempt.cache_entry:
                machine.provider.adopt(attempt.cache_entry)

    def prepare(self) -> bool:
        """Return whether anything is to run. If not, `answers` are final."""
        row, provider = self.job.row, self._machine.provider
        recipe = row.recipe
        try:
            with os_errors(self._machine.history.results / row.name):
                self._close_killed_attempts()
                for assignment, run in zip(self.job.assignments, self._runs, strict=True):
                    if not assignment.reusable:  # it will run, so these need not wait until the inputs are hashed
                        self._machine.harnesses.start(run.command, self._progress)
                        self._machine.base_copy.ensure(recipe, self._progress)
                merge = open_merge(recipe, self._progress)
                model = WantedModel.of(merge, is_base=row.name == BASE, ignoring_scale=row.scale is not None)
                check = digest_of([recipe.tolerance, read_prompts(recipe.prompts)]) if recipe.verify else None
                for run in self._runs:
                    run.look_up(model)
                due = [run for run in self._runs if run.is_due]
                for run in due:
                    run.open(merge.key if provider.will_own(merge.key) else None)
                    self._machine.harnesses.start(run.command, self._progress)
                if due or any(run.lacks_check(check) for run in self._runs):
                    self._machine.base_copy.ensure(recipe, self._progress)
                    began = time.monotonic()
                    self._prepared = self._held.enter_context(provider.prepare(merge))
                    for run in due:
                        run.describe(self._prepared)
                    for run in due[:1]:
                        run.add_time(Timings(model=time.monotonic() - began))
                for run in self._runs:
                    run.confirm(check)
            return bool(due)
        except Cancelled:
            raise
        except MaterializeError as error:
            if not is_deleted(row.source):
                time.sleep(0.5)  # a trainer that is deleting the checkpoint takes a moment over it
            for run in self._runs:
                run.fail(error, is_lost=is_deleted(row.source))
            return False

    def give_up(self, error: MaterializeError) -> None:
        """Fail each evaluation that the job's lost workers have not finished."""
        with os_errors(self._machine.history.results / self.job.row.name):
            self._close_killed_attempts()
        for run in self._runs:
            run.take_finished()
            run.fail(error, is_lost=False)

    def evaluate(self, slot: Mapping[str, str]) -> None:
        """`slot` is added to each command's environment."""
        assert self._prepared
        for run in self._runs:
            if run.is_due and not self._progress.cancelled.is_set():
                run.evaluate(self._prepared, slot)
                run.record()

    def finish(self) -> None:
        history, row = self._machine.history, self.job.row.name
        with self._held:
            for run in self._runs:
                run.record()
        with os_errors(history.folder(row)):
            for key in {run.model_key for run in self._runs if run.model_key}:
                self._machine.provider.free(key)
            for run in self._runs:
                if run.was_opened:
                    history.close(row, run.answer.attempt.id)


class _EvaluationRun:
    """One request: finding that it is done, or running it and recording how it ended."""

    def __init__(self, job: Job, assignment: Assignment, machine: Machine, progress: RowProgress) -> None:
        self._job = job
        self._assignment = assignment
        self._machine = machine
        self._progress = progress
        self._history = machine.history
        self._policy = job.row.recipe.policy
        self._folders = RowFolders(machine.history, job.row.name)
        self._path = self._folders.shown(assignment.evaluation.name)
        self._selection = assignment.request.selection
        self._attempt = self._new_attempt()
        self._failure = Answer(self._attempt)  # for its `log_tail` and `failure`
        self._settled: Answer | None = None
        self.command = () if assignment.evaluation.function else assignment.evaluation.command
        self.model_key: str | None = None
        self.is_due = True
        self.was_opened = False

    @property
    def answer(self) -> Answer:
        return self._settled or Answer(self._attempt)

    @property
    def _outcome(self) -> Outcome:
        return self._attempt.outcome

    def _new_attempt(self) -> Attempt:
        assignment = self._assignment
        return Attempt(
            id="",
            sweep=self._machine.sweep,
            recorded=time.time(),
            outcome=self._job.row.new_outcome(assignment.evaluation),
            task=assignment.task,
            before=assignment.inputs,
            after=assignment.inputs,
        )

    def _last(self) -> Attempt | None:
        return last_attempts(self._history.of_row(self._job.row.name)).get(self._assignment.evaluation.name)

    def _set(self, **changes: Any) -> None:
        self._attempt = replace(self._attempt, **changes)

    def _update(self, **changes: Any) -> None:
        self._set(outcome=replace(self._outcome, **changes))

    def _note(self, findings: Sequence[Finding]) -> None:
        judged = self._policy.judge(findings)
        renamed = (replace(finding, message=_renamed(finding.message, self._job.row)) for finding in judged)
        self._set(outcome=self._outcome.with_findings(renamed))

    def add_time(self, timings: Timings) -> None:
        self._set(timings=self._attempt.timings + timings)
        self._update(timings=(self._outcome.timings or Timings()) + timings)

    def look_up(self, model: WantedModel) -> None:
        """Take over what earlier attempts have scored of today's task and this model."""
        merge = model.merge
        self._set(model=model.digest)
        self._update(**model.outcome_fields)
        self.model_key = self._outcome.key
        last, waited_since = self._last(), self._job.waited_since
        self.take_finished()  # a worker of Ray's may have died after it
        if self._settled:
            self.is_due = False
            return
        found = find_scores(self._assignment, model, self._folders, last)
        if found.attempt and found.folder and found.attempt.outcome.is_evaluated:
            self._reuse(found.attempt, found.folder, merge)
        elif last and waited_since and last.recorded > waited_since and self._is_same_failure(last):
            self.is_due = False
            self._settled = Answer(last, is_reused=True)
        elif found.attempt and found.folder:
            self._continue(found.attempt, found.folder, merge)
        elif self._assignment.reusable:
            self._progress.on_note(f"{self._outcome.label}: evaluating it again, since {found.reason}")

    def take_finished(self) -> None:
        """Settle for the row's last attempt, if this sweep has made it for this request, and it succeeded."""
        last = self._last()
        if (
            last
            and last.ran
            and last.succeeded
            and last.sweep == self._machine.sweep
            and last.recorded > self._assignment.made_at
        ):
            self._settled = Answer(last)

    def _is_same_failure(self, last: Attempt) -> bool:
        is_same = last.task.command == self._attempt.task.command and last.model == self._attempt.model
        return is_same and last.outcome.status == "failed"

    def _reuse(self, earlier: Attempt, folder: Path, merge: Merge) -> None:
        """The scores stand, and get the findings that their merge would get today."""
        wanted, model = self._outcome, self._attempt.model
        self._attempt = reusing(earlier, self._assignment.task, self._assignment.inputs, self._machine.sweep)
        self._set(model=model)
        self.is_due = False
        self._update(
            model_id=wanted.model_id,
            options_id=wanted.options_id,
            base_id=wanted.base_id,
            found_by=wanted.found_by,
            moved_to=UNSET if wanted.checkpoint == earlier.outcome.checkpoint else wanted.checkpoint,
        )
        if not earlier.succeeded:  # a later round of it failed
            self._update(status="partial", error=None, exit_code=0)
        manifest = read_manifest(folder)
        if manifest and manifest.key:
            findings = todays_findings(merge, manifest)
            replaced = {finding.code for finding in (*manifest.findings, *findings)}
            self._set(outcome=self._outcome.with_findings((), replaced))
            self._note([*findings, *self._progress.findings])
            self._update(weights_id=weights_id(manifest))
        self._set(outcome=with_todays_scores(self._outcome, folder))

    def _continue(self, earlier: Attempt, folder: Path, merge: Merge) -> None:
        """A race has scored some of its items."""
        everything = read_items(folder)
        attempted = attempted_items(folder, earlier.outcome)
        missing = without(self._assignment.request.items or everything, attempted)
        if not missing:
            self._reuse(earlier, folder, merge)
            return
        self._selection = Selection(missing, without(everything, attempted), everything, needs_samples=True)
        self._set(builds_on=runs_behind(earlier), files_used=earlier.files_used)
        kept = ("parts", "items", "started", "seconds", "timings", "answers", "empty", "cut_off", "token_limit")
        self._update(attempt=earlier.files, **{name: getattr(earlier.outcome, name) for name in kept})

    def lacks_check(self, check: str | None) -> bool:
        return bool(check) and self._outcome.is_evaluated and self._attempt.verified != check

    def confirm(self, check: str | None) -> None:
        """The model has passed its checks. Scores that stand are recorded only if something about them is new."""
        if self._settled:
            return
        if self.is_due or self.lacks_check(check):
            self._set(verified=check)
        if self.is_due:
            return
        last = self._last()
        assert last
        news = ("outcome", "model", "task", "verified")
        is_known = all(getattr(last, name) == getattr(self._attempt, name) for name in news)
        if is_known and last.after.listings == self._attempt.after.listings:
            show(self._history, last, self._policy)
            self._settled = Answer(self._attempt, is_reused=True, is_unrecorded=True)
        else:
            self._settled = Answer(record_reuse(self._history, self._attempt, self._policy), is_reused=True)

    def open(self, cache_entry: str | None) -> None:
        """Record that the attempt has started, and give it its folder."""
        attempts = self._history.of_row(self._job.row.name)
        last = last_attempts(attempts).get(self._attempt.evaluation)
        self._set(id=new_id(attempts), ran=True, cache_entry=cache_entry)
        self._update(attempt=self._attempt.files)
        if not last or last.files != self._attempt.files:
            self._folders.clear(self._attempt.evaluation, attempts)
        self._history.open(self._attempt)
        self.was_opened = True
        if self._outcome.parts:
            self._folders.show([*attempts, self._attempt])
        self._path.mkdir(parents=True, exist_ok=True)
        write_outcome(self._path, self._outcome)

    def describe(self, prepared: Prepared) -> None:
        """Write what is evaluated into the folder: the merge's manifest, and the trainer's losses."""
        row = self._job.row
        data = json_bytes(_renamed(prepared.manifest, row))
        replace_file(self._path / MANIFEST, data)
        if manifest := parse_manifest(data):
            self._update(delta_kept=manifest.delta_kept, weights_id=weights_id(manifest))
        if row.name != BASE:
            keep_losses(folder_at(row.source, self._progress), self._path)

    def fail(self, error: MaterializeError, is_lost: bool) -> None:
        """Its model could not be prepared."""
        if self._settled:
            return
        row, last = self._job.row, self._last()
        if is_lost and last and last.has_scores and not self.was_opened and self._folders.find(last, last):
            self.is_due = False
            self._settled = Answer(last, is_reused=True)
            return
        if not self.is_due:  # its scores stand, but its model failed a check that it had not had
            self._attempt = self._new_attempt()
            self._update(key=self.model_key)
        self._note([*self._progress.findings, *(error.findings if isinstance(error, Refused) else ())])
        with suppress(MaterializeError), os_errors():  # the folder may be the cause
            if not self.was_opened:
                self.open(None)
        cause = row.why_lost if is_lost else _renamed(str(error), row)
        self._set(ran=False)
        self._update(status="skipped" if is_lost else "failed", error=cause, finished=now())
        self._failure = Answer(self._attempt, failure=None if is_lost else _kind_of_failure(cause, row))
        self.record()

    def evaluate(self, prepared: Prepared, slot: Mapping[str, str]) -> None:
        """`slot` is added to the command's environment."""
        began = time.monotonic()
        earlier = self._outcome
        findings_of_merge = len(self._progress.findings)
        folder = self._path
        if self._selection.items is not None:
            folder = self._path / f"round-{len(earlier.parts or ()) + 1}"
        try:
            with os_errors(self._path):
                try:
                    self._run(prepared, slot, folder)
                except Refused as refusal:  # by the server, before the command or after it
                    self._progress.report(refusal.findings)
                    if self._outcome.exit_code != 0:
                        raise
                self._note(self._progress.findings)
                self._add_answer_counts()
                self._set(outcome=with_todays_scores(self._outcome, self._path))
        except Cancelled:
            self._update(status="interrupted", parts=earlier.parts, items=earlier.items)
        except MaterializeError as error:
            self._note(self._progress.findings)
            self._note_failure(error, folder / LOG)
            self._update(parts=earlier.parts, items=earlier.items)  # this round does not count
        del self._progress.findings[findings_of_merge:]  # the next evaluation gets the server's anew
        seconds = (self._outcome.seconds or 0) + time.monotonic() - began
        self._update(finished=now(), seconds=round(seconds, 3))

    def _note_failure(self, error: MaterializeError, log: Path) -> None:
        row = self._job.row
        cause = _renamed(str(error), row)
        is_of_command = isinstance(error, CommandFailed)
        self._update(status="failed", error=cause, exit_code=error.code if isinstance(error, CommandFailed) else None)
        tail = _last_lines(log) if is_of_command else []
        kind = None if isinstance(error, TimedOut) else _kind_of_failure("\n".join([cause, *tail[-1:]]), row)
        self._failure = Answer(self._attempt, log_tail="\n".join(tail), failure=kind)

    def _add_answer_counts(self) -> None:
        """Add the answers that the server counted to those of earlier rounds."""
        counts, outcome = self._progress.answers, self._outcome
        if counts:
            earlier = AnswerCounts(
                outcome.answers or 0, outcome.empty or 0, outcome.cut_off or 0, outcome.token_limit or None
            )
            self._set(outcome=with_answers(outcome, earlier + counts))

    def _run(self, prepared: Prepared, slot: Mapping[str, str], folder: Path) -> None:
        if folder != self._path:
            shutil.rmtree(folder, ignore_errors=True)  # what a killed sweep left of this round
            folder.mkdir()
        self._progress.server_start = 0.0
        self._progress.answers = None
        began = time.monotonic()
        with self._log(folder, prepared) as log, prepared.in_use(slot) as model:
            server_start = self._progress.server_start
            self.add_time(Timings(model=time.monotonic() - began - server_start, server_start=server_start))
            values = {**model, "name": self._job.row.name, "results": str(folder)}
            began = time.monotonic()
            self._machine.harnesses.ready(self.command, slot, self._progress)
            self.add_time(Timings(warm_up=time.monotonic() - began))
            with self._inputs_read_around():
                finished = self._run_command(values, slot, log)
            self._update(status="ok", exit_code=0)
            if finished.items is not None and self._selection.everything:
                self._add_round(folder, finished.items, self._selection.everything)

    def _run_command(self, values: Mapping[str, str], slot: Mapping[str, str], log: IO[bytes]) -> Finished:
        assignment = self._assignment
        began = time.monotonic()
        try:
            finished = run_evaluation(
                assignment.evaluation,
                values,
                self._selection,
                slot,
                Path(assignment.task.directory),
                log,
                self._progress,
                self._machine.harnesses,
            )
        finally:
            self.add_time(Timings(command=time.monotonic() - began))
        self.add_time(Timings(harness_start=finished.harness_start))
        if finished.files_read is not None:
            used = self._machine.reader(assignment).of_users_files(finished.files_read)
            self._set(files_used=used | (self._attempt.files_used or {}))
        return finished

    @contextmanager
    def _inputs_read_around(self) -> Iterator[None]:
        # A race's earlier rounds were checked against the assignment's snapshot, so any change since then counts.
        if not self._outcome.parts:
            self._set(before=self._machine.read_inputs(self._assignment))
        try:
            yield
        finally:
            self._set(after=self._machine.read_inputs(self._assignment))
            if function := self._assignment.evaluation.function:
                at_start = self._assignment.task.variables
                variables = function_task(function).variables
                self._set(variables_after={name: now for name, now in variables.items() if at_start.get(name) != now})

    def _add_round(self, folder: Path, asked: Items, everything: Items) -> None:
        folder.mkdir(exist_ok=True)
        write_items(self._path, everything)
        write_items(folder, asked)
        self._update(parts=[*(self._outcome.parts or ()), folder.name])
        left = _count(without(everything, attempted_items(self._path, self._outcome)))
        self._update(status="partial" if left else "ok", items=_count(everything) - left)

    @contextmanager
    def _log(self, folder: Path, prepared: Prepared) -> Iterator[IO[bytes]]:
        """Many commands begin by clearing their output folder. What was ours in it is put back."""
        path = folder / LOG
        with path.open("w+b") as log:
            try:
                yield log
            finally:
                folder.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    log.seek(0)
                    with path.open("wb") as restored:
                        shutil.copyfileobj(log, restored)
                if not (self._path / MANIFEST).exists():
                    self.describe(prepared)

    def record(self) -> None:
        """Store how the attempt ended. Its files are durable before the record says that they are whole."""
        if self._settled:
            return
        self.is_due = False
        if self._attempt.is_running:
            self._set(ran=False)
            self._update(status="interrupted")
        self._set(recorded=time.time())
        if self.was_opened:
            self._update(inputs={"files": self._attempt.after.digest})
            with os_errors(self._path):
                for name in list_files(self._path):
                    _sync(self._path / name)
                self._history.add(self._attempt)
                show(self._history, self._attempt, self._policy)
        self._settled = dataclasses.replace(self._failure, attempt=self._attempt)


def _count(items: Items) -> int:
    return sum(map(len, items.values()))


def _sync(path: Path) -> None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _last_lines(log: Path) -> list[str]:
    text = ""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    return [line[:_LONGEST_LINE] for line in text.splitlines() if line.strip()][-_TAIL_LINES:]


def _kind_of_failure(message: str, row: RowModel) -> str:
    """Return the message without what differs from row to row: the row's name, hashes, times and long numbers."""
    for name in (row.name, row.checkpoint.name):
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", message)
    return re.sub(r"\b[0-9a-f]{8,}\b|\d+([:.-]\d+)+|\d{4,}", "", message)


def _renamed(value: Any, row: RowModel) -> Any:
    """Return text or JSON that names the checkpoint itself, and not its secured copy, which is soon gone."""
    if row.source == row.checkpoint.path:
        return value
    if isinstance(value, dict):
        return {key: _renamed(item, row) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_renamed(item, row) for item in value]
    return value.replace(str(row.source.parent), str(row.checkpoint.path.parent)) if isinstance(value, str) else value
