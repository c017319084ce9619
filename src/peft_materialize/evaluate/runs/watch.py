"""Following runs that are still training. A thread of its own does it, so that it never waits for an evaluation."""

import itertools
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.files.disk import list_files
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.bucket_client import Bucket, version_of
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.options.places import Place, Url
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.adapters.record import record_is_coming
from peft_materialize.merge.inputs.scan.files_read import files_read
from peft_materialize.merge.inputs.trainers import END_MARKS, LAST_STEP_FILES

from .checkpoints import TRAINER_STATE, Checkpoint, StepSelection, checkpoint_at, find_checkpoints, split_glob
from .contents import is_deleted
from .secured import Secured, Store

_POLL_SECONDS = 0.1
_RECHECK_SECONDS = 2.0  # of a checkpoint that was taken, in case it is saved again
_BUCKET_POLL_SECONDS, _BUCKET_RECHECK_SECONDS = 2.0, 60.0  # each request is paid for
# How long a checkpoint must stay unchanged: with its trainer's word that it is complete, and without.
_QUIET_SECONDS, _QUIET_UNMARKED_SECONDS = 1.0, 15.0

_Files = frozenset[tuple[str, object]]  # each one's name, and what tells its versions apart


def _files(checkpoint: Checkpoint, progress: Progress) -> _Files:
    """Empty once it is gone, or going."""
    if isinstance(folder := checkpoint.folder, Url):
        bucket = Bucket(folder, progress)
        entries = bucket.files_below(folder)
        if not entries:  # it may be a single file
            entries = {name: entry for name, entry in bucket.entries(folder.parent).items() if name == folder.name}
        return frozenset((name, version_of(entry)) for name, entry in entries.items())
    paths = [folder / name for name in list_files(folder)] or [folder]
    try:
        stats = {path: path.stat() for path in paths if not path.is_dir()}
    except OSError:
        return frozenset()
    return frozenset((str(path), (status.st_size, status.st_mtime_ns)) for path, status in stats.items())


def _trainer_state(checkpoint: Checkpoint, progress: Progress) -> dict[str, Any] | None:
    """None while the trainer has not written it, or only in part."""
    try:
        folder = folder_at(checkpoint.folder, progress)
        return folder.open(TRAINER_STATE).read_object(INDEX_LIMIT) if TRAINER_STATE in folder.names() else None
    except (OSError, MaterializeError):
        return None


def _is_marked(checkpoint: Checkpoint, progress: Progress) -> bool:
    """Trainer writes trainer_state.json last, prime-rl a mark, and verl then names the step in a file of the run."""
    with suppress(OSError, ValueError, MaterializeError):
        run = folder_at(checkpoint.folder.parent, progress)
        for file in (run.open(name) for name in run.names() if name in LAST_STEP_FILES):
            return int(file.read(0, file.size)) >= checkpoint.step
        if set(END_MARKS) & {*run.child(checkpoint.folder.name).names()}:
            return True
    return _trainer_state(checkpoint, progress) is not None


@dataclass
class _Followed:
    """One version of a checkpoint."""

    files: _Files
    since: float
    secured: Secured | None = None  # as soon as it may be complete
    is_marked: bool = False
    taken_at: float | None = None


