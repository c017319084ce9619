"""Lets one process at a time write below a prefix of a bucket. It needs only that a listing shows every earlier write.

Each writer uploads a lock file of its own, and then lists the prefix. It holds the lock once it sees no other living
one. Of writers that start together, the one with the oldest name stays, and the others step back.

The holder uploads its file again every few seconds, as a heartbeat. A file that has been silent for `_DEAD_SECONDS`,
or whose process on this machine is gone, is a dead writer's. A holder whose heartbeat has stalled for half that time
stops writing by itself.
"""

import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.files.owners import OWNER, is_dead, new_owner
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Progress

from .bucket_client import Bucket, Entry, modified_at, version_of

_LOCK_FILE = re.compile(rf"\.materialize_lock-(?P<owner>{OWNER})")
_BEAT_SECONDS = 4.0
_DEAD_SECONDS = 120.0
_PATIENCE_SECONDS = 8.0  # for a living writer, which may be about to finish or to step back
_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 5.0
# Where a key may not delete, a lock file gets this content. A listing tells it from a heartbeat by its greater size.
_RELEASED = b"released, and free to be deleted"


def lock_files(names: Iterable[str]) -> set[str]:
    """Return those of the names that are lock files."""
    return set(filter(_LOCK_FILE.fullmatch, names))


def another_writer(url: Url) -> EnvironmentFailure:
    """Return the error for a prefix that another process is changing."""
    return EnvironmentFailure(f"another process is writing to {url}", "wait for it, and run again")


class BucketLock:
    """Held inside `with`. Entering waits for a dead writer's lock to expire, and raises if a living one keeps it."""

    def __init__(self, bucket: Bucket, url: Url, progress: Progress) -> None:
        self._bucket = bucket
        self._url = url
        self._progress = progress
        self._name = f".materialize_lock-{new_owner()}"
        self._valid_until = -math.inf
        self._stop = threading.Event()
        self._may_release = True
        self._heartbeat = threading.Thread(target=self._beat_until_stopped, daemon=True)

    @property
    def is_held(self) -> bool:
        """Whether no other writer can have taken the lock over."""
        return time.time() < self._valid_until

    def confirm(self) -> None:
        """Raise unless the lock is still held. Call it before each change to the bucket."""
        if not self.is_held:
            raise EnvironmentFailure(
                f"the upload to {self._url} stalled for so long that another process may have taken over", "run again"
            )

    def leave_to_expire(self) -> None:
        """Do not release the lock at the end, since requests of ours that hang may still change the bucket."""
        self._may_release = False

    def __enter__(self) -> "BucketLock":
        try:
            self._acquire()
        except BaseException:
            self.__exit__()
            raise
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._heartbeat.ident is None:  # it then only releases
            self._heartbeat.start()
        self._heartbeat.join(_RELEASE_SECONDS)

    def _acquire(self) -> None:
        began = time.monotonic()
        self._beat(self._bucket)
        rivals = _Rivals(self._bucket.entry(self._url / self._name))
        is_standing = True  # whether our lock file was there before the listing
        has_announced_wait = False
        while True:
            entries = self._bucket.entries(self._url)
            others = {name: entries[name] for name in lock_files(entries) - {self._name}}
            living = rivals.living(others)
            if is_standing and not living:
                break
            if time.monotonic() - began > _PATIENCE_SECONDS:
                if rivals.any_has_beaten(living):
                    raise another_writer(self._url)
                if living and not has_announced_wait:
                    self._progress.on_note(f"waiting for the lock of an interrupted upload to {self._url} to expire")
                    has_announced_wait = True
            has_older_rival = any(name < self._name for name in living)
            if has_older_rival and is_standing:
                self._release(self._bucket)
            if living:
                time.sleep(_POLL_SECONDS)
            is_standing = not has_older_rival
            if is_standing:
                self._beat(self._bucket)
        for name in others:
            with suppress(MaterializeError):
                self._bucket.remove(self._url / name)

    def _beat(self, bucket: Bucket) -> None:
        sent_at = time.time()  # unlike the monotonic clock, this one runs while the machine is suspended
        self._upload(bucket, os.urandom(8))
        self._valid_until = sent_at + _DEAD_SECONDS / 2

    def _beat_until_stopped(self) -> None:
        """Keep the lock alive, and then release it. One thread does both, so that no late heartbeat renews it."""
        bucket = self._bucket.past_cancel()
        while not self._stop.wait(_BEAT_SECONDS):
            deadline = self._valid_until
            if self.is_held:
                with suppress(MaterializeError):
                    self._beat(bucket)
            if time.time() > deadline:  # a heartbeat that arrived too late brings no lock back
                self._valid_until = -math.inf
        self._valid_until = -math.inf
        if self._may_release:
            with suppress(MaterializeError):
                self._release(bucket)

    def _release(self, bucket: Bucket) -> None:
        try:
            bucket.remove(self._url / self._name)
        except MaterializeError:
            self._upload(bucket, _RELEASED)

    def _upload(self, bucket: Bucket, content: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            bucket.upload(file.name, self._url / self._name)


class _Rivals:
    """Tells other writers' living lock files from dead ones, by the store's own clock."""

    def __init__(self, own_entry: Entry) -> None:
        """`own_entry` is that of a file that we have just uploaded, which shows the store's time."""
        self._clock_offset = modified_at(own_entry) - time.time()
        self._last_change: dict[str, tuple[str | None, float]] = {}  # each one's version, and when we first saw that
        self._have_beaten: set[str] = set()

    def living(self, locks: dict[str, Entry]) -> list[str]:
        """Take the lock files of a new listing, and return those whose writers may be alive."""
        for name, entry in locks.items():
            version = version_of(entry)
            if name not in self._last_change:
                self._last_change[name] = version, time.monotonic()
            elif self._last_change[name][0] != version:
                self._last_change[name] = version, time.monotonic()
                self._have_beaten.add(name)
        return [name for name, entry in locks.items() if not self._is_dead(name, entry)]

    def any_has_beaten(self, names: list[str]) -> bool:
        """Return whether we have seen one of these writers renew its lock, so that it is certainly alive."""
        return not self._have_beaten.isdisjoint(names)

    def _is_dead(self, name: str, entry: Entry) -> bool:
        if entry["size"] == len(_RELEASED):
            return True
        _, seen_at = self._last_change[name]
        silence = time.monotonic() - seen_at
        if modified_at(entry):
            silence = max(silence, time.time() + self._clock_offset - modified_at(entry))
        # With a heartbeat file that does not exist, `is_dead` only looks for the process on this machine.
        owner = name.removeprefix(".materialize_lock-")
        return silence > _DEAD_SECONDS or is_dead(owner, Path(tempfile.gettempdir(), name))
