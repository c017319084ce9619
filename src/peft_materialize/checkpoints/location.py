"""A folder of input files, on this machine or elsewhere."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from ..storage.digests import InputFile, LocalFile


class Location(ABC):
    label: str  # the resolved path, or the Hub id
    commit: str | None = None
    path: Path | None = None

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]:
        """The files directly in a subfolder, relative to this location."""

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def open(self, name: str) -> InputFile: ...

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

    def subfolders(self) -> list[str]:
        return sorted((entry.name for entry in os.scandir(self.path) if entry.is_dir()), key=natural_order)

    def open(self, name: str) -> InputFile:
        return LocalFile(self.path / name)

    def parent(self) -> Location | None:
        return LocalFolder(self.path.parent) if os.access(self.path.parent, os.R_OK) else None


def natural_order(name: str) -> list[str | int]:
    """Sorts layer 2 before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def pinned(label: str, commit: str | None) -> str:
    """An input, named so that it means the same files later and elsewhere."""
    return f"{label}@{commit}" if commit else label
