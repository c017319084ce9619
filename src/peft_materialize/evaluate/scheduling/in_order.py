"""The plain sweep and `--watch`: each checkpoint in turn, on all items."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from peft_materialize.common.options.places import Place
from peft_materialize.evaluate.attempts.evaluators.evaluation import Evaluation
from peft_materialize.evaluate.attempts.job import Job
from peft_materialize.evaluate.results.outcome import BASE, Outcome
from peft_materialize.evaluate.runs.checkpoints import run_names
from peft_materialize.evaluate.runs.contents import files_read, recipe_for
from peft_materialize.evaluate.runs.secured import Secured, Store
from peft_materialize.evaluate.settings import Sweep


class Scheduler(Protocol):
    def jobs(self) -> Iterator[Job | None]:
        """None: no job is ready, but more may come."""

    def report(self, job: Job, outcomes: list[Outcome]) -> None:
        """Called from the job's own thread."""

    def work_left(self, after: Job) -> float:
        """Once this job is reported. In the unit of `Job.work`, as far as it is known."""


class RowMaker:
    """From checkpoints to jobs: the base's row, and one for each checkpoint and scale."""

    def __init__(self, sweep: Sweep, evaluations: Sequence[Evaluation]) -> None:
        self._sweep, self._evaluations = sweep, tuple(evaluations)
        self._runs = run_names(sweep.checkpoints)
        self._base_is_due = sweep.include_base

    def jobs_of(self, secured: Secured, source: Place) -> Iterator[Job]:
        sweep, checkpoint = self._sweep, secured.checkpoint
        cause = f", and could not be kept: {secured.obstacle}" if secured.obstacle else " before it was evaluated"

        def job(name: str, strength: float, run: str | None = None, scale: float | None = None) -> Job:
            recipe, places = recipe_for(source, sweep.recipe, strength), (sweep.results / name, Path.cwd())
            why_lost = f"the checkpoint was deleted{cause}"
            return Job(
                name, checkpoint, source, recipe, self._evaluations, *places, run, scale, why_lost, sweep.vllm_args
            )

        if self._base_is_due and files_read(source, sweep.recipe):
            self._base_is_due = False
            yield job(BASE, 0.0)  # the base's weights, with the checkpoint's tokenizer and template
        run = self._runs[checkpoint.run] if len(self._runs) > 1 else None
        name = f"{run}--{checkpoint.name}" if run else checkpoint.name
        for scale in sweep.scales:
            yield job(f"{name}@{scale:.15g}", scale, run, scale)
        if not sweep.scales:
            yield job(name, sweep.recipe.scale[0], run)


class InOrder:
    """Over jobs that are all known at the start. `done` names the rows that will likely take no time."""

    def __init__(self, jobs: list[Job], done: set[str]) -> None:
        self._jobs, self._left = jobs, {job.name for job in jobs} - done

    def jobs(self) -> Iterator[Job | None]:
        return iter(self._jobs)

    def report(self, job: Job, outcomes: list[Outcome]) -> None:
        self._left.discard(job.name)

    def work_left(self, after: Job) -> float:
        return len(self._left) - (after.name in self._left)


class Watching:
    """Over checkpoints as they come. A secured one is freed when the last of its jobs is done."""

    def __init__(self, checkpoints: Iterable[Secured | None], rows: RowMaker, store: Store, scales: int) -> None:
        self._checkpoints, self._rows, self._store, self._scales = checkpoints, rows, store, scales
        self._secured: dict[Place, Secured] = {}
        self._unfinished: Counter[Place] = Counter()
        self._lock = threading.Lock()

    def jobs(self) -> Iterator[Job | None]:
        for secured in self._checkpoints:
            if secured is None:
                yield None
                continue
            jobs = list(self._rows.jobs_of(secured, source := self._store.use(secured)))
            with self._lock:
                self._secured[source] = secured
                self._unfinished[source] += len(jobs)
            yield from jobs

    def report(self, job: Job, outcomes: list[Outcome]) -> None:
        if any(outcome.status == "interrupted" for outcome in outcomes):
            return
        with self._lock:
            self._unfinished[job.source] -= 1
            if not self._unfinished[job.source]:
                self._store.free(self._secured.pop(job.source))

    def work_left(self, after: Job) -> float:
        with self._lock:
            return self._unfinished.total() - 1 + self._store.waiting * self._scales
