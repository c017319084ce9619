"""Inputs in a bucket, or behind any other URL that fsspec can list."""

import copy
import functools

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.files.cache_folder import recall, remember
from peft_materialize.common.files.digests import NOTES, InputFile, digest_of
from peft_materialize.common.files.disk import is_plain_name
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Advance, Progress

from .bucket_client import AccessDenied, Bucket, Entry, modified_at, version_of
from .location import Location, natural_order
from .ranged import RangedFile

_KEPT_WHOLE = 1 << 20  # a config is read many times


class BucketFile(RangedFile):
    """Every read fails once the file has changed, so a digest always describes the bytes that were merged."""

    def __init__(self, bucket: Bucket, url: Url, listed: Entry | None = None) -> None:
        """`listed` is its entry in a listing, which spares a request if it has the version that S3 and GCS give."""
        entry = listed if listed and listed.keys() & {"ETag", "generation"} else bucket.entry(url)
        self._bucket, self._url = bucket, url
        self.label, self.size, self._version = str(url), int(entry["size"]), version_of(entry)
        self.modified_ns = int(modified_at(entry) * 1e9)
        # Stands for these very bytes. None where the storage cannot tell one version from the next.
        self.version_id = self._version and digest_of([self.label, self._version])

    def fetch(self, offset: int, count: int) -> bytes:
        is_small_text = self.size < _KEPT_WHOLE and self.label.endswith((".json", ".jinja"))
        return self._content[offset : offset + count] if is_small_text else self._download(offset, count)

    @functools.cached_property
    def _content(self) -> bytes:
        return self._download(0, self.size)

    def _download(self, offset: int, count: int) -> bytes:
        data = self._bucket.read(self._url, offset, count)
        if len(data) != count or version_of(self._bucket.entry(self._url)) != self._version:
            raise EnvironmentFailure(f"{self.label} changed while it was being read", "wait until it is saved")
        return data

    def recall_digest(self) -> None:
        note = recall(NOTES, self.version_id) if self.version_id else None
        if note and isinstance(note.get("sha256"), str):
            self.sha256 = note["sha256"]

    def hash(self, advance: Advance = lambda count: None) -> str:
        self.remember_digest(digest := super().hash(advance))
        return digest

    def remember_digest(self, digest: str) -> None:
        if self.version_id:
            remember(NOTES, self.version_id, {"sha256": digest, "path": self.label})


class BucketFolder(Location):
    """Each folder is listed once, when it is first asked for, and nothing is listed below it."""

    def __init__(self, url: Url, progress: Progress) -> None:
        self.url, self.label = url, str(url)
        self.bucket = Bucket(url, progress)
        self._listings: dict[Url, dict[str, Entry]] = {}

    def entries(self, subfolder: str = "") -> dict[str, Entry]:
        above, _, name = subfolder.rpartition("/")
        if name and name not in self.subfolders(above):  # spares a request for each place that a trainer may use
            return {}
        if (url := self.url / subfolder) not in self._listings:
            self._listings[url] = {name: one for name, one in self.bucket.entries(url).items() if is_plain_name(name)}
        return self._listings[url]

    def names(self, subfolder: str = "") -> list[str]:
        files = (name for name, entry in self.entries(subfolder).items() if entry["type"] != "directory")
        return sorted(f"{subfolder}/{name}".lstrip("/") for name in files)

    def subfolders(self, subfolder: str = "") -> list[str]:
        folders = (name for name, entry in self.entries(subfolder).items() if entry["type"] == "directory")
        return sorted(folders, key=natural_order)

    def open(self, name: str) -> InputFile:
        subfolder, _, leaf = name.rpartition("/")
        return BucketFile(self.bucket, self.url / name, self._listings.get(self.url / subfolder, {}).get(leaf))

    def _at(self, url: Url) -> "BucketFolder":
        other = copy.copy(self)
        other.url, other.label = url, str(url)
        return other

    def child(self, subfolder: str) -> Location:
        return self._at(self.url / subfolder)

    def parent(self) -> Location | None:
        if self.url.parent == self.url:
            return None
        above = self._at(self.url.parent)
        try:
            above.entries()
        except AccessDenied:  # a key's rights may end at the folder that was named
            return None
        return above
