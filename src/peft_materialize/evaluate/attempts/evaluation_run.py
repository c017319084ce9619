"""One evaluation of one job: finding that it is done, or running it and storing how it ended."""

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
from peft_materialize.common.files.disk import list_files, replace_file, sync_folder
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, Refused
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.losses import keep_losses
from peft_materialize.evaluate.results.outcome import BASE, LOG, Outcome, read_outcome, write_outcome
from peft_materialize.evaluate.results.store import attempted_items, read_items, without, write_items
from peft_materialize.merge.checks.publishing import run_checks
from peft_materialize.merge.manifest import parse_manifest, read_manifest
from peft_materialize.merge.pipeline import Merge

from .evaluators.evaluation import CommandFailed, Evaluation, run_evaluation
from .evaluators.items import Selection
from .job import Job, now
from .models.provider import Prepared
from .staleness import refreshed, weights_id, what_changed, what_is_wrong, why_due


class RowProgress(Progress):
    """Keeps the findings, for the row. All else goes to the sweep's own progress."""

    def __init__(self, parent: Progress) -> None:
        super().__init__()
        self.cancelled, self.findings = parent.cancelled, list[Finding]()
        self.on_stage, self.on_bytes = parent.on_stage, parent.on_bytes  # type: ignore[method-assign]
        self.on_note, self.on_warning = parent.on_note, parent.on_warning  # type: ignore[method-assign]

    def on_finding(self, finding: Finding) -> None:
        self.findings.append(finding)


