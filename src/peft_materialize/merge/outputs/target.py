"""What the pipeline needs of any target: a folder, the cache, a bucket, a Hub repo or a running server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.identity import compare
from peft_materialize.merge.inputs.model_files import listed
from peft_materialize.merge.manifest import FileRecord, Manifest
from peft_materialize.merge.planning.operation import Operation

from .look_up import OTHER_PATH, Build, Hit, Listing, Refuse, look_up

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure


@dataclass(frozen=True)
class Draft:
    """A result that is written, and that nobody can see yet."""

    files: dict[str, FileRecord]
    measures: dict[str, Measure]
    commit: Callable[[Manifest], Manifest] = lambda manifest: manifest  # returns the manifest as it was published
    folder: Path | None = None  # where it can be run


class AlreadyThere(Exception):
    """Another process has published the same result meanwhile."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest


class Target(ABC):
    """Where a result goes."""

    path: Path | None = None
    url: str | None = None
    removed: tuple[str, ...] = ()  # the needless files of an older release that this run has taken out of it

    @property
    def visibility(self) -> str | None:
        """Who can see the result, where that is a choice: "private" or "public"."""
        return None

    def find_existing(self, operation: Operation) -> Manifest | None:
        """Return the manifest if this result is there already. Raise if the target cannot take it."""
        return None

    def holds(self, operation: Operation) -> bool:
        """Ask the same question for a dry run, which must change nothing."""
        return False

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        """Return what holds for this target alone, given what was `found` anyway."""
        return []

    @abstractmethod
    def draft(self, operation: Operation) -> AbstractContextManager[Draft]:
        """Write the plan. Leaving the block without a commit leaves nothing behind."""

    def removal_notes(self) -> list[Finding]:
        """Name the files that this run has removed from an older release's result."""
        if not self.removed:
            return []
        message = f"an older release had copied files into {self.url or self.path} that are no part of the model"
        return [finding("files-removed", f"{message}. They are removed: {listed(list(self.removed))}")]


def decide(listing: Listing, operation: Operation, overwrite: bool) -> Hit | Build:
    """Look the operation up in a listing, and raise if that is refused. The inputs are hashed only for a manifest."""
    match = None
    if listing.manifest:
        operation.hash_inputs()
        match = compare(listing.manifest, operation)
    decision = look_up(listing, match, overwrite)
    if isinstance(decision, Refuse):
        raise MaterializeError(decision.message, decision.hint)
    return decision


def without_files(stored: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the JSON of a stored manifest without these files. All else stays as its release wrote it."""
    return stored | {"files": {name: record for name, record in stored["files"].items() if name not in names}}


def refuse_inputs(path: Path, operation: Operation) -> None:
    """Refuse an output that would replace an input."""
    for file in operation.paths:
        if file.is_relative_to(path):
            raise MaterializeError(f"the output {path} is an input, or holds one: {file}", OTHER_PATH)
