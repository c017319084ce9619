"""Inputs in a bucket, or behind any other URL that fsspec can list."""

import copy
import functools

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.files.digests import DIGESTS, InputFile, digest_of
from peft_materialize.common.files.disk import is_plain_name
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Advance, Progress

from .bucket_client import AccessDenied, Bucket, Entry, modified_at, version_of
from .bucket_copies import read_copy
from .location import Location, natural_order
from .ranged import RangedFile

_KEPT_WHOLE = 1 << 20  # a config is read many times, so one below this size is downloaded once


class BucketFile(RangedFile):
    """An object in a bucket. Every read fails once it has changed, so a digest describes the bytes that were merged."""

    def __init__(self, bucket: Bucket, url: Url, listed: Entry | None = None) -> None:
        """`listed` is its entry in a listing, which spares a request if it has the version that S3 and GCS give."""
        if listed and listed.keys() & {"ETag", "generation"}:
            entry = listed
        else:
            entry = bucket.entry(url)
        self._bucket = bucket
        self._url = url
        self._version = version_of(entry)
        self.label = str(url)
        self.size = int(entry["size"])
        self.modified_ns = int(modified_at(entry) * 1e9)
        # Stands for these very bytes. It is None where the storage cannot tell one version from the next.
        self.version_id = self._version and digest_of([self.label, self._version])

    def fetch(self, offset: int, count: int) -> bytes:
        if self.size < _KEPT_WHOLE and self.label.endswith((".json", ".jinja")):
            return self._content[offset : offset + count]
        return self._download(offset, count)

    @functools.cached_property
    def _content(self) -> bytes:
        return self._download(0, self.size)

    def _download(self, offset: int, count: int) -> bytes:
        copied = read_copy(self.version_id, offset, count)
        if copied is not None:
            return copied
        data = self._bucket.read(self._url, offset, count)
        if len(data) != count or version_of(self._bucket.entry(self._url)) != self._version:
            raise EnvironmentFailure(f"{self.label} changed while it was being read", "wait until it is saved")
        return data

    def recall_digest(self) -> None:
        if self.version_id:
            self.sha256 = DIGESTS.recall(self.version_id) or self.sha256

    def hash(self, advance: Advance = lambda count: None) -> str:
        digest = super().hash(advance)
        self.remember_digest(digest)
        return digest

    def remember_digest(self, digest: str) -> None:
        """Store the sha256 of this version of the object, so that it need not be downloaded to be hashed."""
        if self.version_id:
            DIGESTS.remember(self.version_id, digest, path=self.label)


class BucketFolder(Location):
    """A prefix of a bucket. Each folder is listed once, when it is first asked for, and nothing is listed below it."""

    def __init__(self, url: Url, progress: Progress) -> None:
        self.url = url
        self.label = str(url)
        self.bucket = Bucket(url, progress)
        self._listings: dict[Url, dict[str, Entry]] = {}

    def entries(self, subfolder: str = "") -> dict[str, Entry]:
        """Return the files and folders that lie directly in `subfolder`, by name."""
        above, _, name = subfolder.rpartition("/")
        if name and name not in self.subfolders(above):  # spares a request for each place that a trainer may use
            return {}
        url = self.url / subfolder
        if url not in self._listings:
            listing = self.bucket.entries(url)
            self._listings[url] = {name: entry for name, entry in listing.items() if is_plain_name(name)}
        return self._listings[url]

    def names(self, subfolder: str = "") -> list[str]:
        files = (name for name, entry in self.entries(subfolder).items() if entry["type"] != "directory")
        return sorted(f"{subfolder}/{name}".lstrip("/") for name in files)

    def subfolders(self, subfolder: str = "") -> list[str]:
        folders = (name for name, entry in self.entries(subfolder).items() if entry["type"] == "directory")
        return sorted(folders, key=natural_order)

    def open(self, name: str) -> InputFile:
        subfolder, _, leaf = name.rpartition("/")
        listing = self._listings.get(self.url / subfolder, {})
        return BucketFile(self.bucket, self.url / name, listing.get(leaf))

    def child(self, subfolder: str) -> Location:
        return self._folder_at(self.url / subfolder)

    def parent(self) -> Location | None:
        if self.url.parent == self.url:
            return None
        above = self._folder_at(self.url.parent)
        try:
            above.entries()
        except AccessDenied:  # a key's rights may end at the folder that was named
            return None
        return above

    def _folder_at(self, url: Url) -> "BucketFolder":
        """Return another folder of the same bucket, which shares this one's client and listings."""
        other = copy.copy(self)
        other.url = url
        other.label = str(url)
        return other
