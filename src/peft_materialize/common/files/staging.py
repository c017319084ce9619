"""Staging folders, in which an output is built, and through which processes take turns to publish without locks.

A staging folder is named `.materialize-<tag>-<owner>.<phase>`, and lies beside its target or inside it. The tag
identifies the target, and the owner identifies the process (see `owners.py`).

In the `build` phase the folder is private. Before a process changes the target, it announces that by renaming its
folder to the `commit` phase. It goes ahead only if it then sees no other announcement, so at most one process does.
We do not use `flock`, because it does nothing on some cluster file systems.

A mounted bucket cannot rename a folder that holds files. There, the announcement is a file named `committing` inside
the staging folder.
"""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.progress import Progress

from .digests import digest_of
from .owners import OWNER, is_dead, new_owner, silence, start_heartbeat

_NAME = re.compile(rf"\.materialize-([0-9a-f]{{12}})-({OWNER})\.(build|commit)")
# Waiting for another builder only saves work, so a stopped one is not waited for long.
_PATIENCE_SECONDS = 20.0
_COMMIT_TIMEOUT_SECONDS = 120.0
_ANNOUNCEMENT = "committing"
# The tag of a staging folder inside its target. It is fixed, since a mount point has other names in other containers.
_INSIDE_TAG = "0" * 12
# The errors with which mounted buckets decline a rename. gcsfuse gives EMFILE for a folder that is not empty.
NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EMFILE, errno.EXDEV, errno.EPERM)


@dataclass(frozen=True)
class StagingFolder:
    """A staging folder that was found on disk. It may belong to any process."""

    path: Path
    tag: str
    owner: str
    in_commit_phase: bool

    @property
    def committing(self) -> bool:
        """Whether its owner has announced a change to the target."""
        return self.in_commit_phase or os.path.lexists(self.path / _ANNOUNCEMENT)

    @property
    def dead(self) -> bool:
        """Whether its owner has ended."""
        return is_dead(self.owner, self.path)


def staging_name(tag: str, owner: str, phase: str) -> str:
    """Return the name of a staging folder. The phase is "build" or "commit"."""
    return f".materialize-{tag}-{owner}.{phase}"


def is_staging(relative_name: str) -> bool:
    """Return whether a path, relative to a target, is a staging folder or lies inside one."""
    return bool(_NAME.fullmatch(relative_name.partition("/")[0]))


