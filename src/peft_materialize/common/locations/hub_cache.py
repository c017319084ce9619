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
    class Reporting(_NoBar):
        def update(self, count: int = 1) -> None:
            progress.advance(count)

        def update_transfer(self, count: int) -> None:
            """Xet also counts compressed bytes, and would make a second bar for them without this method."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            """That second bar's speed."""

    def fetch() -> str:
        return hf_hub_download(repo, name, revision=commit, token=token, tqdm_class=Reporting)

    return Path(cancellable(lambda: retried(fetch), progress))


def cached_file(repo: str, name: str, revision: str) -> Path | None:
    found = try_to_load_from_cache(repo, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def cached_snapshot(repo: str, revision: str) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError):
        return Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    return None


def cached_names(repo: str, commit: str) -> list[str] | None:
    """Every file of the commit, downloaded or not. None if the client never noted them."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [entry.path for entry in get_cached_repo_tree(repo, revision=commit)]
    return None


def note_for_offline(repo: str, revision: str, commit: str, downloaded: str, token: Token) -> None:
    """The client notes a branch's commit and its list of files only for a snapshot, so ask for one of a single file."""
    snapshot = cached_snapshot(repo, revision)
    if not snapshot or snapshot.name != commit or cached_names(repo, commit) is None:
        with suppress(Exception):  # the merge does not need it, and an offline run says when it is missing
            only = glob.escape(downloaded)
            snapshot_download(repo, revision=revision, allow_patterns=only, token=token, tqdm_class=_NoBar)
