"""Calling fsspec: its errors in our words, and its waits made cancellable. Credentials are its libraries' business."""

import copy
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, require
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Progress, cancellable

Value = TypeVar("Value")
Entry = dict[str, Any]  # what fsspec says of a file or a folder

# For each protocol of an object store: its library, and our extra that installs it. Both have conditional writes.
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs")}
# The fields in which each storage says that a file's content is another. The first that it gives is taken.
_VERSION_FIELDS = ("ETag", "generation", "etag", "blob_id", "mtime", "LastModified", "created")
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError"}


class AccessDenied(MaterializeError):
    """The storage has answered, and refuses these credentials."""


class NotFound(MaterializeError):
    """The storage has no such bucket or file."""


def version_of(entry: Entry) -> str | None:
    """Return a text that changes with the file's content, or None if the storage gives none."""
    for field in _VERSION_FIELDS:
        if entry.get(field):
            return f"{entry[field]} {entry['size']}"
    return None


def modified_at(entry: Entry) -> float:
    """Return when the file was written, in seconds since 1970, or 0 if the storage does not say."""
    time = entry.get("LastModified") or entry.get("mtime") or entry.get("last_modified")
    if isinstance(time, datetime):
        return time.timestamp()
    if isinstance(time, int | float):
        return float(time)
    return 0.0


class Bucket:
    """The storage behind a URL. Its library retries a dropped connection or a server's error by itself."""

    def __init__(self, url: Url, progress: Progress) -> None:
        import fsspec

        self._progress: Progress | None = progress
        self._has_conditional_writes = url.protocol in _EXTRAS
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
        """Return a client that works on after the job is cancelled, for cleaning up. The caller bounds the wait."""
        other = copy.copy(self)
        other._progress = None
        return other

    def entries(self, url: Url) -> dict[str, Entry]:
        """Return what lies directly in a folder, by name. It is empty if there is no such folder."""

        def list_folder() -> list[Entry]:
            try:
                return list(self._system.ls(url.text, detail=True))
            except FileNotFoundError:
                return []

        prefix = f"{self._system._strip_protocol(url.text).strip('/')}/"
        entries = {}
        for entry in self._request(url, list_folder):
            path = entry["name"].strip("/")
            # The URL itself is listed if it is a file, or if a console has made an empty object to stand for a folder.
            if path.startswith(prefix):
                entries[path.removeprefix(prefix)] = entry
        return entries

    def files_below(self, url: Url) -> dict[str, Entry]:
        """Return the files at any depth below a folder, by their relative names."""
        files: dict[str, Entry] = {}
        for name, entry in self.entries(url).items():
            if entry["type"] == "directory":
                files |= {f"{name}/{inner}": file for inner, file in self.files_below(url / name).items()}
            else:
                files[name] = entry
        return files

    def entry(self, url: Url) -> Entry:
        """Return what the storage says of one file."""
        return self._request(url, lambda: dict(self._system.info(url.text)))

    def read(self, url: Url, offset: int, count: int) -> bytes:
        """Download a range of a file."""
        return self._request(url, lambda: bytes(self._system.cat_file(url.text, start=offset, end=offset + count)))

    def upload(self, path: str, url: Url) -> None:
        """Upload a local file, in place of any that has the name."""

        def put() -> None:
            if not self._system.async_impl:  # a file system with real folders. On S3, this would create the bucket
                self._system.makedirs(url.parent.text, exist_ok=True)
            self._system.put_file(path, url.text)

        self._request(url, put)

    def upload_new(self, path: str, url: Url) -> bool:
        """Upload a local file unless one has the name by then, and return whether it did.

        A storage without conditional writes replaces that file.
        """

        def put_if_absent() -> bool | None:
            try:
                self._system.put_file(path, url.text, mode="create")
            except Exception as error:
                code = _error_code(error)
                if isinstance(error, FileExistsError) or code in ("PreconditionFailed", "ConditionalRequestConflict"):
                    return False
                if code == "NotImplemented" or "ParamValidationError" in _error_types(error):  # an older S3 or botocore
                    return None
                raise
            return True

        if self._has_conditional_writes:
            is_uploaded = self._request(url, put_if_absent)
            if is_uploaded is not None:
                return is_uploaded
            self._has_conditional_writes = False
        self.upload(path, url)
        return True

    def remove(self, url: Url) -> None:
        """Delete a file, if it is there."""

        def remove() -> None:
            with suppress(FileNotFoundError):
                self._system.rm_file(url.text)

        self._request(url, remove)

    def _request(self, url: Url, call: Callable[[], Value]) -> Value:
        try:
            return cancellable(call, self._progress) if self._progress else call()
        except MaterializeError:
            raise
        except Exception as error:
            raise _translate_error(error, url) from None


def _causes(error: BaseException | None) -> list[BaseException]:
    """Return the error, its cause, the cause of that, and so on."""
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__
    return causes


def _error_types(error: Exception) -> list[str]:
    return [type(cause).__name__ for cause in _causes(error)]


def _error_code(error: Exception) -> str | None:
    """Return S3's own code for an error, such as "AccessDenied"."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and "Error" in response:
            code: str | None = response["Error"].get("Code")
            return code
    return None


def _translate_error(error: Exception, url: Url) -> MaterializeError:
    """Return our error for a library's. Its text may quote a key or a signed request, so only its code is passed on."""
    types = _error_types(error)
    code = _error_code(error)
    settings = "as its own tools take them"
    if url.protocol.startswith("s3"):
        settings = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    check_credentials = f"check the credentials ({settings})"
    if _NO_CREDENTIALS.intersection(types):
        return MaterializeError(f"there are no credentials for {url}", check_credentials)
    is_denied_by_gcs = getattr(error, "code", None) in (401, 403) or "Forbidden" in str(error)
    if isinstance(error, PermissionError) or is_denied_by_gcs:
        message = f"access to {url} was denied ({code or types[0]})"
        return AccessDenied(message, f"{check_credentials}, and their rights")
    if isinstance(error, FileNotFoundError):
        return NotFound(f"{url}: no such bucket or file", "check the URL")
    return EnvironmentFailure(
        f"the request for {url} failed ({code or types[-1]})", "check the network and the endpoint"
    )
