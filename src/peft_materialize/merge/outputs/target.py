"""What `execute` needs of any target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding
from peft_materialize.merge.manifest import FileRecord, Manifest
from peft_materialize.merge.planning.operation import Operation

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

OTHER_PATH = "choose another output path"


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
    path: Path | None = None
    url: str | None = None

    @property
    def visibility(self) -> str | None:
        """Who can see the result, where that is a choice: "private" or "public"."""
        return None

    def find_existing(self, operation: Operation) -> Manifest | None:
        """The manifest, if this result is there already. Raises if the target cannot take it."""
        return None

    def holds(self, operation: Operation) -> bool:
        """The same question for a dry run, which must change nothing."""
        return False

    def findings(self, operation: Operation, found: list[Finding]) -> list[Finding]:
        """What holds for this target alone, given what was `found` anyway. Asked before it is touched, and on a hit."""
        return []

    @abstractmethod
    def draft(self, operation: Operation) -> AbstractContextManager[Draft]:
        """Write the plan. Leaving the block without a commit leaves nothing behind."""


def refuse_inputs(path: Path, operation: Operation) -> None:
    if inside := next((file for file in operation.paths if file.is_relative_to(path)), None):
        raise MaterializeError(f"the output {path} is an input, or holds one: {inside}", OTHER_PATH)
