"""Keeping a watched checkpoint from its trainer, which may delete it before its turn comes.

    <results>/.secured/<owner>/<number>/.origin      a link to the checkpoint
    <results>/.secured/<owner>/<number>/<run>/...    the run's folder, with that checkpoint alone

Files that the merge reads are hard links, or copies on another disk. Other large files, such as the optimizer's state,
are empty, since only their names matter. What lies beside the checkpoints is a symbolic link.
"""

import errno
import itertools
import os
import re
import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.files.digests import InputFile, LocalFile
from peft_materialize.common.files.disk import list_files
from peft_materialize.common.files.owners import OWNER, is_dead, new_owner, start_heartbeat
from peft_materialize.common.locations.side_files import is_usual_model_file
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import Progress

from .checkpoints import Checkpoint, belongs_to, checkpoint_of, find_checkpoints
from .contents import is_deleted

_SECURED, _ORIGIN = ".secured", ".origin"
_SMALL = 1 << 20
NO_ROOM = "the disk is too full"


@dataclass
class Secured:
    """A watched checkpoint, with the copy that keeps it from its trainer."""

    checkpoint: Checkpoint
    path: Path | None = None  # None: the checkpoint itself is all there is
    failure_reason: str | None = None  # why so
    is_copy: bool = False
    place: Path | None = None  # its numbered folder in the store


