"""One request, from looking up what is stored to recording its attempt. `RowRun` calls the steps in order.

                 +-> DUE --open--> OPEN --evaluate, record--> ENDED
    NEW --look_up+-> STANDS --confirm-----------------------> ENDED
                 +------------------------------------------> ENDED    another worker or sweep has just ended it

`fail` and `record` end it from any stage, and do nothing once it has ended.
"""

import enum
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.files.disk import list_files, replace_file
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, Refused
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.evaluate.inputs.function_inputs import function_task
from peft_materialize.evaluate.results.attempts import Attempt, last_attempts, new_id
from peft_materialize.evaluate.results.folders import RowFolders
from peft_materialize.evaluate.results.losses import keep_losses
from peft_materialize.evaluate.results.model_identity import WantedModel, todays_findings, weights_id
from peft_materialize.evaluate.results.outcome import BASE, LOG, Outcome, Timings, write_outcome
from peft_materialize.evaluate.results.scores import AnswerCounts, Items, count_items
from peft_materialize.evaluate.results.store import attempted_items, read_items, with_answers, without, write_items
from peft_materialize.merge.manifest import parse_manifest, read_manifest
from peft_materialize.merge.pipeline import Merge

from .evaluators.evaluation import CommandFailed, Finished, TimedOut, run_evaluation
from .evaluators.items import Selection
from .job import Assignment, Ending, Job, now
from .machine import Machine
from .messages import kind_of_failure, last_lines, with_checkpoints_name
from .models.provider import Prepared, RowProgress
from .reuse import (
    find_scores,
    record_reuse,
    reusing,
    runs_behind,
    update_row_folder,
    with_todays_scores,
)


class Stage(enum.Enum):
    NEW = enum.auto()
    DUE = enum.auto()  # the command must run
    OPEN = enum.auto()  # its attempt is on disk as started, and has its folder
    STANDS = enum.auto()  # stored scores hold, if the model passes the checks that are asked for
    ENDED = enum.auto()


