"""`--output URL`. The merge is built and checked on this machine, and only then uploaded, by `bucket_upload.py`.

Looking for a hit needs no lock. Every change to the bucket is made under the prefix's lock.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import Staging
from peft_materialize.common.files.text import INDEX_LIMIT, json_bytes
from peft_materialize.common.locations.bucket import BucketFile
from peft_materialize.common.locations.bucket_client import AccessDenied, Bucket, Entry, NotFound, modified_at
from peft_materialize.common.locations.bucket_lock import BucketLock, another_writer, lock_files
from peft_materialize.common.locations.excerpt import Excerpt
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Progress
from peft_materialize.merge.manifest import FileRecord, Manifest, parse_manifest
from peft_materialize.merge.planning.operation import Operation

from .bucket_upload import MARK, Upload
from .look_up import OTHER_PATH, Build, Change, Hit, Listing
from .shards import split, write_folder
from .target import Draft, Target, decide, without_files

_INPUTS = "input_versions"  # the manifest's field that maps a digest of each input's URL and version to its sha256
_ALWAYS_HASHED = 1 << 20  # a file below this size is downloaded to be compared with the manifest


class BucketTarget(Target):
    """A prefix of a bucket."""

    def __init__(self, url: Url, overwrite: bool, progress: Progress) -> None:
        """Access is checked at once, before any input is downloaded."""
        self.url = str(url)
        self._url = url
        self._overwrite = overwrite
        self._progress = progress
        self._bucket = Bucket(url, progress)
        self._entries: dict[str, Entry] = self._bucket.files_below(url)  # the last listing
        self._is_there = False

    def holds(self, operation: Operation) -> bool:
        return isinstance(self._decide(operation), Hit)

    def find_existing(self, operation: Operation) -> Manifest | None:
        self._entries = self._bucket.files_below(self._url)
        decision = None
        if MARK in self._entries or lock_files(self._entries):  # an upload is under way, or was interrupted
            with suppress(AccessDenied):  # a key that only reads can still find a hit
                decision = self._decide_and_tidy(operation)
        if decision is None:
            decision = self._decide(operation)
            if isinstance(decision, Hit) and decision.needless:
                decision = self._decide_and_tidy(operation)
        self._is_there = isinstance(decision, Hit)
        if isinstance(decision, Build) or operation.recipe.verify:  # the logit check runs a folder on this machine
            return None
        return decision.manifest

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        plan = operation.ready_plan()
        shards = split(plan.tensors.values(), operation.spec.options.max_shard_size, plan.changed)
        with ExitStack() as stack:
            staging = stack.enter_context(Staging(cache_folder("uploads-v1") / "upload"))
            folder = staging.path / "new"
            folder.mkdir()
            require_space(folder, plan.size)
            # Locked before the merge, so that a key that cannot write fails early, and a twin does not merge in vain.
            lock = None if self._is_there else stack.enter_context(self._lock())
            with operation.hashing_meanwhile():
                files, measures = write_folder(operation, shards, folder, {}, keep_warm=True)

            def commit(manifest: Manifest) -> Manifest:
                return self._publish(operation, manifest, folder, lock) if lock else manifest

            yield Draft(files, measures, commit, folder)

    def _lock(self) -> BucketLock:
        return BucketLock(self._bucket, self._url, self._progress)

    def _publish(self, operation: Operation, manifest: Manifest, folder: Path, lock: BucketLock) -> Manifest:
        """Upload the folder, and return the manifest as it was published."""
        self._entries = self._bucket.files_below(self._url)
        build = self._decide(operation)
        if isinstance(build, Hit):  # another process published it before we got the lock
            return manifest
        files = {name: record for name, record in manifest.files.items() if name not in build.kept_cards}
        manifest = replace(manifest, files=files)
        inputs = {version: file.sha256 for version, file in _versioned_inputs(operation).items()}
        upload = Upload(self._bucket, self._url, lock, folder, files)
        upload.run(json_bytes(manifest.as_dict() | {_INPUTS: inputs}), build.replacing, operation.progress)
        self.removed = build.needless
        return manifest

    def _decide(self, operation: Operation) -> Hit | Build:
        """Look the operation up in the last listing of the bucket."""
        for file in operation.files:
            if f"{file.label}/".startswith(f"{self._url}/"):
                raise MaterializeError(f"the output {self._url} is an input, or holds one: {file.label}", OTHER_PATH)
        stored = self._read_object(MANIFEST)
        known = {} if operation.recipe.rehash else stored.get(_INPUTS, {})
        for version, file in _versioned_inputs(operation).items():  # so that a new machine downloads nothing
            file.sha256 = file.sha256 or known.get(version)
        listing = Listing(
            kind="bucket",
            label=str(self._url),
            names=self._entries.keys() - lock_files(self._entries),
            manifest=parse_manifest(json_bytes(stored)),
            find_changed=lambda records: self._find_changed(records, operation.recipe.rehash),
            unlisted=[MARK, *self._read_object(MARK).get("files", ())],
        )
        return decide(listing, operation, self._overwrite)

    def _decide_and_tidy(self, operation: Operation) -> Hit | Build:
        """Decide under the lock. For a hit, remove what an interrupted upload or an older release left beside it."""
        with self._lock() as lock:
            self._entries = self._bucket.files_below(self._url)
            decision = self._decide(operation)
            if isinstance(decision, Build):
                return decision
            marked = set(self._read_object(MARK).get("files", ()))
            for name in marked & self._entries.keys():
                if name not in decision.manifest.files and name != MANIFEST:
                    self._remove(name, lock)
            if MARK in self._entries:
                self._remove(MARK, lock)
            return self._without_needless(decision, lock) if decision.needless else decision

    def _without_needless(self, hit: Hit, lock: BucketLock) -> Hit:
        """Remove the files that an older release should not have uploaded. One that the user has edited is theirs."""
        changed = self._find_changed({name: hit.manifest.files[name] for name in hit.needless}, rehash=False)
        self.removed = tuple(name for name in hit.needless if name not in changed)
        content = json_bytes(without_files(self._read_object(MANIFEST), hit.needless))
        for name in self.removed:
            self._remove(name, lock)
        with Staging(cache_folder("uploads-v1") / "upload") as staging:
            (staging.path / MANIFEST).write_bytes(content)
            lock.confirm()
            self._bucket.upload(str(staging.path / MANIFEST), self._url / MANIFEST)
        manifest = parse_manifest(content)
        assert manifest is not None
        return Hit(manifest)

    def _remove(self, name: str, lock: BucketLock) -> None:
        lock.confirm()
        self._bucket.remove(self._url / name)

    def _find_changed(self, records: Mapping[str, FileRecord], rehash: bool) -> dict[str, Change]:
        """Return those of the manifest's files that are missing from the bucket, or have other contents there."""
        changed: dict[str, Change] = {}
        with self._expecting_listed_files():
            manifest_file = self._open(MANIFEST)
            manifest_file.recall_digest()
            is_own_upload = manifest_file.sha256 is not None
            for name, record in records.items():
                if name not in self._entries:
                    changed[name] = "missing"
                elif self._is_edited(name, record, is_own_upload, rehash):
                    changed[name] = "edited"
        return changed

    def _is_edited(self, name: str, record: FileRecord, is_own_upload: bool, rehash: bool) -> bool:
        """Compare a file with its record.

        A large file is downloaded only if it was written after the manifest, or is not the one that this machine sent.
        """
        file = self._open(name)
        if file.size != record.size:
            return True
        if not rehash:
            file.recall_digest()
            predates_manifest = 0 < modified_at(self._entries[name]) <= modified_at(self._entries[MANIFEST])
            if file.sha256 is None and file.size >= _ALWAYS_HASHED and predates_manifest and not is_own_upload:
                return False
        return sha256_of(file) != record.sha256

    def _open(self, name: str) -> BucketFile:
        return BucketFile(self._bucket, self._url / name, self._entries[name])

    def _read_object(self, name: str) -> dict[str, Any]:
        """Return the JSON object in one of the bucket's files. It is empty if the last listing has no such file."""
        if name not in self._entries:
            return {}
        with self._expecting_listed_files():
            return self._open(name).read_object(INDEX_LIMIT)

    @contextmanager
    def _expecting_listed_files(self) -> Iterator[None]:
        """A file that was listed and is gone shows that a writer has begun meanwhile."""
        try:
            yield
        except NotFound:
            raise another_writer(self._url) from None


def _versioned_inputs(operation: Operation) -> dict[str, BucketFile | Excerpt]:
    """Return the inputs that lie in buckets, by the id of their present version."""
    in_buckets = (file for file in operation.files if isinstance(file, BucketFile | Excerpt))
    return {file.version_id: file for file in in_buckets if file.version_id}
