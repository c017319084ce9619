"""Staging folders: where an output is built, and how processes take turns without locks.

A staging folder is `.materialize-<target>-<owner>.<phase>`, beside its target or inside it. In the `build` phase it
is private. Renaming it to `commit` announces a change to the target. A process goes ahead only if it then sees no
other announcement, so at most one does. `flock` is not used, as it does nothing on some cluster file systems.
A mounted bucket cannot rename a folder that holds files. There, a file named `committing` in it is the announcement.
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
# How mounted buckets decline a rename. gcsfuse says "too many open files" of a folder that is not empty.
NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EMFILE, errno.EXDEV, errno.EPERM)


@dataclass(frozen=True)
class StagingFolder:
    path: Path
    tag: str
    owner: str
    renamed: bool

    @property
    def committing(self) -> bool:
        return self.renamed or os.path.lexists(self.path / _ANNOUNCEMENT)

    @property
    def dead(self) -> bool:
        return is_dead(self.owner, self.path)


def is_staging(relative_name: str) -> bool:
    return bool(_NAME.fullmatch(relative_name.partition("/")[0]))


def stagings_in(folder: Path) -> list[StagingFolder]:
    try:
        matches = [_NAME.fullmatch(entry.name) for entry in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [StagingFolder(folder / match[0], match[1], match[2], match[3] == "commit") for match in matches if match]


def tag_of(target: Path) -> str:
    return digest_of(target.name)[:12]


def stagings_for(target: Path) -> list[StagingFolder]:
    return [found for found in stagings_in(target.parent) if found.tag == tag_of(target)] + [
        found for found in stagings_in(target) if found.tag == _INSIDE
    ]


_INSIDE = "0" * 12  # a mount point has other names in other containers


def _must_stage_inside(target: Path) -> bool:
    """Whether the target is a folder that cannot be renamed, or that a shell is standing in."""
    if not target.is_dir():
        return False
    mounts = ""
    with suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")  # ismount misses a bind mount
        if Path.cwd().is_relative_to(target):
            return True
    listed = " " + str(target).replace(" ", r"\040") + " " in mounts
    return listed or os.path.ismount(target) or not os.access(target.parent, os.W_OK | os.R_OK)


class Staging:
    """A private folder for building `target`. Leaving the block removes it, and any parent made for it in vain."""

    def __init__(self, target: Path, beside: bool = False) -> None:
        self.target = target
        self.inside = not beside and _must_stage_inside(target)
        self._home = target if self.inside else target.parent
        self._tag = _INSIDE if self.inside else tag_of(target)
        self._created: list[Path] = []
        self._owner = new_owner()
        self._phase = "build"
        self.can_rename = True  # until the file system has declined to

    @property
    def path(self) -> Path:
        return self._named(self._owner, self._phase)

    def _named(self, owner: str, phase: str) -> Path:
        return self._home / f".materialize-{self._tag}-{owner}.{phase}"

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
        # A commit that could not be settled stays, for the next run to settle.
        if not os.path.lexists((build := self._named(self._owner, "build")) / _ANNOUNCEMENT):
            shutil.rmtree(build, ignore_errors=True)
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()

    def _others(self) -> list[StagingFolder]:
        return [found for found in stagings_for(self.target) if found.owner != self._owner]

    def remove_dead_builds(self) -> None:
        for found in {*stagings_in(self._home), *self._others()}:
            if not found.committing and found.dead:
                discard(found)

    def wait_for_earlier_builders(self, progress: Progress) -> None:
        announced = False
        while any(
            found.owner < self._owner and not found.dead and silence(found.path) < _PATIENCE_SECONDS
            for found in self._others()
        ):
            if not announced:
                progress.on_note(f"waiting for another process that is building {self.target}")
            announced = True
            progress.advance()
            time.sleep(0.05)
        self.remove_dead_builds()

    def _announce(self) -> None:
        try:
            if self.can_rename:
                self.path.rename(self._named(self._owner, "commit"))
                self._phase = "commit"
        except OSError as error:
            if error.errno not in NO_RENAME:
                raise
            self.can_rename = False
        if not self.can_rename:
            (self.path / _ANNOUNCEMENT).write_bytes(b"")

    def _retract(self) -> None:
        if self._phase == "commit":
            self.path.rename(self._named(self._owner, "build"))
            self._phase = "build"
        else:
            (self.path / _ANNOUNCEMENT).unlink()

    @contextmanager
    def committing(self, settle: Callable[[Path], None]) -> Iterator[None]:
        """Be the only process that changes the target. `settle` finishes or undoes a commit that was cut short."""
        deadline = time.monotonic() + _COMMIT_TIMEOUT_SECONDS
        try:
            while True:
                self._announce()
                rivals = [found for found in self._others() if found.committing]
                if not (alive := [found for found in rivals if not found.dead]):
                    break
                self._retract()
                if time.monotonic() > deadline:
                    raise EnvironmentFailure(
                        f"another process is stuck while publishing {self.target} (see {alive[0].path})",
                        "resume or end it; if it ran on another machine, try again in half an hour",
                    )
                time.sleep(0.005 + os.urandom(1)[0] / 5000)
            for found in rivals:
                settle(found.path)
                discard(found)
            yield
        finally:
            # The disk knows best, as Ctrl-C may have come just after a rename.
            self._phase = "commit" if self._named(self._owner, "commit").exists() else "build"
            if self._phase == "commit" or os.path.lexists(self.path / _ANNOUNCEMENT):
                settle(self.path)
                self._retract()


def discard(found: StagingFolder) -> None:
    """Renamed first where that is possible: if its owner is alive after all, it fails at once."""
    trash = found.path.with_name(f".materialize-{found.tag}-{new_owner()}.build")
    try:
        found.path.rename(trash)
    except OSError as error:
        if error.errno not in NO_RENAME:
            return
        trash = found.path
    shutil.rmtree(trash, ignore_errors=True)
