"""A file that stays on the Hub."""

from typing import Any

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.progress import Progress, cancellable

from .hub_client import Token, hub_errors
from .ranged import RangedFile


class RemoteFile(RangedFile):
    """A file that is read by range. Its sha256 is the one that the Hub lists. A Xet V2 repo lists none."""

    def __init__(self, repo: str, commit: str | None, entry: Any, token: Token, progress: Progress) -> None:
        self.label = f"{repo}/{entry.path}"
        self.size = entry.size
        self.sha256 = entry.lfs.sha256 if entry.lfs else None
        self._url = hf_hub_url(repo, entry.path, revision=commit)
        self._token = token
        self._progress = progress

    def fetch(self, offset: int, count: int) -> bytes:
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with hub_errors(self.label):
            response = cancellable(lambda: http_backoff("GET", self._url, headers=headers, timeout=120), self._progress)
            hf_raise_for_status(response)
        if len(response.content) != count:
            raise EnvironmentFailure(f"the server of {self.label} sends no ranges", "download the base first")
        return response.content
