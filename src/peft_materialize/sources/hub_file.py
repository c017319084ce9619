"""A file that stays on the Hub."""

import functools
from typing import Any

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from ..errors import EnvironmentFailure
from ..progress import Progress, cancellable
from ..storage.digests import InputFile
from .hub_client import Token, hub_errors

_BLOCK = 1 << 24


class RemoteFile(InputFile):
    """Read by HTTP range, so that it takes no disk space. Its sha256 is the one that the Hub states."""

    def __init__(self, repo: str, commit: str | None, entry: Any, token: Token, progress: Progress) -> None:
        self.label, self.size, self.sha256 = f"{repo}/{entry.path}", entry.size, entry.lfs and entry.lfs.sha256
        self._url, self._token, self._progress = hf_hub_url(repo, entry.path, revision=commit), token, progress

    def read(self, offset: int, count: int) -> bytes:
        """Headers are fetched exactly, as there is one in every shard."""
        if not count:
            return b""
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with hub_errors(self.label):
            response = cancellable(lambda: http_backoff("GET", self._url, headers=headers, timeout=120), self._progress)
            hf_raise_for_status(response)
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
