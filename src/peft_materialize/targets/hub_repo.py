"""A model repo as a destination. Files are uploaded one by one, and appear together in one commit."""

from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, hf_hub_url

from ..checkpoints.hub import RemoteFile, Token, hub_errors, list_repo, retried, status_of
from ..checkpoints.side_files import holds_weights, is_usual_model_file
from ..checks.hashes import stray_weights
from ..manifest import FileRecord, Manifest, parse_manifest
from ..storage.publish import MANIFEST
from ..storage.text import INDEX_LIMIT


class HubRepo:
    def __init__(self, repo: str, token: Token, public: bool) -> None:
        self.repo, self._token, self._public = repo, token, public
        self._api = HfApi(token=token)
        self._additions: list[CommitOperationAdd] = []
        self._exists = False
        self._head: str | None = None
        self.files: dict[str, RepoFile] = {}

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.repo}"

    def check_access(self) -> None:
        """As far as that can be known without creating the repo, which a refused merge would leave behind."""
        if "/" not in self.repo:
            self.create()
        with hub_errors(self.repo, writing=True):
            self._refresh()
            if self._exists:
                self._preupload(CommitOperationAdd(MANIFEST, b"{}"))  # stores nothing, and needs write access
                return
            try:
                self._api.whoami()
            except Exception as error:
                if status_of(error) == 401:
                    raise

    def create(self) -> None:
        if not self._exists:
            with hub_errors(self.repo, writing=True):
                url = retried(lambda: self._api.create_repo(self.repo, private=not self._public, exist_ok=True))
                self.repo = self.repo if "/" in self.repo else url.repo_id
                self._preupload(CommitOperationAdd(MANIFEST, b"{}"))
                self._refresh()
            self._exists = True

    def _refresh(self) -> None:
        try:
            self._head, self.files = list_repo(self.repo, "main", self._token)
            self._exists = True
        except Exception as error:
            if status_of(error) not in (401, 404):
                raise

    @property
    def holds_model(self) -> bool:
        return any(holds_weights(name) or name in (MANIFEST, "config.json") for name in self.files)

    def manifest(self) -> Manifest | None:
        if (entry := self.files.get(MANIFEST)) is None or entry.size > INDEX_LIMIT:
            return None
        url = hf_hub_url(self.repo, MANIFEST, revision=self._head)
        return parse_manifest(RemoteFile(self.repo, url, entry, self._token).read(0, entry.size))

    def whole_merge(self, key: str) -> Manifest | None:
        manifest = self.manifest()
        if not manifest or manifest.key != key or not (listed := manifest.files):
            return None

        def matches(name: str, entry: FileRecord) -> bool:
            file = self.files.get(name)
            return bool(file and file.size == entry.size and (not file.lfs or file.lfs.sha256 == entry.sha256))

        # People edit model cards on the Hub.
        return manifest if all(matches(name, entry) for name, entry in listed.items() if name != "README.md") else None

    def _preupload(self, addition: CommitOperationAdd) -> CommitOperationAdd:
        self._api.preupload_lfs_files(self.repo, [addition], gitignore_content="")
        return addition

    def upload(self, name: str, path: Path) -> None:
        """The file may be deleted afterwards. The Hub skips one that it already has."""
        with hub_errors(self.repo, writing=True):
            addition = self._preupload(CommitOperationAdd(name, str(path)))
        if addition.path_or_fileobj:  # not an LFS file: it travels in the commit itself
            addition.path_or_fileobj = path.read_bytes()
        self._additions.append(addition)

    def commit(self, key: str, message: str) -> None:
        """The old model's files go in the same commit. It fails if someone else has committed meanwhile."""
        top_level = [name for name in self.files if "/" not in name]
        old = {
            *stray_weights(top_level),
            *filter(is_usual_model_file, self.files),
            *(manifest.files if (manifest := self.manifest()) else ()),
        }
        stale = (old & self.files.keys()) - {addition.path_in_repo for addition in self._additions}
        operations: list[Any] = [*self._additions, *map(CommitOperationDelete, sorted(stale))]
        with hub_errors(self.repo, writing=True):
            try:
                retried(
                    lambda: self._api.create_commit(
                        self.repo, operations, commit_message=message, parent_commit=self._head
                    )
                )
            except Exception:
                self._refresh()  # the commit may have landed: at a resend, or with only its answer lost
                if not self.whole_merge(key):
                    raise
