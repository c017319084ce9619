"""One checkpoint of a sweep: merge it, run the command, record the outcome, and only then free the model."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..cache.entries import entry_path, remove_entry
from ..checks.prompts import read_prompts
from ..errors import Cancelled, MaterializeError, os_errors
from ..execute import Result, held_in_cache, open_merge
from ..operations.adapter_merge import AdapterMerge
from ..options.recipe import Recipe
from ..progress import Progress
from ..storage.digests import digest_of
from ..storage.files import list_files, replace_file, sync_folder
from ..storage.hashing import digests
from ..storage.publish import MANIFEST
from ..storage.text import json_bytes
from .command import exit_code, start
from .metrics import read_metrics
from .records import BASE, LOG, Record, read_record, restore, set_aside, write_record

_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Job:
    name: str
    step: int
    recipe: Recipe
    command: tuple[str, ...]
    folder: Path  # for its results
    directory: Path  # where the command runs


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _identity(job: Job, merge: AdapterMerge) -> str:
    """The base is merged at scale 0 with some checkpoint's tokenizer, and does not depend on which."""
    if job.name != BASE:
        return merge.key
    inputs = merge.inputs
    return digest_of([digests(inputs.base.files), digests(inputs.adapters[0].side_files), job.recipe.content_options()])


def _logit_check(recipe: Recipe) -> str | None:
    return digest_of([recipe.tolerance, read_prompts(recipe.prompts)]) if recipe.verify else None


class Attempt:
    """`made` holds the keys of the cache entries that this sweep has built and not freed yet."""

    def __init__(self, job: Job, made: set[str], progress: Progress) -> None:
        self._job, self._made, self._progress = job, made, progress
        self._held = ExitStack()
        self._model = ""
        self._started = False
        self.record = Record(
            name=job.name,
            step=job.step,
            checkpoint=job.recipe.adapter[0],
            command=list(job.command),
            host=os.uname().nodename,
            started=_now(),
        )

    def _update(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)

    def merge(self) -> bool:
        """Whether the command is to run. If not, `record` is final."""
        job, earlier = self._job, read_record(self._job.folder)
        if earlier and earlier.unfreed:  # an interrupted sweep built it
            self._made.add(earlier.unfreed)
        try:
            with os_errors(job.folder):
                merge = open_merge(job.recipe, self._progress)
                merge.hash_inputs()
                key = merge.key
                setup = digest_of([digests(merge.inputs.base.files), job.recipe.content_options()])
                self._update(key=key, identity=_identity(job, merge), setup=setup)
                if earlier and earlier.status != "ok":  # a mistyped flag must not cost a finished evaluation
                    earlier = restore(job.folder, self._is_done) or earlier
                if earlier and self._is_done(earlier):
                    self._resume(earlier, merge)
                    return False
                is_ours = key in self._made or not (entry_path(key) / MANIFEST).exists()
                self._start(key if is_ours else None)
                result = self._hold(merge)
                self.record.verified = _logit_check(job.recipe)
                self._model, self.record.delta_kept = str(result.path), result.manifest["delta_kept"]
                replace_file(job.folder / MANIFEST, json_bytes(result.manifest))
            return True
        except Cancelled:
            raise
        except MaterializeError as error:
            self._fail(error, earlier)
            return False

    def _hold(self, merge: AdapterMerge) -> Result:
        result = self._held.enter_context(held_in_cache(merge))
        if not result.cached:
            self._made.add(merge.key)
        return result

    def _resume(self, earlier: Record, merge: AdapterMerge) -> None:
        """The evaluation stands, but a logit check that it has not had is made now."""
        if (check := _logit_check(self._job.recipe)) and check != earlier.verified:
            self._hold(merge)
            write_record(self._job.folder, earlier := replace(earlier, verified=check))
        self.record = replace(earlier, resumed=True)

    def _is_done(self, earlier: Record) -> bool:
        same = (earlier.identity, earlier.command) == (self.record.identity, self.record.command)
        least, kept = self._job.recipe.min_delta_kept, earlier.delta_kept
        return same and earlier.status == "ok" and (least is None or kept is None or kept >= least)

    def _start(self, unfreed: str | None) -> None:
        folder = self._job.folder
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
        time.sleep(0.5)  # a trainer that is deleting the checkpoint takes a moment over it
        if not Path(self._job.recipe.adapter[0]).exists():
            if earlier and earlier.status == "ok" and not self._started:
                self.record = replace(earlier, resumed=True)
                return
            self._update(status="skipped", error="the checkpoint was deleted")
        else:
            self._update(status="failed", error=str(error))
        with suppress(MaterializeError), os_errors():
            if not self._started:
                self._start(None)
            write_record(self._job.folder, replace(self.record, finished=_now()))

    def evaluate(self, env: Mapping[str, str]) -> None:
        job, began = self._job, time.monotonic()
        values = {"model": self._model, "name": job.name, "results": str(job.folder)}
        try:
            with os_errors(job.command[0]), (job.folder / LOG).open("wb") as log:
                options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
                code = self._wait(start(job.command, values, env, cwd=job.directory, **options))
            self._update(status="failed" if code else "ok", exit_code=code)
            if code:
                self.record.error = f"the command exited with {code}; see {job.folder / LOG}"
            else:
                self._update(**read_metrics(job.folder)._asdict())
        except Cancelled:
            self.record.status = "interrupted"
        except MaterializeError as error:
            self._update(status="failed", error=str(error))
        self._update(finished=_now(), seconds=round(time.monotonic() - began, 3))

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        """The command leads a process group, so that ending it ends the workers that hold the GPU too."""
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return exit_code(process.wait(0.1))
                self._progress.advance()
        except BaseException:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_GRACE_SECONDS)
            raise

    def finish(self) -> None:
        """Make the outcome durable, then free the model if this sweep made it."""
        folder = self._job.folder
        with self._held, os_errors(folder):
            if self._model:
                if self.record.status == "running":
                    self.record.status = "interrupted"
                for path in filter(Path.is_file, (folder / name for name in list_files(folder))):
                    with suppress(OSError), path.open("rb") as file:
                        os.fsync(file.fileno())
                write_record(folder, self.record)
        with os_errors(folder):
            key = self.record.key
            if key and key in self._made and remove_entry(key):
                self._made.discard(key)
            stored = read_record(folder)
            if stored and stored.unfreed and not (entry_path(stored.unfreed) / MANIFEST).exists():
                write_record(folder, replace(stored, unfreed=None))
