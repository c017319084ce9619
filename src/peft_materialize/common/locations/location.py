"""A folder of input files, on this machine or elsewhere."""

import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding

from .hub_blob import local_file


class MadeFile(InputFile):
    """Content that was taken out of other inputs, and is hashed and copied as they are."""

    def __init__(self, label: str, content: bytes) -> None:
        self.label = label
        self.size = len(content)
        self._content = content

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._content[offset : offset + len(buffer)]


class Location(ABC):
    """A folder on this machine, in a Hub repo or in a bucket."""

    label: str  # the resolved path, the Hub id or the URL
    commit: str | None = None
    path: Path | None = None
    findings: tuple[Finding, ...] = ()  # about its listing

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]:
        """List the files directly in a subfolder, relative to this location."""

    @abstractmethod
    def subfolders(self, subfolder: str = "") -> list[str]:
        """List the bare names of the folders directly in a subfolder."""

    @abstractmethod
    def open(self, name: str) -> InputFile:
        """Open a file, downloading it if the location needs that."""

    def open_all(self, names: Iterable[str]) -> dict[str, InputFile]:
        """Open several files, by name. A location that downloads them may do so in parallel."""
        return {name: self.open(name) for name in names}

    def peek(self, name: str) -> InputFile | None:
        """Open a file for a look at its header, without downloading it. Return None if it is out of reach."""
        return self.open(name)

    @abstractmethod
    def child(self, subfolder: str) -> "Location":
        """Return a subfolder as a location of its own."""

    @abstractmethod
    def parent(self) -> "Location | None":
        """Return the folder above, or None if there is none that we can read."""


class LocalFolder(Location):
    """A folder on this machine. It need not exist, and then lists nothing."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)

    def names(self, subfolder: str = "") -> list[str]:
        folder = self.path / subfolder
        if not os.path.isdir(folder):  # noqa: PTH112 (Path's raises on an unreadable parent)
            return []
        return sorted(str(Path(subfolder, entry.name)) for entry in os.scandir(folder) if not entry.is_dir())

    def subfolders(self, subfolder: str = "") -> list[str]:
        folder = self.path / subfolder
        if not os.path.isdir(folder):  # noqa: PTH112
            return []
        return sorted((entry.name for entry in os.scandir(folder) if entry.is_dir()), key=natural_order)

    def open(self, name: str) -> InputFile:
        return local_file(self.path / name)

    def child(self, subfolder: str) -> Location:
        return LocalFolder(self.path / subfolder)

    def parent(self) -> Location | None:
        return LocalFolder(self.path.parent) if os.access(self.path.parent, os.R_OK) else None


@dataclass(frozen=True)
class Subfolder:
    """One folder of a location, or the location itself, with names that are relative to it."""

    location: Location
    name: str = ""
    # Takes the label of a file or folder, and says whether the listings leave it out. Subfolders inherit it.
    is_hidden: Callable[[str], bool] | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        return f"{self.location.label}/{self.name}".rstrip("/")

    def _inside(self, name: str) -> str:
        return f"{self.name}/{name}".strip("/")

    def _visible(self, names: list[str]) -> list[str]:
        if self.is_hidden is None:
            return names
        return [name for name in names if not self.is_hidden(f"{self.label}/{name}")]

    @functools.cached_property
    def files(self) -> list[str]:
        """The bare names of the files directly in this folder."""
        return self._visible([name.rpartition("/")[2] for name in self.location.names(self.name)])

    @property
    def folders(self) -> list[str]:
        """The bare names of the folders directly in this folder."""
        return self._visible(self.location.subfolders(self.name))

    def open(self, name: str) -> InputFile:
        """Open a file of this folder, downloading it if the location needs that."""
        return self.location.open(self._inside(name))

    def peek(self, name: str) -> InputFile | None:
        """Open a file for a look at its header. Return None if it is not there, or is out of reach."""
        if name not in self.files:
            return None
        return self.location.peek(self._inside(name))

    def as_location(self) -> Location:
        """Return this folder as a location of its own, with nothing hidden."""
        return self.location.child(self.name) if self.name else self.location

    def hiding(self, is_hidden: Callable[[str], bool] | None) -> "Subfolder":
        """Return the same folder with another rule for what its listings leave out."""
        return Subfolder(self.location, self.name, is_hidden)

    def __truediv__(self, name: str) -> "Subfolder":
        return Subfolder(self.location, self._inside(name), self.is_hidden)


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts layer 2 before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def pinned(label: str, commit: str | None) -> str:
    """Name an input so that it means the same files later and elsewhere."""
    return f"{label}@{commit}" if commit else label
