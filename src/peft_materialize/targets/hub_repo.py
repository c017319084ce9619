"""A model repo as a destination. Files are uploaded one by one, and appear together in one commit."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError

from ..checks.hashes import stray_weights
from ..errors import Cancelled, CheckFailed, MaterializeError
from ..manifest import FileRecord, Manifest, parse_manifest
from ..progress import Advance, Progress
from ..sources.hub_client import Token, hub_errors, list_repo, no_write_access, retried, status_of
from ..sources.hub_file import RemoteFile
from ..sources.side_files import holds_weights, is_usual_model_file
from ..storage.publish import MANIFEST
from ..storage.text import INDEX_LIMIT


class _CountingReader(io.BufferedReader):
    """Bytes count as sent when the client comes back for more, and once only, though a retry reads them again."""

    def __init__(self, path: Path, advance: Advance) -> None:
        super().__init__(io.FileIO(path))
        self._advance, self._size, self.counted = advance, path.stat().st_size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        sent = max(self.tell() - self.counted, 0) if self.tell() < self._size else 0  # the last await the Hub's answer
        self.counted += sent
        self._advance(sent)
        return super().read(size)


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
        with hub_errors(self.repo, writing=True):
            if "/" not in self.repo:
                self.repo = f"{retried(self._api.whoami)['name']}/{self.repo}"
            self._refresh()
            if self._exists:
                self._preupload(CommitOperationAdd(MANIFEST, b"{}"))  # stores nothing, and needs write access
            else:
                self._check_may_create()

    def _check_may_create(self) -> None:
        """A fine-grained token's rights show only when it is used."""
        try:
            user = self._api.whoami()
        except HfHubHTTPError as error:
            if status_of(error) == 401:
                raise
            return  # this route has a strict rate limit, and some mirrors lack it
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        owners = [one["name"].lower() for one in (user, *user.get("orgs", ()))]
        if role == "read":
            raise no_write_access(self.repo, "the token can only read")
        if role == "write" and self.repo.partition("/")[0].lower() not in owners:
            raise no_write_access(self.repo, f"the token can write only to {', '.join(owners)}")

    @contextmanager
    def opened(self, progress: Progress) -> Iterator[None]:
        """Create the repo if need be. Take that back if the merge is called off, but not if it can be resumed."""
        progress.advance()
        is_ours = not self._exists and self._create()
        first_commit = self._head
        try:
            yield
        except (Cancelled, KeyboardInterrupt, CheckFailed):
            if is_ours and self._remove_if_untouched(first_commit):
                progress.on_note(f"the new repo {self.repo} was removed again")
            else:
                why = "it has changed, or the Hub would not remove it" if is_ours else "this merge did not create it"
                (progress.on_warning if is_ours else progress.on_note)(f"the repo {self.repo} stays: {why}")
            raise
        except MaterializeError:
            if is_ours:
                progress.on_warning(f"the new repo {self.repo} stays, so that a rerun sends only what it lacks")
            raise

    def _create(self) -> bool:
        """Whether this very request made it. After a lost answer, we cannot know."""
        with hub_errors(self.repo, writing=True):
            try:
                retried(lambda: self._api.create_repo(self.repo, private=not self._public))
                is_ours = True
            except HfHubHTTPError as error:
                if status_of(error) != 409:
                    raise
                is_ours = False
            self._refresh()
        return is_ours

    def _remove_if_untouched(self, first_commit: str | None) -> bool:
        with suppress(Exception):  # in any doubt it stays, and the caller says so
            if self._has_other_refs():
                return False
            head, files = list_repo(self.repo, "main", self._token, max_retries=0)
            if head == first_commit and files.keys() <= {".gitattributes"}:
                self._api.delete_repo(self.repo)
                return True
        return False

    def _has_other_refs(self) -> bool:
        try:
            refs = self._api.list_repo_refs(self.repo, include_pull_requests=True)
        except HfHubHTTPError as error:
            return status_of(error) != 404  # a mirror that has no branches
        return len(refs.branches) > 1 or bool(refs.tags or refs.pull_requests)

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
        """Cancel does not stop this, since it is also how we learn whether a commit has landed."""
        if (entry := self.files.get(MANIFEST)) is None or entry.size > INDEX_LIMIT:
            return None
        return parse_manifest(RemoteFile(self.repo, self._head, entry, self._token, Progress()).read(0, entry.size))

    def whole_merge(self, key: str) -> Manifest | None:
        manifest = self.manifest()
        if not manifest or manifest.key != key or not (listed := manifest.files):
            return None

        def matches(name: str, entry: FileRecord) -> bool:
            file = self.files.get(name)
            return bool(file and file.size == entry.size and (not file.lfs or file.lfs.sha256 == entry.sha256))

        # People edit model cards on the Hub.
        return manifest if all(matches(name, entry) for name, entry in listed.items() if name != "README.md") else None

    def _preupload(self, addition: CommitOperationAdd) -> None:
        self._api.preupload_lfs_files(self.repo, [addition], gitignore_content="")

    def upload(self, name: str, path: Path, record: FileRecord, advance: Advance) -> None:
        """The file may be deleted afterwards. The Hub skips one that it already has."""
        addition = CommitOperationAdd(name, str(path))
        addition.upload_info.sha256 = bytes.fromhex(record.sha256)  # or the client would read it all once more
        with _CountingReader(path, advance) as reader, hub_errors(self.repo, writing=True):
            addition.path_or_fileobj = reader
            self._preupload(addition)
        advance(record.size - reader.counted)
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
