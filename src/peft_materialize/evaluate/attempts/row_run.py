"""Doing one job: prepare the row's model, run its evaluations, record their attempts, and only then free the model."""

import time
from collections.abc import Mapping
from contextlib import ExitStack

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.model_identity import WantedModel
from peft_materialize.evaluate.results.outcome import BASE, Timings
from peft_materialize.evaluate.runs.contents import is_deleted
from peft_materialize.merge.checks.prompts import read_prompts
from peft_materialize.merge.pipeline import open_merge

from .evaluation_run import EvaluationRun, Stage
from .job import Ending, Job
from .machine import Machine
from .models.provider import Prepared, RowProgress
from .reuse import close_killed_attempts


class RowRun:
    """Call `prepare`, then `evaluate` if it says so, and `finish` in any case. The row must be claimed."""

    def __init__(self, job: Job, machine: Machine, progress: Progress) -> None:
        self.job = job
        self._machine = machine
        self._progress = RowProgress(progress)
        self._runs = [EvaluationRun(job, assignment, machine, self._progress) for assignment in job.assignments]
        self._held = ExitStack()
        self._prepared: Prepared | None = None

    @property
    def endings(self) -> list[Ending]:
        """How each request has ended. They are final after `finish`."""
        return [run.ending for run in self._runs]

    def _close_killed_attempts(self) -> None:
        """Take over the cache entries that a killed sweep has built for this row."""
        machine = self._machine
        row = self.job.row
        if not machine.history.open_ids(row.name):
            return
        inputs = {assignment.evaluation.name: machine.read_inputs(assignment) for assignment in self.job.assignments}
        for attempt in close_killed_attempts(machine.history, row.name, row.recipe.policy, inputs):
            if attempt.cache_entry:
                machine.provider.adopt(attempt.cache_entry)

    def prepare(self) -> bool:
        """Look up what is stored, and write or check the model if anything is to run. Return whether it is."""
        row = self.job.row
        provider = self._machine.provider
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
                due = [run for run in self._runs if run.stage is Stage.DUE]
                for run in due:
                    run.open(merge.key if provider.will_own(merge.key) else None)
                    self._machine.harnesses.start(run.command, self._progress)
                if due or any(run.lacks_check(check) for run in self._runs):
                    self._machine.base_copy.ensure(recipe, self._progress)
                    began = time.monotonic()
                    self._prepared = self._held.enter_context(provider.prepare(merge))
                    for run in due:
                        run.write_description(self._prepared)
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
        """Run and record each evaluation that is due. `slot` is added to each command's environment."""
        assert self._prepared
        for run in self._runs:
            if run.stage is Stage.OPEN and not self._progress.cancelled.is_set():
                run.evaluate(self._prepared, slot)
                run.record()

    def finish(self) -> None:
        """Record what was interrupted, free the model, and close the attempts."""
        history = self._machine.history
        row = self.job.row.name
        with self._held:
            for run in self._runs:
                run.record()
        with os_errors(history.folder(row)):
            for key in {run.model_key for run in self._runs if run.model_key}:
                self._machine.provider.free(key)
            for run in self._runs:
                if run.opened_id:
                    history.close(row, run.opened_id)
