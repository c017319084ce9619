"""Snapshots: the digest of each input file at one moment.

A snapshot is taken before and after every attempt, and may cover 100,000 files. So it is split into listings that are
stored under their own digests, in `<results>/.attempts/.inputs/`. Snapshots share the listings that did not change,
and a comparison reads only those that did.

A listing maps a file's key to its sha256. The key is the real path, relative to the command's folder if it lies below
that. A path that the command itself names also gets a marker, which is its key with a slash at the end.
"""

import os
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.disk import replace_file

Listing = dict[str, str]
PROGRAM = "the command's program"  # the key of a script that is found on PATH
OTHER_TASK = "~"  # starts the digest of a file that belongs to a task that the command did not choose
_SPLIT_FROM_FILES = 1000
_LISTINGS = 64


class Snapshot(Struct, frozen=True):
    """The digests of its listings, and when they were read."""

    listings: tuple[str, ...] = ()
    read_at: float = 0.0  # in seconds since the epoch

    @property
    def digest(self) -> str:
        return digest_of(self.listings)


class Change(NamedTuple):
    """One file that differs between two snapshots. A digest is None where the file is absent."""

    key: str
    old: str | None
    new: str | None


def key_of(path: str, directory: str) -> str:
    """Return the key of a path, which may be relative to `directory`."""
    real = os.path.realpath(os.path.join(directory, path))  # noqa: PTH118
    return "." if real == directory else real.removeprefix(directory.rstrip("/") + "/")


def is_marker(key: str) -> bool:
    """Whether the key only says that the command names this path."""
    return key.endswith("/")


def is_within(key: str, folder: str) -> bool:
    """Whether the key is that of `folder`, or of a file below it."""
    if folder == ".":
        return not key.startswith("/") and key != PROGRAM
    return key == folder or key.startswith(folder.rstrip("/") + "/")


def changes_between(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    """Return the keys that differ between two listings."""
    keys = {key for key, _ in old.items() ^ new.items()}
    return [Change(key, old.get(key), new.get(key)) for key in sorted(keys)]


class SnapshotStore:
    """The listings of one results folder."""

    def __init__(self, results: Path) -> None:
        self._folder = results / ".attempts" / ".inputs"
        self._listings: dict[str, Listing] = {}
        self._changes: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Change]] = {}

    def add(self, files: Listing, read_at: float | None = None) -> Snapshot:
        """Return the snapshot of these files. It stays in memory until `save` is called."""
        count = _LISTINGS if len(files) >= _SPLIT_FROM_FILES else 1
        parts: list[Listing] = [{} for _ in range(count)]
        for key, digest in files.items():
            parts[zlib.crc32(os.fsencode(key)) % count][key] = digest
        listings = {digest_of(part): part for part in parts if part}
        for name, part in listings.items():
            self._listings.setdefault(name, part)
        return Snapshot(tuple(listings), time.time() if read_at is None else read_at)

    def save(self, snapshot: Snapshot) -> None:
        """Store a snapshot's listings, before an attempt refers to it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for name in snapshot.listings:
            path = self._folder / f"{name}.msgpack"
            if not path.exists():
                # A file's name need not be valid UTF-8.
                encoded = {os.fsencode(key): digest for key, digest in self._listings[name].items()}
                replace_file(path, msgspec.msgpack.encode(encoded))

    def _listing(self, name: str) -> Listing:
        if name not in self._listings:
            path = self._folder / f"{name}.msgpack"
            with library_errors(f"{path} is missing or damaged", "restore it, or sweep into other --results"):
                encoded = msgspec.msgpack.decode(path.read_bytes(), type=dict[bytes, str])
            self._listings[name] = {os.fsdecode(key): digest for key, digest in encoded.items()}
        return self._listings[name]

    def _joined(self, names: Iterable[str]) -> Listing:
        files: Listing = {}
        for name in names:
            files.update(self._listing(name))
        return files

    def files(self, snapshot: Snapshot) -> Listing:
        """Return all files of a snapshot."""
        return self._joined(snapshot.listings)

    def changes(self, old: Snapshot, new: Snapshot) -> list[Change]:
        """Return all that differs, markers included."""
        pair = old.listings, new.listings
        if pair not in self._changes:
            only_old = self._joined(set(old.listings) - set(new.listings))
            only_new = self._joined(set(new.listings) - set(old.listings))
            self._changes[pair] = changes_between(only_old, only_new)
        return self._changes[pair]
