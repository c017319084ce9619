"""Inputs on the Hugging Face Hub."""

import copy
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..errors import EnvironmentFailure, MaterializeError
from ..options.recipe import Recipe
from ..progress import Progress
from ..storage.digests import InputFile, LocalFile
from ..storage.files import is_plain_name
from .location import LocalFolder, Location

Value = TypeVar("Value")
Token = str | bool | None
_PART = r"[A-Za-z0-9_](?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(
    rf"(?P<repo>{_PART}(?:/{_PART})?)(?P<subfolder>(?:/[^/@]+)*)(?:@(?P<revision>[\w./-]+))?", re.ASCII
)
_RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0)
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


def _is_network(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(
            ("httpx", "httpcore")
        ):
            return True
        error = error.__cause__
    return False


def retried(call: Callable[[], Value], offline: bool = True) -> Value:
    """Try again after a dropped connection, a rate limit or a server error.

    A first request passes `offline=False`, so that a mistyped path on a machine with no network fails at once.
    """
    for pause in _RETRY_SECONDS:
        try:
            return call()
        except Exception as error:
            status = status_of(error)
            dropped = _is_network(error) and (offline or not type(error).__name__.startswith("Connect"))
            if not (status == 429 or status >= 500 if status else dropped):
                raise
        time.sleep(pause)
    return call()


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
        elif isinstance(error, OSError) and error.errno and not _is_network(error):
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
        from huggingface_hub import HfApi, RepoFile, constants

        if not constants.HF_HUB_OFFLINE:
            api = HfApi(token=self._token)
            try:
                self.commit = retried(lambda: api.model_info(self.repo, revision=self._revision), offline=False).sha
                entries = retried(lambda: list(api.list_repo_tree(self.repo, revision=self.commit, recursive=True)))
                return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
            except Exception as error:
                if status_of(error) or self._for_visitor or not self._snapshot():
                    raise
                self._progress.on_warning(f"cannot reach the Hub: using the downloaded copy of {self.repo}")
        if self._for_visitor or not (snapshot := self._snapshot()):
            raise MaterializeError(
                f"{self.label}: no such file or folder, and it is not in the Hub cache while HF_HUB_OFFLINE is set",
                "check the path, or unset HF_HUB_OFFLINE",
            )
        self.commit, self.path = snapshot.name, snapshot / self._prefix
        return {path.relative_to(snapshot).as_posix(): None for path in snapshot.rglob("*") if path.is_file()}

    def _cached_repo(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.repo.split("/")]))

    def _snapshot(self) -> Path | None:
        reference = self._cached_repo() / "refs" / self._revision
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        snapshot = self._cached_repo() / "snapshots" / commit
        return snapshot if snapshot.is_dir() else None

    def names(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self._files if name.rpartition("/")[0] == subfolder)

    def subfolders(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self._files if "/" in name})

    def open(self, name: str) -> InputFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        self._progress.advance()
        entry, in_repo = self._files[name], self._prefix + name
        snapshot = self._cached_repo() / "snapshots" / str(self.commit)
        url = hf_hub_url(self.repo, in_repo, revision=self.commit)
        if (snapshot / in_repo).exists():
            if self._for_visitor:  # anyone can list a gated repo, and someone else may have downloaded it
                with hub_errors(self.repo):
                    retried(lambda: get_hf_file_metadata(url, token=self._token))
        else:
            if self._by_range and name.endswith(".safetensors"):
                return RemoteFile(f"{self.label}/{name}", url, entry.size, entry.lfs and entry.lfs.sha256, self._token)
            self._progress.on_stage(f"downloading {name}", 0)
            with hub_errors(self.repo):
                retried(lambda: hf_hub_download(self.repo, in_repo, revision=self.commit, token=self._token))
        if self.path is None:
            self.path = snapshot / self._prefix
            self._note_revision()
        return LocalFile(snapshot / in_repo)

    def _note_revision(self) -> None:
        """A download by commit leaves no record of the branch, which an offline run needs."""
        reference = self._cached_repo() / "refs" / self._revision
        if self._revision != self.commit and os.access(self._cached_repo(), os.W_OK):
            reference.parent.mkdir(parents=True, exist_ok=True)
            if not reference.is_file() or reference.read_text() != self.commit:
                reference.write_text(str(self.commit))


class RemoteFile(InputFile):
    """Read by HTTP range, so that it takes no disk space. Its sha256 is the one that the Hub states."""

    def __init__(self, label: str, url: str, size: int, sha256: str | None, token: Token) -> None:
        self.label, self.size, self.sha256 = label, size, sha256
        self._url, self._token = url, token

    _blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()  # noqa: RUF012 (shared, to bound the memory)
    _blocks_lock = threading.Lock()

    def _fetch(self, start: int, stop: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore

        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={start}-{stop - 1}"}
        with get_session().stream("GET", self._url, headers=headers, follow_redirects=True, timeout=120) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and stop - start != self.size:
                raise EnvironmentFailure(f"the server of {self.label} sends no ranges", "download the base first")
            data: bytes = response.read()
        if len(data) != stop - start:
            raise ConnectionError("short read")
        return data

    def _block(self, start: int) -> bytes:
        with self._blocks_lock:
            data = self._blocks.pop((self._url, start), None)
        if data is None:
            with hub_errors(self.label):
                data = retried(lambda: self._fetch(start, min(start + _BLOCK, self.size)))
        with self._blocks_lock:
            self._blocks[self._url, start] = data
            while len(self._blocks) > 6:
                self._blocks.popitem(last=False)
        return data

    def read(self, offset: int, count: int) -> bytes:
        """Headers are fetched exactly, as there is one in every shard."""
        with hub_errors(self.label):
            return retried(lambda: self._fetch(offset, offset + count)) if count else b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            part = memoryview(self._block(offset - offset % _BLOCK))[offset % _BLOCK :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