class EvaluationRun:
    def __init__(self, job: Job, evaluation: Evaluation, progress: RowProgress) -> None:
        self._job, self._evaluation, self._progress = job, evaluation, progress
        self._folder, self._policy = job.folder_of(evaluation), job.recipe.policy
        self.path = self._folder.path
        self.outcome, self.earlier = job.new_outcome(evaluation), read_outcome(self.path)
        self.is_due = True
        self._is_started = False
        self._selection = Selection(evaluation.items, evaluation.everything, evaluation.everything, evaluation.in_race)

    def update(self, **changes: Any) -> None:
        self.outcome = replace(self.outcome, **changes)

    def _note(self, findings: Sequence[Finding]) -> None:
        renamed = (replace(one, message=_renamed(one.message, self._job)) for one in self._policy.judge(findings))
        self.outcome = self.outcome.with_findings(renamed)

    def look_back(self, merge: Merge) -> None:
        """Take over what an earlier sweep did. The outcome must know its model by now."""
        wanted, evaluation = self.outcome, self._evaluation

        def is_done(stored: Outcome | None, folder: Path) -> bool:
            return not why_due(stored, folder, wanted, evaluation, merge)

        if not (done := is_done(self.earlier, self.path)) and (previous := self._folder.find_previous(is_done)):
            self._folder.restore(previous)  # a mistyped flag, or an edit that was undone, costs no evaluation
            self.earlier, done = read_outcome(self.path), True
        if not (earlier := self.earlier):
            return
        if done:
            self._resume(earlier, merge)
        elif not what_changed(earlier, self.path, wanted, evaluation, merge):
            if self._job.was_claimed and earlier.status == "failed":
                self.outcome, self.is_due = replace(earlier, resumed=True), False
            elif earlier.parts and not evaluation.redo and not what_is_wrong(earlier, self.path, self._policy, None):
                self._continue(earlier)

    def _resume(self, earlier: Outcome, merge: Merge) -> None:
        """The scores stand, and pass the gate again with what is known of the merge today."""
        wanted, self.outcome, self.is_due = self.outcome, refreshed(earlier, self.path), False
        self.update(inputs=wanted.inputs, some_inputs=UNSET, base_id=wanted.base_id, found_by=wanted.found_by)
        self.update(moved_to=UNSET if wanted.checkpoint == earlier.checkpoint else wanted.checkpoint)
        if (stored := read_manifest(self.path)) and stored.key:
            try:
                findings = run_checks(merge, merge.recheck(stored), None).findings
            except Refused as refusal:
                findings = list(refusal.findings)
            outdated = {
                one.code for one in (*stored.findings, *findings, *(earlier.findings if earlier.some_inputs else ()))
            }
            self.outcome = refreshed(self.outcome.with_findings((), outdated), self.path)
            self._note([*findings, *self._progress.findings])
            self.update(weights_id=weights_id(stored))
        self.outcome = self.outcome.judged(self._policy)
        if self.outcome != earlier:
            write_outcome(self.path, self.outcome)
        self.update(resumed=True)

    def _continue(self, earlier: Outcome) -> None:
        """A race has scored some of its items."""
        everything, attempted = read_items(self.path), attempted_items(self.path, earlier)
        if missing := without(self._evaluation.items or everything, attempted):
            self._selection = Selection(missing, without(everything, attempted), everything, needs_samples=True)
            self.update(parts=earlier.parts, items=earlier.items, seconds=earlier.seconds, started=earlier.started)
        else:
            self.outcome, self.is_due = replace(earlier, status="partial", error=None), False
            write_outcome(self.path, self.outcome)
            self.update(resumed=True)

    def start(self, cache_entry: str | None) -> None:
        if not self.outcome.parts:
            self._folder.clear()
        self.update(cache_entry=cache_entry)
        write_outcome(self.path, self.outcome)
        sync_folder(self.path.parent)
        self._is_started = True

    def describe(self, prepared: Prepared) -> None:
        data = json_bytes(_renamed(prepared.manifest, self._job))
        replace_file(self.path / MANIFEST, data)
        if manifest := parse_manifest(data):
            self.update(delta_kept=manifest.delta_kept, weights_id=weights_id(manifest))
        if self._job.name != BASE:
            keep_losses(folder_at(self._job.source, self._progress), self.path)

    def fail(self, error: MaterializeError, is_lost: bool) -> None:
        """Its model could not be prepared."""
        if is_lost and self.earlier and (self.earlier.is_evaluated or self.earlier.parts) and not self._is_started:
            self.outcome, self.is_due = replace(self.earlier, resumed=True), False
            return
        if not self.is_due:  # it failed a check that it had not had
            self.outcome = replace(self._job.new_outcome(self._evaluation), key=self.outcome.key)
        self.is_due = False
        self._note([*self._progress.findings, *(error.findings if isinstance(error, Refused) else ())])
        cause = self._job.why_lost if is_lost else _renamed(str(error), self._job)
        self.update(status="skipped" if is_lost else "failed", error=cause, finished=now())
        with suppress(MaterializeError), os_errors():
            if not self._is_started:
                self.start(None)
            write_outcome(self.path, self.outcome)

    def evaluate(self, prepared: Prepared, slot: Mapping[str, str]) -> None:
        """`slot` is added to the command's environment."""
        began, before, of_merge = time.monotonic(), self.outcome, len(self._progress.findings)
        try:
            with os_errors(self.path):
                try:
                    self._run(prepared, slot)
                except Refused as refusal:  # by the server, before the command or after it
                    self._progress.report(refusal.findings)
                    if self.outcome.exit_code != 0:
                        raise
                self._note(self._progress.findings)
                self.outcome = refreshed(self.outcome, self.path).judged(self._policy)
        except Cancelled:
            self.update(status="interrupted")
        except MaterializeError as error:
            self._note(self._progress.findings)
            code = error.code if isinstance(error, CommandFailed) else None
            self.update(status="failed", error=_renamed(str(error), self._job), exit_code=code)
            self.update(parts=before.parts, items=before.items)  # this round does not count
        del self._progress.findings[of_merge:]  # the next evaluation gets the server's anew
        self.update(finished=now(), seconds=round((self.outcome.seconds or 0) + time.monotonic() - began, 3))

    def _run(self, prepared: Prepared, slot: Mapping[str, str]) -> None:
        job, selection, parts = self._job, self._selection, list(self.outcome.parts or ())
        folder = self.path if selection.items is None else self.path / f"round-{len(parts) + 1}"
        if selection.items is not None:
            shutil.rmtree(folder, ignore_errors=True)  # what a killed sweep left of this round
            folder.mkdir()
        with self._folder.others_parked(), self._log(folder, prepared) as log, prepared.in_use(slot) as model:
            values = {**model, "name": job.name, "results": str(folder)}
            asked = run_evaluation(self._evaluation, values, selection, slot, job.directory, log, self._progress)
            self.update(status="ok", exit_code=0)
            if asked is not None and selection.everything:
                folder.mkdir(exist_ok=True)
                write_items(self.path, selection.everything)
                write_items(folder, asked)
                self.update(parts=[*parts, folder.name])
                left = sum(map(len, without(selection.everything, attempted_items(self.path, self.outcome)).values()))
                self.update(
                    status="partial" if left else "ok", items=sum(map(len, selection.everything.values())) - left
                )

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
                if not (self.path / MANIFEST).exists():
                    self.describe(prepared)

    def store(self) -> None:
        """Its files are durable before the outcome says that they are whole."""
        if not (self.is_due and self._is_started and self.path.is_dir()):
            return
        if self.outcome.status == "running":
            self.update(status="interrupted")
        for path in filter(Path.is_file, (self.path / name for name in list_files(self.path))):
            with suppress(OSError), path.open("rb") as file:
                os.fsync(file.fileno())
        write_outcome(self.path, self.outcome)
        self.is_due = False


def _renamed(value: Any, job: Job) -> Any:
    """Text or JSON that names the checkpoint itself, and not its secured copy, which is soon gone."""
    if job.source == job.checkpoint.path:
        return value
    if isinstance(value, dict):
        return {key: _renamed(item, job) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_renamed(item, job) for item in value]
    return value.replace(str(job.source.parent), str(job.checkpoint.path.parent)) if isinstance(value, str) else value
