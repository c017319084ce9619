"""One row of a sweep: prepare its model, run the command, record the outcome, and only then free the model."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from msgspec import UNSET
from msgspec.structs import replace

from ..audit.rounding import rounding_findings
from ..checks.prompts import read_prompts
from ..errors import Cancelled, MaterializeError, os_errors
from ..execute import Merge, open_merge
from ..manifest import read_manifest
from ..options.recipe import Recipe
from ..progress import Progress
from ..results.losses import keep_losses
from ..results.readers.metrics import read_scores
from ..results.records import BASE, LOG, Record, read_record, restore, set_aside, with_noise, write_record
from ..storage.digests import digest_of
from ..storage.files import list_files, replace_file, sync_folder
from ..storage.publish import MANIFEST
from ..storage.text import json_bytes
from .command import script_digests, start, unfilled
from .models.provider import Prepared, Provider
from .runs.checkpoints import Checkpoint
from .runs.contents import base_identity, is_deleted, origin_of, setup_of


@dataclass(frozen=True)
class Job:
    name: str
    checkpoint: Checkpoint
    source: Path  # what is read: the checkpoint, or the copy that --watch secured
    recipe: Recipe
    command: tuple[str, ...]
    folder: Path  # for its results
    directory: Path  # where the command runs
    run: str | None = None  # with several --checkpoints
    scale: float | None = None  # with --scales
    why_lost: str = "the checkpoint was deleted"
    vllm_args: tuple[str, ...] = ()  # they may change the scores, as the command may
    was_claimed: bool = False  # another sweep was at it, whose failure then stands too


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_record(job: Job) -> Record:
    return Record(
        name=job.name,
        step=0 if job.name == BASE else job.checkpoint.step,
        run=UNSET if job.run is None else job.run,
        scale=UNSET if job.scale is None else job.scale,
        checkpoint=str(job.checkpoint.path),
        command=list(job.command),
        host=os.uname().nodename,
        started=_now(),
    )


def _logit_check(recipe: Recipe) -> str | None:
    return digest_of([recipe.tolerance, read_prompts(recipe.prompts)]) if recipe.verify else None


class Attempt:
    """Call `prepare`, then `evaluate` if it says so, and `finish` in any case."""

    def __init__(self, job: Job, provider: Provider, progress: Progress) -> None:
        self.job, self._provider, self._progress = job, provider, progress
        self.record = new_record(job)
        self._held = ExitStack()
        self._prepared: Prepared | None = None
        self._started = False

    def _update(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)

    def prepare(self) -> bool:
        """Whether the command is to run. If not, `record` is final."""
        job, earlier = self.job, read_record(self.job.folder)
        if earlier and earlier.unfreed:
            self._provider.adopt(earlier.unfreed)
        try:
            with os_errors(job.folder):
                merge = open_merge(job.recipe, self._progress)
                merge.hash_inputs()
                identity = base_identity(merge) if job.name == BASE else merge.key
                setup = setup_of(merge, ignoring_scale=job.scale is not None)
                if job.vllm_args:
                    identity, setup = (digest_of([part, job.vllm_args]) for part in (identity, setup))
                self._update(key=merge.key, identity=identity, setup=setup)
                self._update(origin=origin_of(merge, job.vllm_args) or UNSET)
                if earlier and earlier.status != "ok":  # a mistyped flag must not cost a finished evaluation
                    earlier = restore(job.folder, self._is_done) or earlier
                if earlier and self._is_done(earlier):
                    self._resume(earlier, merge)
                    return False
                if earlier and job.was_claimed and earlier.status == "failed" and self._is_same(earlier):
                    self.record = replace(earlier, resumed=True)
                    return False
                self._start(merge.key if self._provider.will_own(merge.key) else None)
                self._prepared = self._held.enter_context(self._provider.prepare(merge))
                self._update(verified=_logit_check(job.recipe), delta_kept=self._prepared.manifest["delta_kept"])
                self._describe_model(self._prepared)
            return True
        except Cancelled:
            raise
        except MaterializeError as error:
            self._fail(error, earlier)
            return False

    def _describe_model(self, prepared: Prepared) -> None:
        job = self.job
        replace_file(job.folder / MANIFEST, json_bytes(_renamed(prepared.manifest, job)))
        if job.name != BASE:
            keep_losses(job.source, job.folder)

    def _resume(self, earlier: Record, merge: Merge) -> None:
        """The evaluation stands, but the checks that it has not had are made now."""
        if self.job.recipe.strict:
            manifest = read_manifest(self.job.folder)
            merge.recipe.policy.enforce([*merge.findings, *(rounding_findings(manifest, True) if manifest else ())])
        moved_to = UNSET if self.record.checkpoint == earlier.checkpoint else self.record.checkpoint
        record = replace(with_noise(earlier, self.job.folder), moved_to=moved_to, origin=self.record.origin)
        if (check := _logit_check(self.job.recipe)) and check != earlier.verified:
            self._held.enter_context(self._provider.prepare(merge))
            record = replace(record, verified=check)
        if record != earlier:
            write_record(self.job.folder, record)
        self.record = replace(record, resumed=True)

    def _is_same(self, earlier: Record) -> bool:
        return (earlier.identity, earlier.command) == (self.record.identity, self.record.command)

    def _is_done(self, earlier: Record) -> bool:
        least, kept = self.job.recipe.min_delta_kept, earlier.delta_kept
        return self._is_same(earlier) and earlier.status == "ok" and (least is None or kept is None or kept >= least)

    def _start(self, unfreed: str | None) -> None:
        folder = self.job.folder
        if list_files(folder):
            if not read_record(folder) and not all(name.endswith(".tmp") for name in list_files(folder)):
                raise MaterializeError(f"{folder} holds files that no sweep wrote", "choose another --results folder")
            set_aside(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.record.unfreed = unfreed
        write_record(folder, self.record)
        sync_folder(folder.parent)
        self._started = True

    def _fail(self, error: MaterializeError, earlier: Record | None) -> None:
        if not is_deleted(self.job.source):
            time.sleep(0.5)  # a trainer that is deleting the checkpoint takes a moment over it
        if is_deleted(self.job.source):
            if earlier and earlier.status == "ok" and not self._started:
                self.record = replace(earlier, resumed=True)
                return
            self._update(status="skipped", error=self.job.why_lost)
        else:
            self._update(status="failed", error=_renamed(str(error), self.job))
        with suppress(MaterializeError), os_errors():
            if not self._started:
                self._start(None)
            write_record(self.job.folder, replace(self.record, finished=_now()))

    def evaluate(self, slot: Mapping[str, str]) -> None:
        """`slot` is added to the command's environment."""
        assert self._prepared
        job, began = self.job, time.monotonic()
        self._update(scripts=script_digests(job.command, job.directory) or UNSET)
        try:
            with os_errors(job.command[0]), self._log(self._prepared) as log, self._prepared.in_use(slot) as model:
                values = {**model, "name": job.name, "results": str(job.folder)}
                options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
                with start(job.command, values, slot, cwd=job.directory, **options) as tree:
                    code = tree.wait(self._progress)
            self._update(status="failed" if code else "ok", exit_code=code)
            if code:
                self.record.error = f"the command exited with {code}; see {job.folder / LOG}"
                if left := unfilled(job.command, values):
                    self.record.error += f". Only --serve and --url fill in {' and '.join(left)}"
            else:
                self._update(**read_scores(job.folder).for_record())
        except Cancelled:
            self.record.status = "interrupted"
        except MaterializeError as error:
            self._update(status="failed", error=str(error))
        self._update(finished=_now(), seconds=round(time.monotonic() - began, 3))

    @contextmanager
    def _log(self, prepared: Prepared) -> Iterator[IO[bytes]]:
        """Many commands begin by clearing their output folder. What was ours in it is put back."""
        path = self.job.folder / LOG
        with path.open("w+b") as log:
            try:
                yield log
            finally:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    log.seek(0)
                    with path.open("wb") as restored:
                        shutil.copyfileobj(log, restored)
                if not (path.parent / MANIFEST).exists():
                    self._describe_model(prepared)

    def finish(self) -> None:
        """Make the outcome durable, then free the model."""
        folder = self.job.folder
        with self._held, os_errors(folder):
            if self._prepared and folder.is_dir():
                if self.record.status == "running":
                    self.record.status = "interrupted"
                for path in filter(Path.is_file, (folder / name for name in list_files(folder))):
                    with suppress(OSError), path.open("rb") as file:
                        os.fsync(file.fileno())
                write_record(folder, self.record)
        with os_errors(folder):
            if self.record.key:
                self._provider.free(self.record.key)
            stored = read_record(folder)
            if stored and stored.unfreed and self._provider.free(stored.unfreed):
                write_record(folder, replace(stored, unfreed=None))


def _renamed(value: Any, job: Job) -> Any:
    """Text or JSON that names the checkpoint itself, and not its secured copy, which is soon gone."""
    if job.source == job.checkpoint.path:
        return value
    if isinstance(value, dict):
        return {key: _renamed(item, job) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, job) for item in value]
    return value.replace(str(job.source.parent), str(job.checkpoint.path.parent)) if isinstance(value, str) else value
