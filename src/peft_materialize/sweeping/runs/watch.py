"""Following runs that are still training. A thread of its own does it, so that it never waits for an evaluation."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...adapters.record import record_is_coming
from ...errors import MaterializeError
from ...findings import finding
from ...options.recipe import Recipe
from ...progress import Progress
from ...storage.files import list_files
from ...storage.text import read_object
from .checkpoints import TRAINER_STATE, Checkpoint, Selection, find_checkpoints
from .contents import files_read, is_deleted
from .secured import Secured, Store

_POLL_SECONDS = 0.1
_RECHECK_SECONDS = 2.0  # of a checkpoint that was taken, in case it is saved again
# How long a checkpoint must stay unchanged: with its trainer's word that it is complete, and without.
_QUIET_SECONDS, _QUIET_UNMARKED_SECONDS = 1.0, 15.0

_Files = frozenset[tuple[str, int, int]]  # name, size, mtime


def _files(checkpoint: Checkpoint) -> _Files:
    """Empty once it is gone, or going."""
    paths = [checkpoint.path / name for name in list_files(checkpoint.path)] or [checkpoint.path]
    try:
        stats = {path: path.stat() for path in paths if not path.is_dir()}
    except OSError:
        return frozenset()
    return frozenset((str(path), status.st_size, status.st_mtime_ns) for path, status in stats.items())


def _trainer_state(checkpoint: Path) -> dict[str, Any] | None:
    """None while the trainer has not written it, or only in part."""
    try:
        return read_object(checkpoint / TRAINER_STATE)
    except (OSError, MaterializeError):
        return None


def _is_marked(checkpoint: Checkpoint) -> bool:
    """Trainer writes trainer_state.json last, and verl then names the step in a file of the run."""
    try:
        return int((checkpoint.path.parent / "latest_checkpointed_iteration.txt").read_text()) >= checkpoint.step
    except (OSError, ValueError):
        return _trainer_state(checkpoint.path) is not None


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
        self, run: Path, selection: Selection, recipe: Recipe, store: Store, take: Callable[[Secured], None]
    ) -> None:
        self._run, self._selection, self._recipe, self._store, self._take = run, selection, recipe, store, take
        self._seen: set[Checkpoint] = set()
        self._followed: dict[Checkpoint, _Followed] = {}
        self._marks = False  # whether this trainer marks complete checkpoints
        self._state: dict[str, Any] = {}  # the trainer's latest
        self._first_step: int | None = None
        self.last_activity = time.monotonic()

    def poll(self, timed_out: bool) -> bool:
        """Whether some checkpoint is still to be taken."""
        present = find_checkpoints(self._run)
        self._seen |= set(present)
        if present:
            self._marks = self._marks or any(map(_is_marked, present))
            self._first_step = present[-1].step if self._first_step is None else self._first_step
            if self._state.get("step") != present[-1].step and (state := _trainer_state(present[-1].path)):
                self._state = {name: state.get(name) for name in ("max_steps", "save_steps")}
                self._state["step"] = present[-1].step
                self._seen |= self._missed(present[-1])
        newest = max(self._seen, default=None)
        chosen = self._selection.pick(sorted(self._seen))
        return any([self._follow(one, one != newest, timed_out) for one in chosen])  # noqa: C419 (each is looked at)

    def _missed(self, latest: Checkpoint) -> set[Checkpoint]:
        """Those that came and went unseen, as while the sweep was suspended."""
        stride, steps = self._state["save_steps"], sorted(one.step for one in self._seen)
        # Trainer states save_steps even when it saves by the epoch, so the run must show that stride too.
        if type(stride) is not int or stride not in (
            after - before for before, after in itertools.pairwise([0, *steps])
        ):
            return set()
        start = self._first_step or latest.step
        if stride < 1 or any(step % stride for step in steps[:-1]):
            return set()
        return {Checkpoint(step, self._run / f"checkpoint-{step}") for step in range(start, latest.step, stride)}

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
        now, followed = time.monotonic(), self._followed.get(checkpoint)
        if followed and followed.taken_at and now - followed.taken_at < _RECHECK_SECONDS:
            return False
        if record_is_coming(checkpoint.path):
            self.last_activity = now
            return True
        has_mark, files = _is_marked(checkpoint), _files(checkpoint)  # in this order: a mark vouches for these files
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
        quiet, readable, is_gone = now - followed.since, bool(followed.secured), is_deleted(checkpoint.path)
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
    runs: Sequence[Path],
    selection: Selection,
    recipe: Recipe,
    idle_timeout: float | None,
    store: Store,
    progress: Progress,
) -> Iterator[Iterator[Secured | None]]:
    """Gives each checkpoint once it is complete, again if it is rewritten, and None while there is nothing new."""
    taken: queue.Queue[Secured] = queue.Queue()
    stop = threading.Event()
    watchers = [_RunWatcher(run, selection, recipe, store, taken.put) for run in runs]
    for secured in sorted(store.adopt(runs), key=lambda one: one.checkpoint):
        if not selection.steps or any(secured.checkpoint.step in steps for steps in selection.steps):
            taken.put(secured)

    def poll() -> None:
        while not stop.is_set():
            idle = time.monotonic() - max(watcher.last_activity for watcher in watchers)
            timed_out = idle_timeout is not None and idle > idle_timeout
            waiting = [watcher.poll(timed_out) for watcher in watchers]
            store.make_room()
            if not any(waiting) and (timed_out or all(watcher.has_ended for watcher in watchers)):
                progress.report(finding("checkpoint-missed", one) for watcher in watchers for one in watcher.left_out())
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
