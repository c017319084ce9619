"""The files and folders that a command's scores depend on, and their digests."""

# Any word may be tried as a path. os.path answers no for one that is too long, where Path raises.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_root, recall, remember
from peft_materialize.common.files.digests import NOTES, LocalFile, digest_of, file_version, is_settled
from peft_materialize.evaluate.results.memory import Memory

from .named_paths import beside_or_here, in_command, in_yaml

_SOURCES = (".yaml", ".yml", ".py")
_NOTE_FROM_FILES, _NOTE_FROM_BYTES = 100, 1 << 20


class InputReader:
    """Reads one command's inputs when a sweep starts. A file is hashed again only if it was touched."""

    def __init__(self, ours: Iterable[Path], runs: Iterable[Path], existed: dict[str, bool], memory: Memory) -> None:
        """Nothing in `ours` is an input, and neither is one of the `runs` as a whole, or what a command has written.

        `existed` tells for each path whether it was there when the command first named it. New ones are added.
        """
        wide = [Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir()).resolve()]
        inside = [path.resolve() for path in (*ours, cache_root(), Path("/dev"), Path("/proc"), Path("/sys"))]
        self._inside = [path for path in inside if not Path.cwd().is_relative_to(path)]
        self._whole = {
            str(path) for path in (*inside, *map(Path.resolve, runs), *wide, *wide[0].parents, *wide[1].parents)
        }
        self.existed, self._written, self._appeared = existed, set(memory.written), set(memory.appeared)
        self._listings: dict[str, set[str]] = {}

    def _is_output(self, path: str) -> bool:
        """A task or a script that appeared during another command's sweep may well be the user's, for this command."""
        if path in self._appeared:
            return not (path.endswith(_SOURCES) and self.existed.setdefault(path, True))
        return path in self._written

    def _files(self, folder: str, visited: set[str]) -> Iterator[tuple[str, os.stat_result]]:
        visited.add(os.path.realpath(folder))
        entries = []
        with suppress(OSError):
            entries = list(os.scandir(folder))
        for entry in entries:
            if self._is_output(entry.path):
                continue
            if os.path.isfile(entry.path):
                with suppress(OSError):
                    yield entry.path, entry.stat()
            elif os.path.isdir(entry.path) and not _is_hidden(entry.name):
                real = os.path.realpath(entry.path)
                if real not in visited and real not in self._whole:
                    yield from self._files(entry.path, visited)

    def _is_input(self, name: str) -> bool:
        path = Path(os.path.realpath(name))
        if os.path.abspath(name) in self._written or any(map(path.is_relative_to, self._inside)):
            return False
        if not self.existed.setdefault(name, os.path.exists(path)):
            return False
        return os.path.isfile(path) or (
            os.path.isdir(path) and str(path) not in self._whole and not _is_hidden(path.name)
        )

    def _digest(self, name: str) -> tuple[str, list[str]]:
        """Also gives the paths that its YAML files name."""
        root = os.path.abspath(name)
        files = dict(self._files(root, set())) if Path(root).is_dir() else {root: Path(root).stat()}
        self._listings[root] = set(files)
        note = digest_of([os.uname().nodename, "inputs", root])
        noted, known = (recall(NOTES, note) or {}).get("files", {}), {}
        for path, status in files.items():
            entry = noted.get(path)
            known[path] = entry if entry and entry[0] == file_version(status) else _read(Path(path), status)
        is_large = len(files) >= _NOTE_FROM_FILES or sum(one.st_size for one in files.values()) >= _NOTE_FROM_BYTES
        if is_large and known != noted:
            remember(NOTES, note, {"files": known})
        named = [
            one
            for path, entry in known.items()
            for text in entry[2]
            for one in beside_or_here(text, name + path.removeprefix(root))
        ]
        if root in known:
            return known[root][1], named
        return digest_of({path.removeprefix(root): entry[1] for path, entry in known.items()}), named

    def read(self, command: Sequence[str], depends: Sequence[str]) -> dict[str, str]:
        """By the name that the command gives each."""
        inputs = {}
        if command and (program := shutil.which(command[0])):
            inputs[os.path.normpath(command[0])] = self._digest(program)[0]
        waiting = [name for name in in_command(command[1:]) if self._is_input(name)]
        waiting += [name for name in depends if Path(name).exists()]
        while waiting:
            if (name := waiting.pop()) not in inputs:
                inputs[name], named = self._digest(name)
                covered = self._listings[os.path.abspath(name)]
                waiting += [
                    one for one in dict.fromkeys(named) if os.path.abspath(one) not in covered and self._is_input(one)
                ]
        return dict(sorted(inputs.items()))

    def note_new_files(self, memory: Memory) -> None:
        """What has come to be since `read` is taken for the command's output."""
        named = (name for name, existed in self.existed.items() if not existed and os.path.exists(name))
        memory.written = sorted({*memory.written, *map(os.path.abspath, named)} - self._appeared)
        listed = {path for root in self._listings for path, _ in self._files(root, set())}
        listed = listed.difference(memory.written, *self._listings.values())
        memory.appeared = sorted({*memory.appeared, *listed})
        self.existed |= {path: False for path in listed if path.endswith(_SOURCES)}


def _is_hidden(folder: str) -> bool:
    return folder.startswith(".") or folder == "__pycache__"


def _read(path: Path, status: os.stat_result) -> list[Any]:
    """Its version, its digest, and what it names."""
    version = file_version(status)
    settled = is_settled(version)
    try:
        digest = LocalFile(path).hash()
    except (OSError, MaterializeError):
        return [None, "unreadable", []]
    return [version if settled else None, digest, in_yaml(path) if path.suffix in (".yaml", ".yml") else []]
