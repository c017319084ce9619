"""Inputs on the Hugging Face Hub."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.disk import is_plain_name, list_files
from peft_materialize.common.findings import finding
from peft_materialize.common.options.recipe import Access
from peft_materialize.common.progress import Progress, cancellable, in_parallel

from .hub_blob import local_file
from .hub_client import hub_errors, is_outage, list_repo
from .location import Location
from .side_files import holds_weights, is_usual_model_file

_RUN_FILES = ("materialize_record.json", "args.json")  # what a trainer says of its run, which a merge reads
_SMALL = 1 << 20  # such a file is downloaded even for a look, so that an offline run sees it too
_DOWNLOADS_AT_ONCE = 8  # as in the Hub's own client


class HubFolder(Location):
    """One commit of a repo. A file is fetched into the standard Hub cache when it is opened."""

    def __init__(
        self, repo: str, subfolder: str, revision: str | None, access: Access, progress: Progress, by_range: bool
    ) -> None:
        """With `by_range`, safetensors files that are not in the Hub cache yet stay on the Hub."""
        self.repo = repo
        self._token = access.token
        self._progress = progress
        self._by_range = by_range
        # The Hub cache may hold repos that a visitor of a public page must not read.
        self._for_visitor = access.hub_only
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._revision = revision or "main"
        self.label = f"{repo}/{subfolder}" if subfolder else repo
        with hub_errors(repo):
            self._listing = self._list_repo()
        self._files = self._own_files()
        if not self._files:
            raise MaterializeError(f"{repo} has no folder {subfolder!r}", "check the name")

    def _own_files(self) -> dict[str, Any]:
        """Return the listing's entries at any depth below this folder, by their relative names."""
        return {
            name.removeprefix(self._prefix): entry
            for name, entry in self._listing.items()
            if name.startswith(self._prefix) and is_plain_name(name)
        }

    def _folder_at(self, label: str) -> "HubFolder":
        """Return another folder of the same commit, such as `owner/name/checkpoint-5`."""
        other = copy.copy(self)
        other.label = label
        other._prefix = f"{label}/".removeprefix(f"{self.repo}/")
        other.path = None
        other._files = other._own_files()
        return other

    def child(self, subfolder: str) -> Location:
        return self._folder_at(f"{self.label}/{subfolder}")

    def parent(self) -> Location | None:
        return self._folder_at(self.label.rpartition("/")[0]) if self._prefix else None

    def _list_repo(self) -> dict[str, Any]:
        """Find the commit, and return the Hub's entry for each of its files. Without the Hub, each entry is None."""
        from huggingface_hub import constants

        from .hub_cache import cached_snapshot

        snapshot = None if self._for_visitor else cached_snapshot(self.repo, self._revision)
        if not constants.HF_HUB_OFFLINE:
            try:
                # With no network at all, a mistyped path fails at once. With a copy at hand, we hardly wait.
                backoff: dict[str, Any] = {"if_unreachable": False, "max_retries": 1 if snapshot else 5}
                self._progress.on_stage(f"looking up {self.repo}", 0)
                self.commit, files = cancellable(
                    lambda: list_repo(self.repo, self._revision, self._token, **backoff), self._progress
                )
                return files
            except Exception as error:
                if not snapshot or not is_outage(error):
                    raise
                if snapshot.name != self._revision:  # a branch may have moved, and a commit cannot
                    message = f"cannot reach the Hub: using the downloaded copy of {self.repo}"
                    self.findings += (finding("hub-unreachable", message),)
        if not snapshot:
            raise MaterializeError(
                f"{self.label}: no such file or folder, and it is not in the Hub cache while HF_HUB_OFFLINE is set",
                "check the path, or unset HF_HUB_OFFLINE",
            )
        self.commit = snapshot.name
        self.path = snapshot / self._prefix
        return dict.fromkeys(self._list_offline(snapshot))

    def _list_offline(self, snapshot: Path) -> list[str]:
        """List a downloaded copy. Weights that it lacks are listed too, so that a merge which needs them is refused."""
        from .hub_cache import cached_names

        present = list_files(snapshot)
        all_names = cached_names(self.repo, snapshot.name)
        absent = sorted(set(all_names or ()) - set(present))
        own = [name.removeprefix(self._prefix) for name in absent if name.startswith(self._prefix)]
        lacking = [name for name in own if is_usual_model_file(name) or name in _RUN_FILES]
        copy_label = f"the downloaded copy of {self.label}"
        if lacking:
            self.findings += (finding("download-incomplete", f"{copy_label} lacks {', '.join(lacking)}"),)
        elif all_names is None:
            self.findings += (finding("download-unchecked", f"{copy_label} may lack files, such as a chat template"),)
        return present + [name for name in absent if holds_weights(name)]

    def names(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self._files if name.rpartition("/")[0] == subfolder)

    def subfolders(self, subfolder: str = "") -> list[str]:
        prefix = f"{subfolder}/" if subfolder else ""
        inside = (name.removeprefix(prefix) for name in self._files if name.startswith(prefix))
        return sorted({name.partition("/")[0] for name in inside if "/" in name})

    def peek(self, name: str) -> InputFile | None:
        entry = self._files[name]
        if self._cached_path(name) or (entry and entry.size < _SMALL):
            return self.open(name)
        if entry is None:
            return None
        return self._remote_file(name)

    def stated_digests(self) -> dict[str, str]:
        """Return the sha256 that the Hub lists for each file directly in this folder. Only LFS files have one."""
        entries = {name: self._files[name] for name in self.names()}
        return {name: entry.lfs.sha256 for name, entry in entries.items() if entry and entry.lfs}

    def open(self, name: str) -> InputFile:
        return self.open_all([name])[name]

    def open_all(self, names: Iterable[str]) -> dict[str, InputFile]:
        """Open several files. Those that must be downloaded first are downloaded at the same time."""
        self._progress.advance()
        with hub_errors(self.repo):
            paths = {name: self._cached_path(name) for name in names}
            missing = []
            for name, path in paths.items():
                if path and self._for_visitor:
                    self._check_access(name)
                elif path is None and self._files[name] is None:
                    raise MaterializeError(
                        f"{self.label}/{name} is not in the Hub cache, and the Hub is out of reach",
                        "merge once with the network up and HF_HUB_OFFLINE unset",
                    )
                elif path is None and not (self._by_range and name.endswith(".safetensors")):
                    missing.append(name)
            if missing:
                paths |= self._download(missing)
        return {name: self._local_file(name, path) if path else self._remote_file(name) for name, path in paths.items()}

    def _cached_path(self, name: str) -> Path | None:
        from .hub_cache import cached_file

        return cached_file(self.repo, self._prefix + name, str(self.commit))

    def _check_access(self, name: str) -> None:
        """Raise unless our token may read the file. Anyone can list a gated repo that another user has fetched."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo, self._prefix + name, revision=self.commit)
        cancellable(lambda: get_hf_file_metadata(url, token=self._token, retry_on_errors=True), self._progress)

    def _download(self, names: list[str]) -> dict[str, Path]:
        from .hub_cache import download

        def download_one(name: str, *_: object) -> Path:
            return download(self.repo, self._prefix + name, str(self.commit), self._token, self._progress)

        what = names[0] if len(names) == 1 else f"{len(names)} files of {self.label}"
        self._progress.on_stage(f"downloading {what}", sum(self._files[name].size for name in names))
        if len(names) == 1:
            paths = [download_one(names[0])]
        else:
            paths = in_parallel(download_one, names, _DOWNLOADS_AT_ONCE, self._progress)
        self._progress.on_stage("reading the inputs", 0)
        return dict(zip(names, paths, strict=True))

    def _local_file(self, name: str, path: Path) -> InputFile:
        """Open a file of the Hub cache. The first one shows where this folder lies there."""
        from .hub_cache import note_for_offline

        if self.path is None:
            self.path = path.parents[name.count("/")]
            in_repo = self._prefix + name
            cancellable(
                lambda: note_for_offline(self.repo, self._revision, str(self.commit), in_repo, self._token),
                self._progress,
            )
        return local_file(path)

    def _remote_file(self, name: str) -> InputFile:
        from .hub_file import RemoteFile

        return RemoteFile(self.repo, self.commit, self._files[name], self._token, self._progress)