class Store:
    """One sweep's secured checkpoints. It leaves free on its disk twice the size of the largest checkpoint seen."""

    def __init__(self, results: Path, progress: Progress) -> None:
        self._progress = progress
        self._folder = results / _SECURED / new_owner()
        self._numbers = itertools.count()
        self._reserve = 0  # the bytes to leave free
        self._waiting: list[Secured] = []
        self._lock = threading.Lock()
        self._stop_heartbeat = start_heartbeat(lambda: self._folder)

    @property
    def waiting(self) -> int:
        """The number of secured checkpoints whose turn has not come."""
        return len(self._waiting)

    def _new_place(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / str(next(self._numbers))

    def _has_room(self, size: int) -> bool:
        usage = shutil.disk_usage(self._folder)
        return not usage.total or usage.free - size >= self._reserve  # some FUSE mounts report no size at all

    def secure(self, checkpoint: Checkpoint, read: Collection[InputFile]) -> Secured:
        """Link or copy a checkpoint into the store. `read` are the files that its merge reads."""
        secured = Secured(checkpoint)
        own = checkpoint.folder
        if not isinstance(own, Path):
            return Secured(checkpoint, failure_reason="it lay in a bucket")
        run = own.parent
        place = None
        try:
            place = self._new_place()
            mirror = place / run.name
            mirror.mkdir(parents=True)
            inside = [own / name for name in list_files(own)] or [own]
            sizes = {path: path.stat().st_size for path in inside if path.is_file()}
            self._reserve = max(self._reserve, 2 * sum(sizes.values()))
            wanted = {file.path.resolve() for file in read if isinstance(file, LocalFile)}
            for path in inside:
                target = mirror / path.relative_to(run)
                target.parent.mkdir(parents=True, exist_ok=True)
                if path not in sizes:
                    target.symlink_to(path.resolve())
                elif path.resolve() in wanted or sizes[path] < _SMALL or _is_setting(path):
                    secured.is_copy |= self._link_or_copy(path.resolve(), target)
                else:
                    target.touch()
            checkpoints = {own, *(other.folder for other in find_checkpoints(checkpoint.run))}
            for path in set(run.iterdir()) - checkpoints:
                (mirror / path.name).symlink_to(path)
            (place / _ORIGIN).symlink_to(own / checkpoint.inside)
        except OSError as error:
            if place:
                shutil.rmtree(place, ignore_errors=True)
            secured.failure_reason = NO_ROOM if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            return secured
        return self._hold(secured, place)

    def _link_or_copy(self, source: Path, target: Path) -> bool:
        """True if it was copied."""
        try:
            os.link(source, target)
        except OSError:  # another disk, or one without links
            with source.open("rb") as original, target.open("xb") as copy:
                if not self._has_room(os.fstat(original.fileno()).st_size):
                    raise OSError(errno.ENOSPC, NO_ROOM) from None
                shutil.copyfileobj(original, copy)
            return True
        return False

    def _hold(self, secured: Secured, place: Path) -> Secured:
        own = secured.checkpoint.folder
        with self._lock:
            secured.place, secured.path = place, place / own.parent.name / own.name / secured.checkpoint.inside
            self._waiting.append(secured)
        return secured

    def adopt(self, runs: Collection[Place]) -> list[Secured]:
        """Take over what an interrupted sweep had secured of these runs, and its trainer has deleted since."""
        adopted = []
        for folder in self._folder.parent.glob("*"):
            if not re.fullmatch(OWNER, folder.name) or not is_dead(folder.name, folder):
                continue
            for place in list(folder.glob("*")):
                with suppress(OSError):  # another sweep was quicker
                    if not (origin := _deleted_origin(place)):
                        shutil.rmtree(place)
                    elif run := next((run for run in runs if belongs_to(origin, run)), None):
                        checkpoint = checkpoint_of(run, origin)
                        adopted.append(self._hold(Secured(checkpoint), place.rename(self._new_place())))
            with suppress(OSError):
                folder.rmdir()
        return adopted

    def make_room(self) -> None:
        """While the disk is nearly full, give up waiting checkpoints that take space: the oldest first."""
        with self._lock:
            for secured in list(self._waiting):
                if not self._folder.is_dir() or self._has_room(0):
                    return
                if secured.is_copy or is_deleted(secured.checkpoint.path):
                    self._waiting.remove(secured)
                    _remove(secured)
                    secured.failure_reason = NO_ROOM

    def use(self, secured: Secured) -> Place:
        """Where to read it. From now on it stays until it is freed."""
        with self._lock:
            self._waiting = [other for other in self._waiting if other is not secured]
            return secured.path or secured.checkpoint.path

    def free(self, secured: Secured) -> None:
        """Remove a checkpoint's copy."""
        self.use(secured)
        _remove(secured)

    def close(self) -> None:
        """After an interruption, what exists nowhere else stays for the next sweep to adopt."""
        self._stop_heartbeat()
        kept = []
        for place in list(self._folder.glob("*")):
            if origin := _deleted_origin(place):
                kept.append(origin.name)
            else:
                shutil.rmtree(place, ignore_errors=True)
        if kept:
            self._progress.on_warning(
                f"{', '.join(sorted(kept))}: deleted by the trainer and not evaluated yet, so kept in {self._folder}. "
                "Run the sweep again with --watch, or delete that folder"
            )
        with suppress(OSError):  # something is kept, or another sweep is using it
            self._folder.rmdir()
            self._folder.parent.rmdir()


def _is_setting(path: Path) -> bool:
    return path.suffix == ".json" or is_usual_model_file(path.name)


def _deleted_origin(place: Path) -> Path | None:
    marker = place / _ORIGIN
    return marker.readlink() if marker.is_symlink() and is_deleted(marker.readlink()) else None


def _remove(secured: Secured) -> None:
    if secured.place:
        shutil.rmtree(secured.place, ignore_errors=True)
        secured.place = secured.path = None


def original_of(text: str) -> str:
    """The checkpoint that a secured copy stands for. Any other name stays as it is."""
    places = (folder for folder in Path(text).parents if folder.parent.parent.name == _SECURED)
    return next((str((place / _ORIGIN).readlink()) for place in places), text)


def left_waiting(results: Path) -> list[Path]:
    """The checkpoints that their trainer has deleted, and that a sweep which has ended still holds a copy of."""
    owners = [folder for folder in (results / _SECURED).glob("*") if re.fullmatch(OWNER, folder.name)]
    places = [place for folder in owners if is_dead(folder.name, folder) for place in folder.glob("*")]
    return sorted(filter(None, map(_deleted_origin, places)))
