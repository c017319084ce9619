"""Doing one job: prepare its model, run its evaluations, store their outcomes, and only then free the model."""

import time
from collections.abc import Mapping
from contextlib import ExitStack

from msgspec import UNSET
from msgspec.structs import replace

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.folders import unpark
from peft_materialize.evaluate.results.outcome import Outcome, read_outcome, write_outcome
from peft_materialize.evaluate.runs.contents import is_deleted
from peft_materialize.merge.checks.prompts import read_prompts
from peft_materialize.merge.pipeline import open_merge

from .evaluation_run import EvaluationRun, RowProgress
from .job import Job
from .models.provider import Prepared, Provider
from .staleness import identify


class Attempt:
    """Call `prepare`, then `evaluate` if it says so, and `finish` in any case."""

    def __init__(self, job: Job, provider: Provider, progress: Progress) -> None:
        self.job, self._provider, self._progress = job, provider, RowProgress(progress)
        with os_errors(job.folder):
            unpark(job.folder)
        self._runs = [EvaluationRun(job, evaluation, self._progress) for evaluation in job.evaluations]
        self._held = ExitStack()
        self._prepared: Prepared | None = None

    @property
    def outcomes(self) -> list[Outcome]:
        return [run.outcome for run in self._runs]

    def prepare(self) -> bool:
        """Whether anything is to run. If not, `outcomes` are final."""
        job, recipe, unchecked = self.job, self.job.recipe, []
        for run in self._runs:
            if run.earlier and run.earlier.cache_entry:
                self._provider.adopt(run.earlier.cache_entry)
        try:
            with os_errors(job.folder):
                model = identify(job, merge := open_merge(recipe, self._progress))
                for run in self._runs:
                    run.update(**model)
                    run.look_back(merge)
                check = digest_of([recipe.tolerance, read_prompts(recipe.prompts)]) if recipe.verify else None
                due = [run for run in self._runs if run.is_due]
                finished = [run for run in self._runs if not run.is_due and run.outcome.status == "ok"]
                unchecked = [run for run in finished if check and run.outcome.verified != check]
                for run in due:
                    run.start(merge.key if self._provider.will_own(merge.key) else None)
                if due or unchecked:
                    self._prepared = self._held.enter_context(self._provider.prepare(merge))
                    for run in due:
                        run.update(verified=check)
                        run.describe(self._prepared)
                for run in unchecked:
                    run.update(verified=check)
                    write_outcome(run.path, replace(run.outcome, resumed=UNSET))
            return bool(due)
        except Cancelled:
            raise
        except MaterializeError as error:
            if not is_deleted(job.source):
                time.sleep(0.5)  # a trainer that is deleting the checkpoint takes a moment over it
            for run in self._runs:
                if run.is_due or run in unchecked:
                    run.fail(error, is_lost=is_deleted(job.source))
            return False

    def evaluate(self, slot: Mapping[str, str]) -> None:
        """`slot` is added to each command's environment."""
        assert self._prepared
        for run in self._runs:
            if run.is_due and not self._progress.cancelled.is_set():
                run.evaluate(self._prepared, slot)
                with os_errors(run.path):
                    run.store()

    def finish(self) -> None:
        with self._held, os_errors(self.job.folder):
            for run in self._runs:
                run.store()
        with os_errors(self.job.folder):
            for run in self._runs:
                if run.outcome.key:
                    self._provider.free(run.outcome.key)
                stored = read_outcome(run.path)
                if stored and stored.cache_entry and self._provider.free(stored.cache_entry):
                    write_outcome(run.path, replace(stored, cache_entry=None))
