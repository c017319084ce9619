"""Inputs on the Hugging Face Hub."""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from ..errors import EnvironmentFailure, MaterializeError
from ..options.recipe import Recipe
from ..progress import Progress
from ..storage.digests import InputFile, LocalFile
from ..storage.files import is_plain_name, list_files
from .location import LocalFolder, Location

Value = TypeVar("Value")
Token = str | bool | None
_PART = r"[A-Za-z0-9_](?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(
    rf"(?P<repo>{_PART}(?:/{_PART})?)(?P<subfolder>(?:/[^/@]+)*)(?:@(?P<revision>[\w./-]+))?", re.ASCII
)
_BLOCK = 1 << 24


def locate(text: str, recipe: Recipe, progress: Progress, by_range: bool = False) -> Location:
    """A local folder if there is one by that name, else a Hub repo. `by_range` leaves the weights on the Hub."""
    match = _HUB_ID.fullmatch(text.strip())
    if match and not is_plain_name(match["repo"] + match["subfolder"] + "/" + (match["revision"] or "main")):
        match = None
    if recipe.hub_only:
        if not match:
            raise MaterializeError(f"{text!r} is not a Hub id", "give one like owner/name or owner/name@revision")
    else:
        path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111
        if path.is_dir():
            return LocalFolder(path)
        if path.exists():
            raise MaterializeError(f"{path} is a file, not a model folder", "pass the folder that holds config.json")
        # A name that starts with an existing folder is a mistyped path far more often than a repo.
        if not match or (Path(text.partition("/")[0]).is_dir() and not match["revision"]):
            hint = "check the path" + (f"; if it is a Hub id, write {text}@main" if match else "")
            raise MaterializeError(f"{path}: no such file or folder", hint)
    return HubFolder(match["repo"], match["subfolder"].strip("/"), match["revision"], recipe, progress, by_range)


def status_of(error: BaseException | None) -> int | None:
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None


def retried(call: Callable[[], Value], **backoff: Any) -> Value:
    """For calls that the client does not retry. Its own backoff resends the failed request until the Hub answers."""
    from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

    try:
        return call()
    except Exception as error:
        if not (request := getattr(error, "request", None)) or not is_outage(error):
            raise
    sent = {"headers": request.headers, "content": request.read()}
    with http_stream_backoff(request.method, str(request.url), **sent, **backoff):
        pass
    return call()


def is_outage(error: BaseException) -> bool:
    """No answer, a rate limit or a server error, as opposed to a refusal."""
    return (status := status_of(error)) in (None, 408, 429) or status >= 500  # type: ignore[operator]


@contextmanager
def hub_errors(repo: str, writing: bool = False) -> Iterator[None]:
    """Say what went wrong in our own words. The client's text, which may quote a request, is never passed on."""
    from huggingface_hub import errors

    try:
        yield
    except MaterializeError:
        raise
    except Exception as error:
        status = status_of(error)
        causes = (error, error.__cause__)
        failure: MaterializeError
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            failure = MaterializeError(f"{repo} is gated", "accept its terms on the Hub, and set HF_TOKEN")
        elif isinstance(error, errors.RevisionNotFoundError):
            failure = MaterializeError(f"{repo} has no such revision", "check the name after @")
        elif writing and (status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError)):
            failure = MaterializeError(
                f"no write access to {repo} (HTTP {status})", "use a token with write access to it (HF_TOKEN)"
            )
        elif status in (401, 403, 404):
            failure = MaterializeError(
                f"{repo}: no such file or folder, and the Hub has no such repo or keeps it private (HTTP {status})",
                "check the name; for a private repo, set HF_TOKEN",
            )
        elif status == 429:
            failure = EnvironmentFailure(f"the Hub's rate limit was reached for {repo}", "wait, or set HF_TOKEN")
        elif status:
            failure = EnvironmentFailure(f"the Hub answered HTTP {status} for {repo}", "try again later")
        elif isinstance(error, errors.HFValidationError):
            failure = MaterializeError(f"{repo} is not a valid Hub id", "give one like owner/name")
        elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise
        else:
            failure = EnvironmentFailure(
                f"cannot reach the Hub for {repo} ({type(error).__name__})",
                "check the network and HF_ENDPOINT" + ("" if writing else "; if it is a path: no such file or folder"),
            )
        raise failure from None


