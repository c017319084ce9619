"""From checkpoints to jobs: the base's row, and one for each checkpoint and scale."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..options.recipe import Recipe
from ..results.names import short_names
from ..results.records import BASE
from .job import Job
from .runs.contents import files_read, recipe_for
from .runs.secured import Secured, Store
from .settings import Sweep


class Rows:
    """A secured checkpoint is freed when the last of its jobs is done."""

    def __init__(self, sweep: Sweep, recipe: Recipe, store: Store) -> None:
        self._sweep, self._recipe, self._store = sweep, recipe, store
        self._runs = short_names(sweep.checkpoints)
        self._base_is_due = sweep.include_base
        self._secured: dict[Path, Secured] = {}
        self._unfinished: Counter[Path] = Counter()
        self._lock = threading.Lock()

    def jobs(self, checkpoints: Iterable[Secured | None]) -> Iterator[Job | None]:
        for secured in checkpoints:
            if secured is None:
                yield None
                continue
            jobs = list(self._jobs_of(secured, source := self._store.use(secured)))
            with self._lock:
                self._secured[source] = secured
                self._unfinished[source] += len(jobs)
            yield from jobs

    def done(self, job: Job) -> None:
        with self._lock:
            self._unfinished[job.source] -= 1
            if not self._unfinished[job.source]:
                self._store.free(self._secured.pop(job.source))

    def _jobs_of(self, secured: Secured, source: Path) -> Iterator[Job]:
        sweep, checkpoint = self._sweep, secured.checkpoint
        cause = f", and could not be kept: {secured.obstacle}" if secured.obstacle else " before it was evaluated"

        def job(name: str, strength: float, run: str | None = None, scale: float | None = None) -> Job:
            recipe, folder = recipe_for(source, self._recipe, strength), sweep.results / name
            why_lost = f"the checkpoint was deleted{cause}"
            places = (folder, Path.cwd())
            return Job(name, checkpoint, source, recipe, sweep.command, *places, run, scale, why_lost, sweep.vllm_args)

        if self._base_is_due and files_read(source, self._recipe):
            self._base_is_due = False
            yield job(BASE, 0.0)  # the base's weights, with the checkpoint's tokenizer and template
        run = self._runs[checkpoint.path.parent] if len(self._runs) > 1 else None
        name = f"{run}--{checkpoint.name}" if run else checkpoint.name
        for scale in sweep.scales:
            yield job(f"{name}@{scale:.15g}", scale, run, scale)
        if not sweep.scales:
            yield job(name, self._recipe.scale[0], run)
