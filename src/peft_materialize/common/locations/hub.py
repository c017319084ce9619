"""Inputs on the Hugging Face Hub."""

import copy
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.disk import is_plain_name, list_files
from peft_materialize.common.findings import finding
from peft_materialize.common.options.recipe import Access
from peft_materialize.common.progress import Progress, cancellable

from .hub_blob import local_file
from .hub_client import hub_errors, is_outage, list_repo
from .location import Location
from .side_files import holds_weights, is_usual_model_file

_RUN_FILES = ("materialize_record.json", "args.json")  # what a trainer says of its run, which a merge reads
_SMALL = 1 << 20  # such a file is downloaded even for a look, so that an offline run sees it too


class HubFolder(Location):
    """One commit of a repo. A file is fetched into the standard Hub cache when it is opened."""

    def __init__(
        self, repo: str, subfolder: str, revision: str | None, access: Access, progress: Progress, by_range: bool
    ) -> None:
        self.repo, self._token, self._progress, self._by_range = repo, access.token, progress, by_range
        # The Hub cache may hold repos that a visitor of a public page must not read.
        self._for_visitor = access.hub_only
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

    def _at(self, label: str) -> "HubFolder":
        other = copy.copy(self)
        other.label, other._prefix = label, f"{label}/".removeprefix(f"{self.repo}/")
        other.path, other._files = None, other._own_files()
        return other

    def child(self, subfolder: str) -> Location:
        return self._at(f"{self.label}/{subfolder}")

    def parent(self) -> Location | None:
        return self._at(self.label.rpartition("/")[0]) if self._prefix else None

    def _list(self) -> dict[str, Any]:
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
        self.commit, self.path = snapshot.name, snapshot / self._prefix
        return dict.fromkeys(self._list_offline(snapshot))

    def _list_offline(self, snapshot: Path) -> list[str]:
        """Weights that were never downloaded stay listed, so that a merge which needs them is refused."""
        from .hub_cache import cached_names

        present, whole = list_files(snapshot), cached_names(self.repo, snapshot.name)
        absent = sorted({*(whole or ())} - {*present})
        own = [name.removeprefix(self._prefix) for name in absent if name.startswith(self._prefix)]
        lacking = [name for name in own if is_usual_model_file(name) or name in _RUN_FILES]
        if whole is None or lacking:
            state = f"lacks {', '.join(lacking)}" if lacking else "may lack files, such as a chat template"
            code = "download-incomplete" if lacking else "download-unchecked"
            self.findings += (finding(code, f"the downloaded copy of {self.label} {state}"),)
        return present + [name for name in absent if holds_weights(name)]

    def names(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self._files if name.rpartition("/")[0] == subfolder)

    def subfolders(self, subfolder: str = "") -> list[str]:
        prefix = f"{subfolder}/" if subfolder else ""
        inside = (name.removeprefix(prefix) for name in self._files if name.startswith(prefix))
        return sorted({name.partition("/")[0] for name in inside if "/" in name})

    def peek(self, name: str) -> InputFile | None:
        from .hub_cache import cached_file
        from .hub_file import RemoteFile

        entry, is_cached = self._files[name], cached_file(self.repo, self._prefix + name, str(self.commit))
        if is_cached or (entry and entry.size < _SMALL):
            return self.open(name)
        return RemoteFile(self.repo, self.commit, entry, self._token, self._progress) if entry else None

    def stated_digests(self) -> dict[str, str]:
        """The sha256 of each LFS file directly in this folder, as the Hub lists it. Empty without the Hub."""
        entries = {name: self._files[name] for name in self.names()}
        return {name: entry.lfs.sha256 for name, entry in entries.items() if entry and entry.lfs}

    def open(self, name: str) -> InputFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        from .hub_cache import cached_file, download, note_for_offline
        from .hub_file import RemoteFile

        repo, commit, token, progress = self.repo, str(self.commit), self._token, self._progress
        progress.advance()
        entry, in_repo = self._files[name], self._prefix + name
        with hub_errors(repo):
            if path := cached_file(repo, in_repo, commit):
                if self._for_visitor:  # anyone can list a gated repo, and someone else may have downloaded it
                    url = hf_hub_url(repo, in_repo, revision=commit)
                    cancellable(lambda: get_hf_file_metadata(url, token=token, retry_on_errors=True), progress)
            elif entry is None:
                raise MaterializeError(
                    f"{self.label}/{name} is not in the Hub cache, and the Hub is out of reach",
                    "merge once with the network up and HF_HUB_OFFLINE unset",
                )
            elif self._by_range and name.endswith(".safetensors"):
                return RemoteFile(repo, commit, entry, token, progress)
            else:
                progress.on_stage(f"downloading {name}", entry.size)
                path = download(repo, in_repo, commit, token, progress)
                progress.on_stage("reading the inputs", 0)
        if self.path is None:
            self.path = path.parents[name.count("/")]
            cancellable(lambda: note_for_offline(repo, self._revision, commit, in_repo, token), progress)
        return local_file(path)
