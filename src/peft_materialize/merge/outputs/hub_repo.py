"""A model repo on the Hub as a destination. Files are uploaded one by one, and appear together in one commit."""

import io
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from peft_materialize.common.errors import Cancelled, CheckFailed, EnvironmentFailure, MaterializeError, OutcomeUnknown
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.common.locations.hub_client import (
    Token,
    hub_errors,
    list_repo,
    no_write_access,
    retried,
    status_of,
)
from peft_materialize.common.locations.hub_file import RemoteFile
from peft_materialize.common.progress import Advance, Progress, cancellable
from peft_materialize.merge.checks.hashes import files_of_model, stray_settings, stray_weights
from peft_materialize.merge.manifest import FileRecord, parse_manifest

from .hub_requests import Unanswered, awaited, xet_errors
from .look_up import Change


class _CountingReader(io.BufferedReader):
    """A file that reports an upload's progress as the Hub's client reads it.

    Bytes count as sent when the client comes back for more. They count only once, though a retry reads them again.
    """

    def __init__(self, path: Path, advance: Advance) -> None:
        super().__init__(io.FileIO(path))
        self._advance = advance
        self._size = path.stat().st_size
        self.counted = 0

    def read(self, size: int | None = -1, /) -> bytes:
        sent = 0
        if self.tell() < self._size:  # the last bytes count only once the Hub has answered
            sent = max(self.tell() - self.counted, 0)
        self.counted += sent
        self._advance(sent)
        return super().read(size)


