"""The standard Hub cache: downloading into it, and what it can tell without the Hub."""

import glob
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from tqdm import tqdm

from peft_materialize.common.progress import Progress, cancellable

from .hub_client import Token, retried


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(repo: str, name: str, commit: str, token: Token, progress: Progress) -> Path:
    """Download one file of a commit into the Hub cache, and return its path there."""

    class Reporting(_NoBar):
        def update(self, count: int = 1) -> None:
            progress.advance(count)

        def update_transfer(self, count: int) -> None:
            """Ignore Xet's count of compressed bytes. Without this method it would make a second bar for them."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            """Ignore that second bar's speed."""

    def fetch() -> str:
        return hf_hub_download(repo, name, revision=commit, token=token, tqdm_class=Reporting)

    return Path(cancellable(lambda: retried(fetch), progress))


def cached_file(repo: str, name: str, revision: str) -> Path | None:
    """Return a file's path in the Hub cache, or None if it was never downloaded."""
    found = try_to_load_from_cache(repo, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def cached_snapshot(repo: str, revision: str) -> Path | None:
    """Return the revision's folder in the Hub cache, or None if nothing of it was downloaded."""
    with suppress(errors.LocalEntryNotFoundError):
        return Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    return None


def cached_names(repo: str, commit: str) -> list[str] | None:
    """Return every file of the commit, downloaded or not, or None if the client never noted them."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [entry.path for entry in get_cached_repo_tree(repo, revision=commit)]
    return None


def note_for_offline(repo: str, revision: str, commit: str, downloaded: str, token: Token) -> None:
    """Make the client note a branch's commit and its list of files, which an offline run needs.

    It does that only for a snapshot, so we ask for a snapshot of one file that is `downloaded` already.
    """
    snapshot = cached_snapshot(repo, revision)
    if not snapshot or snapshot.name != commit or cached_names(repo, commit) is None:
        with suppress(Exception):  # the merge does not need it, and an offline run says when it is missing
            only = glob.escape(downloaded)
            snapshot_download(repo, revision=revision, allow_patterns=only, token=token, tqdm_class=_NoBar)