class EvaluationRun:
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
        self._log_tail = ""
        self._kind_of_failure: str | None = None
        self.command = () if assignment.evaluation.function else assignment.evaluation.command
        self.model_key: str | None = None
        self.stage = Stage.NEW
        self.opened_id: str | None = None  # of the attempt that it has opened, which `RowRun` closes
        self.ending = Ending(self._attempt)  # final once it has ended

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        self.stage = Stage.ENDED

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

    def _update_attempt(self, **changes: Any) -> None:
        self._attempt = replace(self._attempt, **changes)

    def _update_outcome(self, **changes: Any) -> None:
        self._update_attempt(outcome=replace(self._outcome, **changes))

    def _add_findings(self, findings: Sequence[Finding]) -> None:
        judged = self._policy.judge(findings)
        renamed = (
            replace(finding, message=with_checkpoints_name(finding.message, self._job.row)) for finding in judged
        )
        self._update_attempt(outcome=self._outcome.with_findings(renamed))

    def add_time(self, timings: Timings) -> None:
        """Add to the attempt's own timings, and to the outcome's, which sum up a race's rounds."""
        self._update_attempt(timings=self._attempt.timings + timings)
        self._update_outcome(timings=(self._outcome.timings or Timings()) + timings)

    def look_up(self, model: WantedModel) -> None:
        """Take over what earlier attempts have scored of today's task and this model."""
        merge = model.merge
        self._update_attempt(model=model.digest)
        self._update_outcome(**model.outcome_fields)
        self.model_key = self._outcome.key
        last = self._last()
        waited_since = self._job.waited_since
        self.take_finished()  # a worker of Ray's may have died after it
        if self.stage is Stage.ENDED:
            return
        self.stage = Stage.DUE
        found = find_scores(self._assignment, model, self._folders, last)
        if found.attempt and found.folder and found.attempt.outcome.is_evaluated:
            self._reuse(found.attempt, found.folder, merge)
        elif last and waited_since and last.recorded > waited_since and self._is_same_failure(last):
            self._end(Ending(last, is_reused=True))
        elif found.attempt and found.folder:
            self._continue(found.attempt, found.folder, merge)
        elif self._assignment.reusable:
            self._progress.on_note(f"{self._outcome.label}: evaluating it again, since {found.reason}")

    def take_finished(self) -> None:
        """End with the row's last attempt, if this sweep has made it for this request, and it succeeded."""
        last = self._last()
        if (
            last
            and last.ran
            and last.succeeded
            and last.sweep == self._machine.sweep
            and last.recorded > self._assignment.made_at
        ):
            self._end(Ending(last))

    def _is_same_failure(self, last: Attempt) -> bool:
        is_same = last.task.command == self._attempt.task.command and last.model == self._attempt.model
        return is_same and last.outcome.status == "failed"

    def _reuse(self, earlier: Attempt, folder: Path, merge: Merge) -> None:
        """Take over an earlier attempt's scores, with the findings that their merge would get today."""
        wanted = self._outcome
        model = self._attempt.model
        self._attempt = reusing(earlier, self._assignment.task, self._assignment.inputs, self._machine.sweep)
        self._update_attempt(model=model)
        self.stage = Stage.STANDS
        self._update_outcome(
            model_id=wanted.model_id,
            options_id=wanted.options_id,
            base_id=wanted.base_id,
            found_by=wanted.found_by,
            moved_to=UNSET if wanted.checkpoint == earlier.outcome.checkpoint else wanted.checkpoint,
        )
        if not earlier.succeeded:  # a later round of it failed
            self._update_outcome(status="partial", error=None, exit_code=0)
        manifest = read_manifest(folder)
        if manifest and manifest.key:
            findings = todays_findings(merge, manifest)
            replaced = {finding.code for finding in (*manifest.findings, *findings)}
            self._update_attempt(outcome=self._outcome.with_findings((), replaced))
            self._add_findings([*findings, *self._progress.findings])
            self._update_outcome(weights_id=weights_id(manifest))
        self._update_attempt(outcome=with_todays_scores(self._outcome, folder))

    def _continue(self, earlier: Attempt, folder: Path, merge: Merge) -> None:
        """Go on from the rounds that a race has scored, with only the items that they lack."""
        everything = read_items(folder)
        attempted = attempted_items(folder, earlier.outcome)
        missing = without(self._assignment.request.items or everything, attempted)
        if not missing:
            self._reuse(earlier, folder, merge)
            return
        self._selection = Selection(missing, without(everything, attempted), everything, needs_samples=True)
        self._update_attempt(builds_on=runs_behind(earlier), files_used=earlier.files_used)
        kept = ("parts", "items", "started", "seconds", "timings", "answers", "empty", "cut_off", "token_limit")
        self._update_outcome(attempt=earlier.folder_id, **{name: getattr(earlier.outcome, name) for name in kept})

    def lacks_check(self, check: str | None) -> bool:
        """Whether its stored scores are of a model that has not had this logit check."""
        return (
            self.stage is Stage.STANDS
            and bool(check)
            and self._outcome.is_evaluated
            and self._outcome.verified != check
        )

    def confirm(self, check: str | None) -> None:
        """Note that the model has passed its checks. Scores that stand are recorded only if something is new."""
        if self.stage is Stage.ENDED:
            return
        if self.stage is Stage.OPEN or self.lacks_check(check):
            self._update_outcome(verified=check)
        if self.stage is Stage.OPEN:
            return
        last = self._last()
        assert last
        news = ("outcome", "model", "task")
        is_known = all(getattr(last, name) == getattr(self._attempt, name) for name in news)
        if is_known and last.after.listings == self._attempt.after.listings:
            update_row_folder(self._history, last, self._policy)
            self._end(Ending(self._attempt, is_reused=True, is_unrecorded=True))
        else:
            self._end(Ending(record_reuse(self._history, self._attempt, self._policy), is_reused=True))

    def open(self, cache_entry: str | None) -> None:
        """Record that the attempt has started, and give it its folder."""
        attempts = self._history.of_row(self._job.row.name)
        last = last_attempts(attempts).get(self._attempt.evaluation)
        self._update_attempt(id=new_id(attempts), ran=True, cache_entry=cache_entry)
        self._update_outcome(attempt=self._attempt.folder_id)
        if not last or last.folder_id != self._attempt.folder_id:
            self._folders.clear(self._attempt.evaluation, attempts)
        self._history.open(self._attempt)
        self.opened_id = self._attempt.id
        self.stage = Stage.OPEN
        if self._outcome.parts:
            self._folders.bring_back([*attempts, self._attempt])
        self._path.mkdir(parents=True, exist_ok=True)
        write_outcome(self._path, self._outcome)

    def write_description(self, prepared: Prepared) -> None:
        """Write what is evaluated into the folder: the merge's manifest, and the trainer's losses."""
        row = self._job.row
        data = json_bytes(with_checkpoints_name(prepared.manifest, row))
        replace_file(self._path / MANIFEST, data)
        if manifest := parse_manifest(data):
            self._update_outcome(delta_kept=manifest.delta_kept, weights_id=weights_id(manifest))
        if row.name != BASE:
            keep_losses(folder_at(row.source, self._progress), self._path)

    def fail(self, error: MaterializeError, is_lost: bool) -> None:
        """End it, since its model could not be prepared. A deleted checkpoint keeps the scores that it has."""
        if self.stage is Stage.ENDED:
            return
        row = self._job.row
        last = self._last()
        if is_lost and last and last.has_scores and not self.opened_id and self._folders.find(last, last):
            self._end(Ending(last, is_reused=True))
            return
        if self.stage is Stage.STANDS:  # its model failed a check that it had not had
            self._attempt = self._new_attempt()
            self._update_outcome(key=self.model_key)
        self._add_findings([*self._progress.findings, *(error.findings if isinstance(error, Refused) else ())])
        with suppress(MaterializeError), os_errors():  # the folder may be the cause
            if not self.opened_id:
                self.open(None)
        cause = row.why_lost if is_lost else with_checkpoints_name(str(error), row)
        self._update_attempt(ran=False)
        self._update_outcome(status="skipped" if is_lost else "failed", error=cause, finished=now())
        self._kind_of_failure = None if is_lost else kind_of_failure(cause, row)
        self.record()

    def evaluate(self, prepared: Prepared, slot: Mapping[str, str]) -> None:
        """Run the command on the model, and read its scores. `slot` is added to the command's environment."""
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
                self._add_findings(self._progress.findings)
                self._add_answer_counts()
                self._update_attempt(outcome=with_todays_scores(self._outcome, self._path))
        except Cancelled:
            self._update_outcome(status="interrupted", parts=earlier.parts, items=earlier.items)
        except MaterializeError as error:
            self._add_findings(self._progress.findings)
            self._note_failure(error, folder / LOG)
            self._update_outcome(parts=earlier.parts, items=earlier.items)  # this round does not count
        del self._progress.findings[findings_of_merge:]  # the next evaluation gets the server's anew
        seconds = (self._outcome.seconds or 0) + time.monotonic() - began
        self._update_outcome(finished=now(), seconds=round(seconds, 3))

    def _note_failure(self, error: MaterializeError, log: Path) -> None:
        row = self._job.row
        cause = with_checkpoints_name(str(error), row)
        is_of_command = isinstance(error, CommandFailed)
        self._update_outcome(
            status="failed", error=cause, exit_code=error.code if isinstance(error, CommandFailed) else None
        )
        tail = last_lines(log) if is_of_command else []
        kind = None if isinstance(error, TimedOut) else kind_of_failure("\n".join([cause, *tail[-1:]]), row)
        self._log_tail = "\n".join(tail)
        self._kind_of_failure = kind

    def _add_answer_counts(self) -> None:
        """Add the answers that the server counted to those of earlier rounds."""
        counts = self._progress.answers
        outcome = self._outcome
        if counts:
            earlier = AnswerCounts(
                outcome.answers or 0, outcome.empty or 0, outcome.cut_off or 0, outcome.token_limit or None
            )
            self._update_attempt(outcome=with_answers(outcome, earlier + counts))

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
            self._update_outcome(status="ok", exit_code=0)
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
            self._update_attempt(files_used=used | (self._attempt.files_used or {}))
        return finished

    @contextmanager
    def _inputs_read_around(self) -> Iterator[None]:
        # A race's earlier rounds were checked against the assignment's snapshot, so any change since then counts.
        if not self._outcome.parts:
            self._update_attempt(before=self._machine.read_inputs(self._assignment))
        try:
            yield
        finally:
            self._update_attempt(after=self._machine.read_inputs(self._assignment))
            if function := self._assignment.evaluation.function:
                at_start = self._assignment.task.variables
                variables = function_task(function).variables
                self._update_attempt(
                    variables_after={name: now for name, now in variables.items() if at_start.get(name) != now}
                )

    def _add_round(self, folder: Path, asked: Items, everything: Items) -> None:
        folder.mkdir(exist_ok=True)
        write_items(self._path, everything)
        write_items(folder, asked)
        self._update_outcome(parts=[*(self._outcome.parts or ()), folder.name])
        left = count_items(without(everything, attempted_items(self._path, self._outcome)))
        self._update_outcome(status="partial" if left else "ok", items=count_items(everything) - left)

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
                    self.write_description(prepared)

    def record(self) -> None:
        """Store how the attempt ended. Its files are durable before the record says that they are whole."""
        if self.stage is Stage.ENDED:
            return
        if self._attempt.is_running:  # the sweep was stopped before its turn
            self._update_attempt(ran=False)
            self._update_outcome(status="interrupted")
        self._update_attempt(recorded=time.time())
        if self.opened_id:
            self._update_outcome(inputs={"files": self._attempt.after.digest})
            with os_errors(self._path):
                for name in list_files(self._path):
                    _sync(self._path / name)
                self._history.add(self._attempt)
                update_row_folder(self._history, self._attempt, self._policy)
        self._end(Ending(self._attempt, log_tail=self._log_tail, failure=self._kind_of_failure))


def _sync(path: Path) -> None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
