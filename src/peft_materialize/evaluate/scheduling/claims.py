"""Claims, by which sweeps that write to one results folder share the work.

    <results>/.claims/<name>/<owner>

A claim is a folder that holds its owner's file. It is renamed into place, which fails while another one is there.
"""

import dataclasses
import errno
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from peft_materialize.common.files.owners import OWNER, is_dead, new_owner, silence, start_heartbeat
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Job

from .executors.job_threads import Jobs

_CLAIMS = ".claims"
# Two sweeps may evaluate one row if a claim lapses. That wastes time and harms no result, so this can be short.
_SILENT_SECONDS = 300


class Claims:
    """Those that one sweep holds."""

    def __init__(self, results: Path) -> None:
        self._folder = results / _CLAIMS
        self._held: dict[str, tuple[Path, Callable[[], None]]] = {}

    def take(self, name: str) -> bool:
        """Claim a row or a file, and return whether that succeeded. The claim of a dead or silent sweep is broken."""
        place = self._folder / name
        owner = new_owner()
        for theirs in place.glob("*"):
            if (
                not re.fullmatch(OWNER, theirs.name)
                or is_dead(theirs.name, theirs)
                or silence(theirs) > _SILENT_SECONDS
            ):
                theirs.unlink(missing_ok=True)
        draft = self._folder / f".{owner}"
        draft.mkdir(parents=True)
        try:
            (draft / owner).touch()
            draft.rename(place)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        self._held[name] = place / owner, start_heartbeat(lambda: place / owner)
        return True

    def release(self, name: str) -> None:
        """Give up one claim."""
        path, stop_heartbeat = self._held.pop(name)
        stop_heartbeat()
        with suppress(OSError):  # the next owner is in already
            path.unlink()
            path.parent.rmdir()

    def close(self) -> None:
        """Give up all claims."""
        for name in list(self._held):
            self.release(name)

    @contextmanager
    def in_turn(self, name: str) -> Iterator[None]:
        """Wait for a claim, and hold it during the block."""
        while not self.take(name):
            time.sleep(0.05)
        try:
            yield
        finally:
            self.release(name)

    def share(self, jobs: Jobs, progress: Progress) -> Iterator[Job | None]:
        """Each job once it is claimed. One that is taken is put off until it is free, and is then usually done."""
        put_off: list[Job] = []

        def freed() -> Iterator[Job]:
            busy = set()  # a checkpoint that was saved again stays behind its first version
            for job in list(put_off):
                if job.row.name not in busy and self.take(job.row.name):
                    put_off.remove(job)
                    yield job
                busy.add(job.row.name)

        for job in jobs:
            if job is None:
                yield from freed()
                yield None
            elif all(other.row.name != job.row.name for other in put_off) and self.take(job.row.name):
                yield job
            else:
                put_off.append(dataclasses.replace(job, waited_since=time.time()))
                if job.row.name not in self._held:
                    progress.on_note(f"{job.row.name}: another sweep is evaluating it")
        while put_off:
            progress.advance()
            yield from freed()
            yield None
            time.sleep(0.2 if put_off else 0)