class HubRepo:
    """One upload to a repo. Call `check_access` first, and then `upload` and `commit` inside `opened`."""

    def __init__(self, repo: str, token: Token, public: bool, progress: Progress) -> None:
        self.repo = repo
        self._token = token
        self._progress = progress
        self._wants_public = public
        self.is_public = public  # whether the repo is public, or will be once it is created
        self._api = HfApi(token=token)
        self._additions: list[CommitOperationAdd] = []
        self._exists = False
        self._head: str | None = None
        self.files: dict[str, RepoFile] = {}

    @property
    def url(self) -> str:
        """The address of the repo's page."""
        return f"{self._api.endpoint}/{self.repo}"

    def check_access(self) -> None:
        """List the repo, and raise if the token cannot write to it.

        A repo that does not exist is not created yet, since a refused merge would leave it behind.
        """
        self._progress.on_stage(f"looking up {self.repo}", 0)
        with hub_errors(self.repo, writing=True):
            cancellable(self._check_access, self._progress)

    def _check_access(self) -> None:
        if "/" not in self.repo:
            self.repo = f"{retried(self._api.whoami)['name']}/{self.repo}"
        self._refresh()
        if self._exists:
            self._preupload(CommitOperationAdd(MANIFEST, b"{}"))  # stores nothing, and needs write access
        else:
            self._check_may_create()

    def _check_may_create(self) -> None:
        """Raise if the token clearly cannot create the repo. A fine-grained one shows its rights only when used."""
        try:
            user = self._api.whoami()
        except HfHubHTTPError as error:
            if status_of(error) == 401:
                raise
            return  # this route has a strict rate limit, and some mirrors lack it
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        owners = [account["name"].lower() for account in (user, *user.get("orgs", ()))]
        if role == "read":
            raise no_write_access(self.repo, "the token can only read")
        if role == "write" and self.repo.partition("/")[0].lower() not in owners:
            raise no_write_access(self.repo, f"the token can write only to {', '.join(owners)}")

    @contextmanager
    def opened(self, has_other_uploads: Callable[[], bool]) -> Iterator[None]:
        """Create the repo if need be, for the length of the block.

        A repo that we created is removed again if the merge is cancelled or fails a check. After other errors it
        stays, since a rerun can resume the upload.
        """
        was_public = self.is_public
        with hub_errors(self.repo, writing=True):
            cancellable(self._refresh, self._progress)  # another upload may have made or removed it since the check
            is_ours = not self._exists and self._create()
        first_commit = None
        try:
            with hub_errors(self.repo, writing=True):
                cancellable(self._refresh, self._progress)
            first_commit = self._head
            if self.is_public and not was_public:
                raise MaterializeError(
                    f"{self.repo} was to be private, and has meanwhile become a public repo",
                    "make it private on the Hub, or push to another repo",
                )
            yield
        except (Cancelled, KeyboardInterrupt, CheckFailed):
            if not is_ours:
                self._progress.on_note(f"the repo {self.repo} stays: this merge did not create it")
                raise
            reason_to_stay = self._remove_if_untouched(first_commit, has_other_uploads)
            if reason_to_stay:
                self._progress.on_warning(f"the repo {self.repo} stays: {reason_to_stay}")
            else:
                self._progress.on_note(f"the new repo {self.repo} was removed again")
            raise
        except MaterializeError:
            if is_ours and self._exists:
                self._progress.on_warning(f"the new repo {self.repo} stays, for a rerun to finish")
            raise

    def _create(self) -> bool:
        """Create the repo, and return whether it is certain that our request did so."""
        request = partial(self._api.create_repo, self.repo, private=not self._wants_public)
        try:
            awaited(lambda: retried(request), self._progress)
        except (Unanswered, KeyboardInterrupt) as stop:
            self._progress.on_warning(f"the Hub was asked to create {self.repo}, so that repo may exist, empty")
            if isinstance(stop, Unanswered):
                raise Cancelled from None
            raise
        except HfHubHTTPError as error:
            if status_of(error) != 409:
                raise
            return False
        return True

    def _remove_if_untouched(self, first_commit: str | None, has_other_uploads: Callable[[], bool]) -> str | None:
        """Delete the new repo unless someone else uses it. Return the reason why it stays, or None if it is gone.

        `first_commit` is the repo's head just after we created it, or None if Cancel came before that was known.
        """

        def is_untouched() -> bool:
            head, files = list_repo(self.repo, "main", self._token, max_retries=0)
            return first_commit in (head, None) and files.keys() <= {".gitattributes"} and not self._has_other_refs()

        try:
            if not awaited(is_untouched, self._progress):
                return "it has changed"
            if has_other_uploads():
                return "another merge is uploading to it"
            awaited(lambda: self._api.delete_repo(self.repo), self._progress)
        except Exception:
            return "the Hub did not confirm its removal"
        return None

    def _has_other_refs(self) -> bool:
        try:
            refs = self._api.list_repo_refs(self.repo, include_pull_requests=True)
        except HfHubHTTPError as error:
            return status_of(error) != 404  # a mirror that has no branches
        return len(refs.branches) > 1 or bool(refs.tags or refs.pull_requests)

    def _refresh(self) -> None:
        """Read whether the repo exists, its visibility, its latest commit and its files."""
        try:
            self._head, self.files = list_repo(self.repo, "main", self._token)
            info = retried(lambda: self._api.model_info(self.repo, revision="main"))
            self._exists = True
            if info.private is not None:  # a mirror may not say
                self.is_public = not info.private
        except Exception as error:
            if status_of(error) not in (401, 404):
                raise
            self._exists = False
            self.is_public = self._wants_public
            self._head = None
            self.files = {}

    def read_manifest(self) -> bytes:
        """Read the repo's manifest. The result is empty if it has none.

        Cancel does not stop this, since it is also how we learn whether a commit has landed.
        """
        entry = self.files.get(MANIFEST)
        if entry is None or entry.size > INDEX_LIMIT:
            return b""
        return self._open(MANIFEST).read(0, entry.size)

    def changed_files(self, records: Mapping[str, FileRecord]) -> dict[str, Change]:
        """Return the files that differ from their records. A small one is read, as the Hub states no sha256."""
        changed: dict[str, Change] = {}
        for name, record in records.items():
            if name not in self.files:
                changed[name] = "missing"
            elif self.files[name].size != record.size or sha256_of(self._open(name)) != record.sha256:
                changed[name] = "edited"
        return changed

    def _open(self, name: str) -> RemoteFile:
        return RemoteFile(self.repo, self._head, self.files[name], self._token, Progress())

    def _holds(self, wanted: bytes) -> bool:
        """Return whether the repo has the model that a manifest describes, be it from our commit or from a twin's."""
        ours = parse_manifest(wanted)
        theirs = parse_manifest(self.read_manifest())
        if ours is None or theirs is None or files_of_model(theirs) != files_of_model(ours):
            return False
        foreign = [name for name in self.files if name not in theirs.files]
        is_shadowed = stray_weights([name for name in foreign if "/" not in name]) or stray_settings(foreign)
        return not is_shadowed and not self.changed_files(files_of_model(theirs))

    def _preupload(self, addition: CommitOperationAdd) -> None:
        self._api.preupload_lfs_files(self.repo, [addition], gitignore_content="")

    def upload(self, name: str, path: Path, record: FileRecord, advance: Advance) -> None:
        """Upload a file for the next commit. It may be deleted from the disk afterwards.

        Data that an earlier run has sent is skipped, as docs/hub.md describes.
        """
        addition = CommitOperationAdd(name, str(path))
        addition.upload_info.sha256 = bytes.fromhex(record.sha256)  # or the client would read it all once more
        with _CountingReader(path, advance) as reader, hub_errors(self.repo, writing=True), xet_errors(self.repo):
            addition.path_or_fileobj = reader
            try:
                with disable_progress_bars():  # Xet draws its own, into a log file and under --quiet too
                    self._preupload(addition)
            except RepositoryNotFoundError as error:
                if status_of(error) != 404:
                    raise
                self._exists = False
                raise EnvironmentFailure(f"{self.repo} was removed during the upload", "merge again") from None
        advance(record.size - reader.counted)
        if addition.path_or_fileobj:  # not an LFS file: it travels in the commit itself
            addition.path_or_fileobj = path.read_bytes()
        self._additions.append(addition)

    def add_small_file(self, name: str, content: bytes) -> None:
        """Add a file that travels in the next commit itself."""
        self._additions.append(CommitOperationAdd(name, content))

    def commit(self, manifest: bytes, replacing: Collection[str], message: str) -> None:
        """Commit the uploaded files, and remove those that they replace. `manifest` is the one among them.

        This fails if someone else has committed since the repo was listed.
        """
        added = {addition.path_in_repo for addition in self._additions}
        stale = sorted(name for name in replacing if name in self.files and name not in added)
        operations: list[Any] = [*self._additions, *map(CommitOperationDelete, stale)]
        request = partial(
            self._api.create_commit, self.repo, operations, commit_message=message, parent_commit=self._head
        )

        def send() -> None:
            try:
                retried(request)
            except Exception as error:
                self._refresh()  # the commit may have landed: at a resend, or with only its answer lost
                if self._holds(manifest):
                    return
                if status_of(error) == 412:
                    raise EnvironmentFailure(
                        f"another commit landed in {self.repo} during this upload, so this merge was not committed",
                        "look at the repo; to replace what it holds now, merge again with --overwrite",
                    ) from error
                raise

        self._progress.advance()  # the last moment for Cancel
        with hub_errors(self.repo, writing=True):
            try:
                awaited(send, self._progress)
            except Unanswered:
                raise OutcomeUnknown(
                    f"the commit to {self.repo} was sent before Cancel, and the Hub has not answered",
                    "look at the repo: the model may still appear there",
                ) from None