def stagings_in(folder: Path) -> list[StagingFolder]:
    """Return the staging folders directly inside `folder`, whatever their targets."""
    try:
        matches = [_NAME.fullmatch(entry.name) for entry in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [
        StagingFolder(folder / match[0], tag=match[1], owner=match[2], in_commit_phase=match[3] == "commit")
        for match in matches
        if match
    ]


def tag_of(target: Path) -> str:
    """Return the tag of the staging folders that lie beside `target`."""
    return digest_of(target.name)[:12]


def stagings_for(target: Path) -> list[StagingFolder]:
    """Return the staging folders of all processes that are building `target`, or that died while doing so."""
    beside = [staging for staging in stagings_in(target.parent) if staging.tag == tag_of(target)]
    inside = [staging for staging in stagings_in(target) if staging.tag == _INSIDE_TAG]
    return beside + inside


def _must_stage_inside(target: Path) -> bool:
    """Return whether the target is a folder that cannot be renamed, or that holds the working directory."""
    if not target.is_dir():
        return False
    mounts = ""
    with suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")  # ismount misses a bind mount
        if Path.cwd().is_relative_to(target):
            return True
    escaped_path = str(target).replace(" ", r"\040")
    is_mount_point = f" {escaped_path} " in mounts or os.path.ismount(target)
    return is_mount_point or not os.access(target.parent, os.W_OK | os.R_OK)


class Staging:
    """This process's staging folder for `target`, as a context manager.

    Leaving the block removes the folder, and any parent folders that were created for it and are still empty.
    With `beside`, the folder is never put inside the target, as befits a target that is a single file.
    """

    def __init__(self, target: Path, beside: bool = False) -> None:
        self.target = target
        self.inside = not beside and _must_stage_inside(target)
        self._home = target if self.inside else target.parent
        self._tag = _INSIDE_TAG if self.inside else tag_of(target)
        self._created: list[Path] = []
        self._owner = new_owner()
        self._phase = "build"
        self.can_rename = True  # until the file system has declined to

    @property
    def path(self) -> Path:
        """The folder's current path, which changes with its phase."""
        return self._path_in_phase(self._phase)

    def _path_in_phase(self, phase: str) -> Path:
        return self._home / staging_name(self._tag, self._owner, phase)

    def __enter__(self) -> "Staging":
        self._stop_heartbeat = start_heartbeat(lambda: self.path)
        try:
            self._created = [folder for folder in (self._home, *self._home.parents) if not folder.exists()]
            try:
                self.path.mkdir(parents=True)
            except FileNotFoundError:  # a failed neighbour removed the parent that it had made
                self.path.mkdir(parents=True)
            self.remove_dead_builds()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_heartbeat()
        # A commit that could not be finished or undone stays, for the next run to recover.
        build = self._path_in_phase("build")
        if not os.path.lexists(build / _ANNOUNCEMENT):
            shutil.rmtree(build, ignore_errors=True)
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()

    def _others(self) -> list[StagingFolder]:
        return [other for other in stagings_for(self.target) if other.owner != self._owner]

    def remove_dead_builds(self) -> None:
        """Delete the staging folders nearby whose owners died before they touched their targets."""
        for other in {*stagings_in(self._home), *self._others()}:
            if not other.committing and other.dead:
                discard(other)

    def wait_for_earlier_builders(self, progress: Progress) -> None:
        """Wait for the processes that started on this target before us, since their result may be the one we need."""

        def is_earlier_and_active(other: StagingFolder) -> bool:
            return other.owner < self._owner and not other.dead and silence(other.path) < _PATIENCE_SECONDS

        has_told_user = False
        while any(map(is_earlier_and_active, self._others())):
            if not has_told_user:
                progress.on_note(f"waiting for another process that is building {self.target}")
                has_told_user = True
            progress.advance()
            time.sleep(0.05)
        self.remove_dead_builds()

    def _announce(self) -> None:
        try:
            if self.can_rename:
                self.path.rename(self._path_in_phase("commit"))
                self._phase = "commit"
        except OSError as error:
            if error.errno not in NO_RENAME:
                raise
            self.can_rename = False
        if not self.can_rename:
            (self.path / _ANNOUNCEMENT).write_bytes(b"")

    def _retract(self) -> None:
        if self._phase == "commit":
            self.path.rename(self._path_in_phase("build"))
            self._phase = "build"
        else:
            (self.path / _ANNOUNCEMENT).unlink()

    @contextmanager
    def committing(self, settle: Callable[[Path], None]) -> Iterator[None]:
        """Be the only process that changes the target, for the length of the block.

        `settle` finishes or undoes the commit in a staging folder. It is called for each commit of a dead process
        before the block, and for our own after it.
        """
        try:
            for abandoned in self._wait_for_turn():
                settle(abandoned.path)
                discard(abandoned)
            yield
        finally:
            # Ctrl-C may have come just after a rename, so the phase is read from the disk.
            self._phase = "commit" if self._path_in_phase("commit").exists() else "build"
            if self._phase == "commit" or os.path.lexists(self.path / _ANNOUNCEMENT):
                settle(self.path)
                self._retract()

    def _wait_for_turn(self) -> list[StagingFolder]:
        """Announce our commit until no live process announces one too. Return the commits of dead processes."""
        deadline = time.monotonic() + _COMMIT_TIMEOUT_SECONDS
        while True:
            self._announce()
            rivals = [other for other in self._others() if other.committing]
            live_rivals = [rival for rival in rivals if not rival.dead]
            if not live_rivals:
                return rivals
            self._retract()
            if time.monotonic() > deadline:
                raise EnvironmentFailure(
                    f"another process is stuck while publishing {self.target} (see {live_rivals[0].path})",
                    "resume or end it; if it ran on another machine, try again in half an hour",
                )
            time.sleep(0.005 + os.urandom(1)[0] / 5000)  # a random pause, so that two rivals do not collide again


def discard(staging: StagingFolder) -> None:
    """Delete a dead process's staging folder.

    The folder is first renamed where that is possible. If its owner is alive after all, it then fails at once,
    and cannot publish a folder that is half deleted.
    """
    trash = staging.path.with_name(staging_name(staging.tag, new_owner(), "build"))
    try:
        staging.path.rename(trash)
    except OSError as error:
        if error.errno not in NO_RENAME:
            return
        trash = staging.path
    shutil.rmtree(trash, ignore_errors=True)