class _RunWatcher:
    def __init__(
        self,
        run: Place,
        selection: StepSelection,
        recipe: Recipe,
        store: Store,
        take: Callable[[Secured], None],
        progress: Progress,
    ) -> None:
        self._run = run
        self._selection = selection
        self._recipe = recipe
        self._store = store
        self._take = take
        self._progress = progress
        self._is_remote = isinstance(run, Url)
        self._polled_at = -math.inf
        self._is_waiting = True
        self._seen: set[Checkpoint] = set()
        self._followed: dict[Checkpoint, _Followed] = {}
        self._marks = False  # whether this trainer marks complete checkpoints
        self._state: dict[str, Any] = {}  # the trainer's latest
        self._first_step: int | None = None
        self.last_activity = time.monotonic()

    def poll(self, timed_out: bool) -> bool:
        """Whether some checkpoint is still to be taken."""
        if self._is_remote and time.monotonic() - self._polled_at < _BUCKET_POLL_SECONDS:
            return self._is_waiting or timed_out  # it ends only on a fresh look
        try:
            self._is_waiting = self._poll(timed_out)
        except EnvironmentFailure:  # a bucket that is out of reach for a while must not end a long watch
            if timed_out:
                raise
            self._is_waiting = True
        self._polled_at = time.monotonic()
        return self._is_waiting

    def _poll(self, timed_out: bool) -> bool:
        present = find_checkpoints(self._run, self._progress)
        self._seen |= set(present)
        if present:
            self._marks = self._marks or any(_is_marked(checkpoint, self._progress) for checkpoint in present)
            self._first_step = present[-1].step if self._first_step is None else self._first_step
            if self._state.get("step") != present[-1].step and (state := _trainer_state(present[-1], self._progress)):
                self._state = {name: state.get(name) for name in ("max_steps", "save_steps")}
                self._state["step"] = present[-1].step
                self._seen |= self._missed(present[-1])
        newest = max(self._seen, default=None)
        chosen = self._selection.pick(sorted(self._seen))
        waiting = [self._follow(checkpoint, checkpoint != newest, timed_out) for checkpoint in chosen]
        return any(waiting)

    def _missed(self, latest: Checkpoint) -> set[Checkpoint]:
        """Those that came and went unseen, as while the sweep was suspended."""
        stride = self._state["save_steps"]
        steps = sorted(checkpoint.step for checkpoint in self._seen)
        # Trainer states save_steps even when it saves by the epoch, so the run must show that stride too.
        if type(stride) is not int or stride not in (
            after - before for before, after in itertools.pairwise([0, *steps])
        ):
            return set()
        start = self._first_step or latest.step
        if stride < 1 or any(step % stride for step in steps[:-1]):
            return set()
        relative = str(latest.path).removeprefix(f"{split_glob(self._run)[0]}/")
        paths = (
            relative.replace(latest.folder.name, f"checkpoint-{step}") for step in range(start, latest.step, stride)
        )
        return {checkpoint_at(self._run, path) for path in paths}

    @property
    def has_ended(self) -> bool:
        total = self._state.get("max_steps")
        return isinstance(total, int) and 0 < total <= self._state["step"]

    def left_out(self) -> list[str]:
        """A message for each checkpoint that was wanted, and not taken."""
        untaken = [checkpoint for checkpoint, followed in self._followed.items() if followed.taken_at is None]
        absent = self._selection.absent_from(self._seen) if self._seen else []
        return [f"{checkpoint.path} is still incomplete, and was not evaluated" for checkpoint in untaken] + [
            f"{self._run} had no step {step} while it was watched" for step in absent
        ]

    def _follow(self, checkpoint: Checkpoint, has_successor: bool, timed_out: bool) -> bool:
        """Look at one checkpoint, and take it if it is complete. Return whether it is still to be taken."""
        now = time.monotonic()
        followed = self._followed.get(checkpoint)
        recheck = _BUCKET_RECHECK_SECONDS if self._is_remote else _RECHECK_SECONDS
        if followed and followed.taken_at and now - followed.taken_at < recheck:
            return False
        if isinstance(checkpoint.path, Path) and record_is_coming(checkpoint.path):
            self.last_activity = now
            return True
        has_mark = _is_marked(checkpoint, self._progress)
        files = _files(checkpoint, self._progress)  # after the mark, which then vouches for these files
        if followed is None or not files <= followed.files:  # files that only go missing are being deleted
            if followed and followed.secured and not followed.taken_at:
                self._store.free(followed.secured)
            followed = self._followed[checkpoint] = _Followed(files, now)
            self.last_activity = now
        if followed.taken_at:
            followed.taken_at = now
            return False
        marked = followed.is_marked = followed.is_marked or has_mark
        may_be_complete = marked or (not self._marks and now > followed.since)
        is_due = may_be_complete and not followed.secured and files == followed.files
        if is_due and (read := files_read(checkpoint.path, self._recipe)):
            followed.secured = self._store.secure(checkpoint, read)
        quiet = now - followed.since
        readable = bool(followed.secured)
        is_gone = is_deleted(checkpoint.path)
        if is_gone or (readable and (marked or (not self._marks and (has_successor or timed_out)))):
            ready = quiet >= _QUIET_SECONDS
        else:  # a broken one that nobody is writing any more is taken too, and fails with its cause
            is_left = quiet >= (_QUIET_SECONDS if timed_out else _QUIET_UNMARKED_SECONDS)
            ready = is_left and (has_successor or marked or (readable and not self._marks))
        if not ready:
            return not (timed_out and quiet >= _QUIET_SECONDS)
        followed.taken_at = self.last_activity = now
        self._take(followed.secured or Secured(checkpoint))
        return False


@contextmanager
def watching(
    runs: Sequence[Place],
    selection: StepSelection,
    recipe: Recipe,
    idle_timeout: float | None,
    store: Store,
    progress: Progress,
) -> Iterator[Iterator[Secured | None]]:
    """Gives each checkpoint once it is complete, again if it is rewritten, and None while there is nothing new."""
    taken: queue.Queue[Secured] = queue.Queue()
    of_polling = Progress()  # cancelling it also ends a request that hangs
    stop = of_polling.cancelled
    watchers = [_RunWatcher(run, selection, recipe, store, taken.put, of_polling) for run in runs]
    for secured in sorted(store.adopt(runs), key=lambda secured: secured.checkpoint):
        if selection.has_step(secured.checkpoint.step):
            taken.put(secured)

    def poll() -> None:
        while not stop.is_set():
            idle = time.monotonic() - max(watcher.last_activity for watcher in watchers)
            timed_out = idle_timeout is not None and idle > idle_timeout
            waiting = [watcher.poll(timed_out) for watcher in watchers]
            store.make_room()
            if not any(waiting) and (timed_out or all(watcher.has_ended for watcher in watchers)):
                messages = [message for watcher in watchers for message in watcher.left_out()]
                progress.report(finding("checkpoint-missed", message) for message in messages)
                return
            stop.wait(_POLL_SECONDS)

    def found() -> Iterator[Secured | None]:
        while not (polling.done() and taken.empty()):
            progress.advance()
            try:
                yield taken.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                yield None
        polling.result()

    with ThreadPoolExecutor(1) as pool:
        try:
            polling = pool.submit(poll)
            yield found()
        finally:
            stop.set()