class HubFolder(Location):
    """One commit of a repo. A file is fetched into the standard Hub cache when it is opened."""

    def __init__(
        self, repo: str, subfolder: str, revision: str | None, recipe: Recipe, progress: Progress, by_range: bool
    ) -> None:
        self.repo, self._token, self._progress, self._by_range = repo, recipe.token, progress, by_range
        # The Hub cache may hold repos that a visitor of a public page must not read.
        self._for_visitor = recipe.hub_only
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._revision = revision or "main"
        self.label = repo + (f"/{subfolder}" if subfolder else "")
        with hub_errors(repo):
            self._listing = self._list()
        self._files = self._own_files()
        if not self._files:
            raise MaterializeError(f"{repo} has no folder {subfolder!r}", "check the name")

    def _own_files(self) -> dict[str, Any]:
        return {
            name.removeprefix(self._prefix): entry
            for name, entry in self._listing.items()
            if name.startswith(self._prefix) and is_plain_name(name)
        }

    def parent(self) -> Location | None:
        if not self._prefix:
            return None
        above = copy.copy(self)
        above.label, above.path = self.label.rpartition("/")[0], None
        above._prefix = f"{above.label}/".removeprefix(f"{self.repo}/")
        above._files = above._own_files()
        return above

    def _list(self) -> dict[str, Any]:
        from huggingface_hub import constants

        snapshot = None if self._for_visitor else _cached_snapshot(self.repo, self._revision)
        if not constants.HF_HUB_OFFLINE:
            try:
                # With no network at all, a mistyped path fails at once. With a copy at hand, we hardly wait.
                backoff = {"retry_on_exceptions": (), "max_retries": 1 if snapshot else 5}
                self.commit, files = list_repo(self.repo, self._revision, self._token, **backoff)
                return files
            except Exception as error:
                if not snapshot or not is_outage(error):
                    raise
                self._progress.on_warning(f"cannot reach the Hub: using the downloaded copy of {self.repo}")
        if not snapshot:
            raise MaterializeError(
                f"{self.label}: no such file or folder, and it is not in the Hub cache while HF_HUB_OFFLINE is set",
                "check the path, or unset HF_HUB_OFFLINE",
            )
        self.commit, self.path = snapshot.name, snapshot / self._prefix
        return dict.fromkeys(list_files(snapshot))

    def names(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self._files if name.rpartition("/")[0] == subfolder)

    def subfolders(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self._files if "/" in name})

    def open(self, name: str) -> InputFile:
        from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

        self._progress.advance()
        entry, in_repo = self._files[name], self._prefix + name
        url = hf_hub_url(self.repo, in_repo, revision=self.commit)
        with hub_errors(self.repo):
            if not isinstance(path := try_to_load_from_cache(self.repo, in_repo, revision=self.commit), str):
                if self._by_range and name.endswith(".safetensors"):
                    return RemoteFile(f"{self.label}/{name}", url, entry, self._token)
                self._progress.on_stage(f"downloading {name}", 0)
                path = retried(lambda: hf_hub_download(self.repo, in_repo, revision=self.commit, token=self._token))
            elif self._for_visitor:  # anyone can list a gated repo, and someone else may have downloaded it
                get_hf_file_metadata(url, token=self._token, retry_on_errors=True)
        if self.path is None:
            self.path = Path(path).parents[name.count("/")]
            with suppress(OSError):  # the client notes the branch's commit, which an offline run needs
                HfApi(token=self._token).resolve_revision(self.repo, revision=self._revision)
        return LocalFile(Path(path))


def list_repo(repo: str, revision: str, token: Token, **backoff: Any) -> tuple[str, dict[str, Any]]:
    """The commit, and the client's entry for each of its files."""
    from huggingface_hub import HfApi, RepoFile

    api = HfApi(token=token)
    commit = str(retried(lambda: api.model_info(repo, revision=revision), **backoff).sha)
    entries = retried(lambda: list(api.list_repo_tree(repo, revision=commit, recursive=True)))
    return commit, {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError):
        return Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    return None


class RemoteFile(InputFile):
    """Read by HTTP range, so that it takes no disk space. Its sha256 is the one that the Hub states."""

    def __init__(self, label: str, url: str, entry: Any, token: Token) -> None:
        self.label, self.size, self.sha256 = label, entry.size, entry.lfs and entry.lfs.sha256
        self._url, self._token = url, token

    def read(self, offset: int, count: int) -> bytes:
        """Headers are fetched exactly, as there is one in every shard."""
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore

        if not count:
            return b""
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with hub_errors(self.label):
            hf_raise_for_status(response := http_backoff("GET", self._url, headers=headers, timeout=120))
        if len(response.content) != count:
            raise EnvironmentFailure(f"the server of {self.label} sends no ranges", "download the base first")
        return response.content

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            part = memoryview(_block(self, offset - offset % _BLOCK))[offset % _BLOCK :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)


@functools.lru_cache(maxsize=6)  # for all files together, which bounds the memory
def _block(file: RemoteFile, start: int) -> bytes:
    return file.read(start, min(_BLOCK, file.size - start))
