"""A folder of input files, on this machine or elsewhere."""

import functools
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding

from .hub_blob import local_file


class MadeFile(InputFile):
    """Content that was taken out of other inputs, and is hashed and copied as they are."""

    def __init__(self, label: str, content: bytes) -> None:
        self.label, self.size, self._content = label, len(content), content

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._content[offset : offset + len(buffer)]


class Location(ABC):
    label: str  # the resolved path, the Hub id or the URL
    commit: str | None = None
    path: Path | None = None
    findings: tuple[Finding, ...] = ()  # about its listing

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]:
        """The files directly in a subfolder, relative to this location."""

    @abstractmethod
    def subfolders(self, subfolder: str = "") -> list[str]:
        """The bare names of the folders directly in a subfolder."""

    @abstractmethod
    def open(self, name: str) -> InputFile: ...

    def peek(self, name: str) -> InputFile | None:
        """For a look at a header, with no download of the whole file. None if it is out of reach."""
        return self.open(name)

    @abstractmethod
    def child(self, subfolder: str) -> "Location": ...

    @abstractmethod
    def parent(self) -> "Location | None": ...


class LocalFolder(Location):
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
        if not os.path.isdir(folder := self.path / subfolder):  # noqa: PTH112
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

    @property
    def label(self) -> str:
        return f"{self.location.label}/{self.name}".rstrip("/")

    def _inside(self, name: str) -> str:
        return f"{self.name}/{name}".strip("/")

    @functools.cached_property
    def files(self) -> list[str]:
        return [name.rpartition("/")[2] for name in self.location.names(self.name)]

    @property
    def folders(self) -> list[str]:
        return self.location.subfolders(self.name)

    def open(self, name: str) -> InputFile:
        return self.location.open(self._inside(name))

    def peek(self, name: str) -> InputFile | None:
        return self.location.peek(self._inside(name))

    def as_location(self) -> Location:
        return self.location.child(self.name) if self.name else self.location

    def __truediv__(self, name: str) -> "Subfolder":
        return Subfolder(self.location, self._inside(name))


def natural_order(name: str) -> list[str | int]:
    """Sorts layer 2 before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def pinned(label: str, commit: str | None) -> str:
    """An input, named so that it means the same files later and elsewhere."""
    return f"{label}@{commit}" if commit else label
