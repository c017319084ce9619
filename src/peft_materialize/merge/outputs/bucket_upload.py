"""Putting a finished folder into a bucket, while this process holds the prefix's lock.

A bucket cannot rename a folder, so the order of the requests keeps a part from passing for a whole. The old manifest
and config go first, and the new ones come last. Meanwhile a mark lists the files that are ours, so that a rerun can
clear what a killed process has left.

Each file is written only if its name is free. So a writer that has stalled and lost the lock cannot replace a shard of
the writer that took over.
"""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import INDEX_LIMIT, json_bytes
from peft_materialize.common.locations.bucket import BucketFile
from peft_materialize.common.locations.bucket_client import Bucket
from peft_materialize.common.locations.bucket_lock import BucketLock, another_writer, lock_files
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Advance, Progress, in_parallel, in_thread
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.manifest import FileRecord

MARK = ".materialize_upload.json"
_UPLOADS_AT_ONCE = 2  # the library sends each in several parts at once
_CLEANUP_SECONDS = 5


class Upload:
    """One upload of the files in `folder`, whose sizes and digests are `files`."""

    def __init__(
        self, bucket: Bucket, url: Url, lock: BucketLock, folder: Path, files: Mapping[str, FileRecord]
    ) -> None:
        self._bucket = bucket
        self._url = url
        self._lock = lock
        self._folder = folder
        self._digests = {name: record.sha256 for name, record in files.items()}
        self._size = sum(record.size for record in files.values())
        self._id = os.urandom(8).hex()
        self._started: list[str] = []  # the files that we have begun to send, in that order
        self._versions: dict[str, str | None] = {}  # of those that have arrived

    def run(self, manifest: bytes, replacing: Collection[str], progress: Progress) -> None:
        """Remove the files of `replacing`, and upload ours and the manifest. If that fails, remove ours again."""
        names = list(self._digests)
        old_names = set(replacing) - {MARK}
        self._write_mark({*old_names, *names, MANIFEST})
        present = old_names & self._bucket.files_below(self._url).keys()
        for name in sorted(present, key=lambda name: (name != MANIFEST, name != CONFIG)):
            self._remove(name)
        (self._folder / MANIFEST).write_bytes(manifest)
        self._digests[MANIFEST] = sha256_of(manifest)
        try:
            progress.on_stage("uploading", self._size)
            in_parallel(self._send, [name for name in names if name != CONFIG], _UPLOADS_AT_ONCE, progress)
            self._check_undisturbed(old_names)
            if CONFIG in names:
                self._send(CONFIG, progress.advance)
            self._send(MANIFEST, lambda count: None)
            self._check_undisturbed(old_names)
        except BaseException as error:
            self._take_back(was_interrupted=isinstance(error, Cancelled | KeyboardInterrupt))
            raise
        with suppress(MaterializeError):  # the model is whole, and a later run removes the mark
            self._remove(MARK)

    def _write_mark(self, names: Collection[str]) -> None:
        path = self._folder.parent / MARK
        path.write_bytes(json_bytes({"upload": self._id, "files": sorted(names)}))
        self._lock.confirm()
        self._bucket.upload(str(path), self._url / MARK)

    def _remove(self, name: str) -> None:
        self._lock.confirm()
        self._bucket.remove(self._url / name)

    def _send(self, name: str, advance: Advance) -> None:
        path = str(self._folder / name)
        self._lock.confirm()
        self._started.append(name)
        if not self._bucket.upload_new(path, self._url / name):
            # It is a dead writer's that arrived late, or our own from a request that the library has repeated.
            self._remove(name)
            if not self._bucket.upload_new(path, self._url / name):
                raise another_writer(self._url)
        file = BucketFile(self._bucket, self._url / name)
        self._versions[name] = file.version_id
        self._lock.confirm()  # otherwise that version may be another writer's
        file.remember_digest(self._digests[name])
        advance(file.size)

    def _check_undisturbed(self, old_names: set[str]) -> None:
        """Raise unless the mark and each file that we sent are still ours. An older release writes without the lock."""
        entries = self._bucket.files_below(self._url)
        for name, version in self._versions.items():
            if name not in entries or BucketFile(self._bucket, self._url / name, entries[name]).version_id != version:
                raise another_writer(self._url)
        if not self._has_own_mark(self._bucket):
            raise another_writer(self._url)
        for name in old_names.intersection(entries).difference(self._digests):  # a dead writer's, which arrived late
            self._remove(name)
        self._lock.confirm()

    def _has_own_mark(self, bucket: Bucket) -> bool:
        if MARK not in bucket.entries(self._url):
            return False
        return BucketFile(bucket, self._url / MARK).read_object(INDEX_LIMIT).get("upload") == self._id

    def _take_back(self, was_interrupted: bool) -> None:
        """Remove what we have sent, as far as the bucket answers in time. Whatever stays is listed in the mark."""
        bucket = self._bucket.past_cancel()

        def remove_own_files() -> None:
            if not self._lock.is_held or not self._has_own_mark(bucket):
                self._remove_late_files(bucket)
                return
            names = self._started[::-1]
            # A request that an interruption left behind may still arrive, and the mark must then list its file.
            if not was_interrupted or self._versions.keys() == set(self._started):
                names.append(MARK)
            for name in names:
                self._lock.confirm()
                bucket.remove(self._url / name)

        if wait([in_thread(remove_own_files)], _CLEANUP_SECONDS).not_done:
            self._lock.leave_to_expire()

    def _remove_late_files(self, bucket: Bucket) -> None:
        """After another writer has taken over and finished, remove our files that have arrived beside or over its own.

        While it is still at work, it finds them itself.
        """
        entries = bucket.files_below(self._url)
        if MANIFEST not in entries or MARK in entries or len(lock_files(entries)) > 1:
            return
        published = BucketFile(bucket, self._url / MANIFEST).read_object(INDEX_LIMIT).get("files", {})
        for name, version in self._versions.items():
            is_theirs_too = name == MANIFEST or published.get(name, {}).get("sha256") == self._digests[name]
            if name in entries and not is_theirs_too and BucketFile(bucket, self._url / name).version_id == version:
                bucket.remove(self._url / name)
