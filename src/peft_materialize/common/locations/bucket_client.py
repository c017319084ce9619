"""Calling fsspec: its errors in our words, and its waits made cancellable. Credentials are its libraries' business."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, require
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Progress, cancellable

Value = TypeVar("Value")
Entry = dict[str, Any]  # what fsspec says of a file or a folder

_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs")}
# The names under which each storage says that a file's content is another. The first that it gives is taken.
_VERSIONS = ("ETag", "generation", "etag", "blob_id", "mtime", "LastModified", "created")
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError")


class AccessDenied(MaterializeError):
    """The storage has answered, and refuses these credentials."""


def version_of(entry: Entry) -> str | None:
    return next((f"{entry[name]} {entry['size']}" for name in _VERSIONS if entry.get(name)), None)


def modified_at(entry: Entry) -> float:
    """In seconds since 1970. 0 if the storage does not say."""
    time = next((entry[name] for name in ("LastModified", "mtime", "last_modified") if entry.get(name)), 0)
    return time.timestamp() if isinstance(time, datetime) else float(time) if isinstance(time, int | float) else 0.0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _failure(error: Exception, url: Url) -> MaterializeError:
    """The library's own text may quote a key or a signed request, so only the error's code is passed on."""
    kinds = [type(cause).__name__ for cause in _causes(error)]
    answers = (getattr(cause, "response", None) for cause in _causes(error))
    code = next(
        (answer["Error"].get("Code") for answer in answers if isinstance(answer, dict) and "Error" in answer), ""
    )
    settings = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE" if url.protocol.startswith("s3") else None
    credentials = f"check the credentials ({settings or 'as its own tools take them'})"
    if any(kind in _NO_CREDENTIALS for kind in kinds):
        return MaterializeError(f"there are no credentials for {url}", credentials)
    is_denied = getattr(error, "code", None) in (401, 403) or "Forbidden" in str(error)  # as gcsfs says it
    if isinstance(error, PermissionError) or is_denied:
        return AccessDenied(f"access to {url} was denied ({code or kinds[0]})", f"{credentials}, and their rights")
    if isinstance(error, FileNotFoundError):
        return MaterializeError(f"{url}: no such bucket or file", "check the URL")
    return EnvironmentFailure(
        f"the request for {url} failed ({code or kinds[-1]})", "check the network and the endpoint"
    )


class Bucket:
    """The storage behind a URL. Its library retries a dropped connection or a server's error by itself."""

    def __init__(self, url: Url, progress: Progress) -> None:
        import fsspec

        self._progress: Progress | None = progress
        if url.protocol in ("http", "https"):
            raise MaterializeError(f"{url} is a web address", "give a Hub repo as owner/name, or a URL like s3://...")
        if url.protocol in _EXTRAS:
            require(*_EXTRAS[url.protocol])
        try:
            fsspec.get_filesystem_class(url.protocol)
        except (ValueError, ImportError) as error:
            raise MaterializeError(f"cannot open {url}: {error}", "check the URL") from None
        # A listing that was kept would hide a new checkpoint, or a file that was saved again.
        self._system = self._request(url, lambda: fsspec.url_to_fs(url.text, use_listings_cache=False)[0])

    def past_cancel(self) -> "Bucket":
        """For cleaning up after a job that was cancelled. The caller bounds the wait."""
        other = copy.copy(self)
        other._progress = None
        return other

    def _request(self, url: Url, call: Callable[[], Value]) -> Value:
        try:
            return cancellable(call, self._progress) if self._progress else call()
        except MaterializeError:
            raise
        except Exception as error:
            raise _failure(error, url) from None

    def entries(self, url: Url) -> dict[str, Entry]:
        """What lies directly in a folder, by name. Empty if there is no such folder."""

        def listing() -> list[Entry]:
            try:
                return list(self._system.ls(url.text, detail=True))
            except FileNotFoundError:
                return []

        # The URL itself is listed if it is a file, or if a console has made an empty object to stand for the folder.
        inside = f"{self._system._strip_protocol(url.text).strip('/')}/"
        named = ((entry["name"].strip("/"), entry) for entry in self._request(url, listing))
        return {name.removeprefix(inside): entry for name, entry in named if name.startswith(inside)}

    def files_below(self, url: Url) -> dict[str, Entry]:
        """At any depth, by their relative names."""
        files: dict[str, Entry] = {}
        for name, entry in self.entries(url).items():
            if entry["type"] == "directory":
                files |= {f"{name}/{inner}": one for inner, one in self.files_below(url / name).items()}
            else:
                files[name] = entry
        return files

    def entry(self, url: Url) -> Entry:
        return self._request(url, lambda: dict(self._system.info(url.text)))

    def read(self, url: Url, offset: int, count: int) -> bytes:
        return self._request(url, lambda: bytes(self._system.cat_file(url.text, start=offset, end=offset + count)))

    def upload(self, path: str, url: Url) -> None:
        def put() -> None:
            if not self._system.async_impl:  # a file system with real folders. On S3, this would create the bucket
                self._system.makedirs(url.parent.text, exist_ok=True)
            self._system.put_file(path, url.text)

        self._request(url, put)

    def remove(self, url: Url) -> None:
        def remove() -> None:
            with suppress(FileNotFoundError):
                self._system.rm_file(url.text)

        self._request(url, remove)
