"""`--output URL`. The merge is built and checked on this machine, and only then uploaded.

A bucket cannot rename a folder, so the order of the requests keeps a part from passing for a whole. The old manifest
and config go first, and the new ones come last. Meanwhile a mark lists the files that are ours, so that a rerun can
clear what a killed process has left.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import Staging
from peft_materialize.common.files.text import INDEX_LIMIT, json_bytes
from peft_materialize.common.locations.bucket import BucketFile
from peft_materialize.common.locations.bucket_client import Bucket, Entry, modified_at
from peft_materialize.common.locations.excerpt import Excerpt
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Advance, Progress, in_parallel
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.manifest import FileRecord, Manifest, parse_manifest
from peft_materialize.merge.planning.operation import Operation

from .look_up import OTHER_PATH, Build, Change, Hit, Listing
from .shards import split, write_folder
from .target import Draft, Target, decide, without_files

MARK = ".materialize_upload.json"
_INPUTS = "input_versions"  # in the manifest: a digest of each input's URL and version -> its sha256
_ALWAYS_HASHED = 1 << 20
_UPLOADS = 2  # at a time. The library sends each in several parts at once
_CLEANUP_SECONDS = 5


def _versioned_inputs(operation: Operation) -> dict[str, BucketFile | Excerpt]:
    in_buckets = (file for file in operation.files if isinstance(file, BucketFile | Excerpt))
    return {file.version_id: file for file in in_buckets if file.version_id}


class BucketTarget(Target):
    def __init__(self, url: Url, overwrite: bool, progress: Progress) -> None:
        """Access is checked at once, before any input is downloaded."""
        self._url, self.url, self._overwrite = url, str(url), overwrite
        self._bucket = Bucket(url, progress)
        self._entries: dict[str, Entry] = self._bucket.files_below(url)
        self._is_there = False

    def _open(self, name: str) -> BucketFile:
        return BucketFile(self._bucket, self._url / name, self._entries[name])

    def _stored(self, name: str) -> dict[str, Any]:
        return self._open(name).read_object(INDEX_LIMIT) if name in self._entries else {}

    def holds(self, operation: Operation) -> bool:
        return isinstance(self._decide(operation), Hit)

    def find_existing(self, operation: Operation) -> Manifest | None:
        decision = self._decide(operation)
        self._is_there = isinstance(decision, Hit)
        if isinstance(decision, Build):
            return None
        manifest = self._without_needless(decision, operation) if decision.needless else decision.manifest
        return None if operation.recipe.verify else manifest  # the logit check runs a folder on this machine

    def _decide(self, operation: Operation) -> Hit | Build:
        """Look the operation up in the last listing of the bucket."""
        for file in operation.files:
            if f"{file.label}/".startswith(f"{self._url}/"):
                raise MaterializeError(f"the output {self._url} is an input, or holds one: {file.label}", OTHER_PATH)
        stored = self._stored(MANIFEST)
        known = {} if operation.recipe.rehash else stored.get(_INPUTS, {})
        for version, file in _versioned_inputs(operation).items():  # so that a new machine downloads nothing
            file.sha256 = file.sha256 or known.get(version)
        listing = Listing(
            kind="bucket",
            label=str(self._url),
            names=list(self._entries),
            manifest=parse_manifest(json_bytes(stored)),
            find_changed=lambda records: self._find_changed(records, operation.recipe.rehash),
            unlisted=[MARK, *self._stored(MARK).get("files", ())],
        )
        return decide(listing, operation, self._overwrite)

    def _find_changed(self, records: Mapping[str, FileRecord], rehash: bool) -> dict[str, Change]:
        """A large file is downloaded only if it was written after the manifest, or is not the one that we sent."""
        manifest_file = self._open(MANIFEST)
        manifest_file.recall_digest()
        published = modified_at(self._entries[MANIFEST])

        def is_edited(name: str, record: FileRecord) -> bool:
            file = self._open(name)
            if file.size != record.size:
                return True
            if not rehash:
                file.recall_digest()
            is_as_published = not manifest_file.sha256 and 0 < modified_at(self._entries[name]) <= published
            if not (rehash or file.sha256) and file.size >= _ALWAYS_HASHED and is_as_published:
                return False
            return sha256_of(file) != record.sha256

        changed: dict[str, Change] = {}
        for name, record in records.items():
            if name not in self._entries:
                changed[name] = "missing"
            elif is_edited(name, record):
                changed[name] = "edited"
        return changed

    def _without_needless(self, hit: Hit, operation: Operation) -> Manifest | None:
        """Remove the files that an older release should not have uploaded. One that the user has edited is theirs."""
        changed = self._find_changed({name: hit.manifest.files[name] for name in hit.needless}, rehash=False)
        self.removed = tuple(name for name in hit.needless if name not in changed)
        content = json_bytes(without_files(self._stored(MANIFEST), hit.needless))
        for name in self.removed:
            self._bucket.remove(self._url / name)
        with Staging(cache_folder("uploads-v1") / "upload") as staging:
            (staging.path / MANIFEST).write_bytes(content)
            self._bucket.upload(str(staging.path / MANIFEST), self._url / MANIFEST)
        return parse_manifest(content)

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        plan = operation.ready_plan()
        sent: list[str] = []
        shards = split(plan.tensors.values(), operation.spec.options.max_shard_size, plan.changed)

        def commit(manifest: Manifest) -> Manifest:
            if not self._is_there:
                manifest = self._publish(operation, manifest, folder, sent)
            sent.clear()
            return manifest

        with Staging(cache_folder("uploads-v1") / "upload") as staging:
            (folder := staging.path / "new").mkdir()
            require_space(folder, plan.size)
            try:
                if not self._is_there and MARK not in self._entries:  # a key that cannot write fails before the merge
                    self._mark(folder, ())
                    sent.append(MARK)
                with operation.hashing_meanwhile():
                    files, measures = write_folder(operation, shards, folder, {}, keep_warm=True)
                yield Draft(files, measures, commit, folder)
            finally:
                self._take_back(sent)

    def _mark(self, folder: Path, names: Iterable[str]) -> str:
        """Returns what tells this upload from another process's."""
        upload = os.urandom(8).hex()
        (path := folder.parent / MARK).write_bytes(json_bytes({"upload": upload, "files": sorted(names)}))
        self._bucket.upload(str(path), self._url / MARK)
        return upload

    def _publish(self, operation: Operation, manifest: Manifest, folder: Path, sent: list[str]) -> Manifest:
        """Upload the folder, and return the manifest as it was published. Note in `sent` what must go if that fails."""
        self._entries = self._bucket.files_below(self._url)
        build = self._decide(operation)
        if isinstance(build, Hit):  # another process has published it meanwhile
            self._take_back(sent)
            return manifest
        files = {name: record for name, record in manifest.files.items() if name not in build.kept_cards}
        manifest = replace(manifest, files=files)
        upload = self._mark(folder, {*build.replacing, *manifest.files} - {MARK})
        versions = {}
        old = (build.replacing & self._entries.keys()) - {MARK}
        for name in sorted(old, key=lambda name: (name != MANIFEST, name != CONFIG)):
            self._bucket.remove(self._url / name)
        sent[:] = [MARK]

        def send(name: str, advance: Advance) -> None:
            sent.append(name)
            self._bucket.upload(str(folder / name), self._url / name)
            (file := BucketFile(self._bucket, self._url / name)).remember_digest(manifest.files[name].sha256)
            versions[name] = file.version_id
            advance(file.size)

        def refuse_second_writer() -> None:
            self._entries = self._bucket.files_below(self._url)
            now = {name: self._open(name).version_id for name in versions.keys() & self._entries.keys()}
            if now != versions or self._stored(MARK).get("upload") != upload:
                sent.clear()  # they are the other's now
                raise EnvironmentFailure(f"another process is writing to {self._url}", "wait for it, and run again")

        operation.progress.on_stage("uploading", sum(record.size for record in manifest.files.values()))
        in_parallel(send, [name for name in manifest.files if name != CONFIG], _UPLOADS, operation.progress)
        refuse_second_writer()
        if CONFIG in manifest.files:
            send(CONFIG, operation.progress.advance)
        inputs = {version: file.sha256 for version, file in _versioned_inputs(operation).items()}
        (folder / MANIFEST).write_bytes(content := json_bytes(manifest.as_dict() | {_INPUTS: inputs}))
        sent.append(MANIFEST)
        self._bucket.upload(str(folder / MANIFEST), self._url / MANIFEST)
        sent.clear()
        BucketFile(self._bucket, self._url / MANIFEST).remember_digest(sha256_of(content))
        self._take_back([MARK])
        self.removed = build.needless
        return manifest

    def _take_back(self, names: list[str]) -> None:
        """The last first, as far as the bucket answers in time. What stays is under the mark."""

        def remove(bucket: Bucket, last_first: list[str]) -> None:
            with suppress(MaterializeError):
                for name in last_first:
                    bucket.remove(self._url / name)

        if names:
            thread = threading.Thread(target=remove, args=(self._bucket.past_cancel(), names[::-1]), daemon=True)
            thread.start()
            thread.join(_CLEANUP_SECONDS)
