"""Reading the files that a task's scores depend on."""

# Any word may be tried as a path. os.path answers no for one that is too long, where Path raises.
# ruff: noqa: PTH110, PTH112, PTH113, PTH118, PTH119, PTH120

import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import yaml
from msgspec import Struct

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_root
from peft_materialize.common.files.digests import LocalFile, digest_of, file_version, is_settled
from peft_materialize.common.files.memo import Memo
from peft_materialize.common.files.text import read_bytes
from peft_materialize.evaluate.harnesses.lm_eval_tasks import TaskNames, files_of_other_tasks, task_names

from .named_paths import beside_or_here, in_command, in_python, in_yaml, matches_of, texts_in_command
from .snapshots import OTHER_TASK, PROGRAM, Listing, is_within, key_of
from .task import Task

# What editors, office programs, file managers and network file systems leave beside the user's files.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.directory|(?i:thumbs\.db|desktop\.ini)|\..*\.sw[a-z]x?|.*~|\.#.*|#.*#|4913|.*\.kate-swp"
    r"|\.~.*|~\$.*|\.goutputstream-.*|\.nfs[0-9a-f]+|\.fuse_hidden.*|.*___jb_(tmp|old)___"
)
_CACHE_VARIABLE = re.compile(r"CACHE|^HF_HOME$|^XDG_")
_MEMO_FROM_FILES = 100
_MEMO_FROM_BYTES = 1 << 20


class _File(Struct, array_like=True):
    version: list[int] | None  # None if the file changed so recently that its times prove nothing
    digest: str
    paths: list[str] = []  # those that a YAML file's values may name
    names: TaskNames | None = None  # of the lm-eval tasks that it defines


_MEMO = Memo("digests-v1", "inputs", dict[str, _File])


def _read_file(path: str, status: os.stat_result) -> _File:
    version = file_version(status)
    trusted = version if is_settled(version) else None
    try:
        file = _File(trusted, LocalFile(Path(path)).hash())
    except PermissionError:
        return _File(None, "unreadable")
    except (OSError, MaterializeError):  # it is being written
        return _File(None, digest_of(version))
    if path.endswith((".yaml", ".yml")):
        with suppress(OSError, MaterializeError, yaml.YAMLError, RecursionError):  # the harness will say what is wrong
            document = yaml.compose(read_bytes(Path(path)), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            if document:
                file.paths = in_yaml(document)
                file.names = task_names(document)
    return file


def is_litter(name: str) -> bool:
    """Whether a file is an editor's or a file manager's own."""
    return bool(_LITTER.fullmatch(name))


def is_skipped_folder(path: str) -> bool:
    """Whether a folder is hidden, or holds Python's compiled files or an environment."""
    name = os.path.basename(path)
    if name.startswith(".") or name == "__pycache__":
        return True
    return any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


class InputReader:
    """Reads one task's files, as often as it is asked. A file is hashed again only if it was touched."""

    def __init__(self, task: Task, results: Path) -> None:
        self._task = task
        directory = Path(task.directory)
        ours = [str(results), *task.models, str(cache_root()), "/dev", "/proc", "/sys"]
        # Nothing inside these is an input, unless the command itself runs there.
        self._ours = [path for path in map(os.path.realpath, ours) if not directory.is_relative_to(path)]
        home = Path(os.path.realpath(Path.home()))
        above = [directory, *directory.parents, home, *home.parents]
        wide = [*map(str, above), tempfile.gettempdir(), *task.runs, *ours]
        # These are too wide to be an input as a whole.
        self._wide = set(map(os.path.realpath, wide))
        self._known: dict[str, dict[str, _File]] = {}
        self._lock = threading.Lock()

    def _path(self, name: str) -> str:
        return os.path.realpath(os.path.join(self._task.directory, name))

    def _key(self, path: str) -> str:
        return path.removeprefix(self._task.directory.rstrip("/") + "/")

    def _is_ignored(self, path: str) -> bool:
        return any(is_within(self._key(path), ignored) for ignored in self._task.ignored)

    def is_ours(self, path: str) -> bool:
        """Whether a real path lies in the results, the cache or a model."""
        return any(is_within(path, folder) for folder in self._ours)

    def _is_tracked(self, path: str) -> bool:
        if self.is_ours(path) or self._is_ignored(path):
            return False
        if os.path.isdir(path):
            return path not in self._wide and not is_skipped_folder(path)
        return os.path.isfile(path)

    def _walk(self, folder: str, visited: set[str]) -> Iterator[tuple[str, os.stat_result]]:
        visited.add(os.path.realpath(folder))
        entries = []
        with suppress(OSError):
            entries = list(os.scandir(folder))
        for entry in entries:
            if is_litter(entry.name) or self._is_ignored(entry.path):
                continue
            with suppress(OSError):  # it was deleted meanwhile
                if entry.is_file():
                    yield entry.path, entry.stat()
                elif entry.is_dir() and not is_skipped_folder(entry.path):
                    real = os.path.realpath(entry.path)
                    if real not in visited and real not in self._wide:
                        yield from self._walk(entry.path, visited)

    def _read_root(self, root: str) -> dict[str, _File]:
        """Read one file, or all files below one folder."""
        statuses: dict[str, os.stat_result] = {}
        with suppress(OSError):
            statuses = dict(self._walk(root, set())) if os.path.isdir(root) else {root: Path(root).stat()}
        memo_key = digest_of([os.uname().nodename, "task inputs", root])
        is_first_read = root not in self._known
        known = (_MEMO.recall(memo_key) or {}) if is_first_read else self._known[root]
        files = {}
        for path, status in statuses.items():
            is_unchanged = path in known and known[path].version == file_version(status)
            files[path] = known[path] if is_unchanged else _read_file(path, status)
        self._known[root] = files
        size = sum(status.st_size for status in statuses.values())
        if is_first_read and files != known and (len(files) >= _MEMO_FROM_FILES or size >= _MEMO_FROM_BYTES):
            _MEMO.remember(memo_key, files)
        return files

    def _tracked(self, names: list[str]) -> list[str]:
        """Return the real paths that these names and globs stand for, and that may be inputs."""
        matches = [match for name in names for match in matches_of(name, self._task.directory)]
        paths = dict.fromkeys(self._path(name) for name in [*names, *matches])
        return [path for path in paths if self._is_tracked(path)]

    def _named_by_scripts(self, roots: list[str]) -> list[str]:
        """Return the files that the command's own Python scripts spell out or import, such as their data."""
        found: dict[str, None] = {}
        scripts = [path for path in roots if path.endswith(".py")]
        while scripts:
            script = scripts.pop()
            texts = []
            with suppress(OSError, MaterializeError, SyntaxError, ValueError, RecursionError):  # Python will say so
                texts = in_python(read_bytes(Path(script)))
            for path in self._tracked([name for text in texts for name in beside_or_here(text, script)]):
                if path not in found and os.path.isfile(path):
                    found[path] = None
                    scripts += [path] if path.endswith(".py") else []
        return list(found)

    def read(self) -> Listing:
        """Return the digest of each file that the command, its scripts, its YAML files or --depends name."""
        task = self._task
        names = list(task.function_files) if task.is_function else in_command(task.command)
        depends = [path for path in map(self._path, task.depends) if os.path.exists(path)]
        roots = [*self._tracked(names), *depends]
        if not task.is_function:
            roots += self._named_by_scripts(roots)
        files: dict[str, _File] = {}
        named_by: dict[str, list[str]] = {}  # for each YAML file, the paths that it names
        with self._lock:
            waiting, seen = list(roots), set()
            while waiting:
                root = waiting.pop()
                if root in seen or root in files:
                    continue
                seen.add(root)
                found = self._read_root(root)
                files.update(found)
                for path, file in found.items():
                    if file.paths:
                        named_by[path] = self._tracked(
                            [name for text in file.paths for name in beside_or_here(text, path)]
                        )
                        waiting += named_by[path]
            program = self._read_root(task.script) if task.script and not self._is_ignored(task.script) else {}

        listing = {self._key(path): file.digest for path, file in files.items()}
        defined = {path: file.names for path, file in files.items() if file.names}
        for path in files_of_other_tasks(task.command, defined, named_by, roots, files):
            listing[self._key(path)] = OTHER_TASK + files[path].digest
        literal = set(map(self._path, names))
        listing.update({f"{self._key(root)}/": "" for root in roots if root in literal or root in depends})
        if task.script in program:
            listing[PROGRAM] = program[task.script].digest
        return listing

    def digest(self, key: str) -> str | None:
        """Return one file's digest, or None if it is not there."""
        path = self._path(key)
        if not os.path.isfile(path):
            return None
        with self._lock:
            return next((file.digest for file in self._read_root(path).values()), None)

    def of_users_files(self, read: Mapping[str, Sequence[int]]) -> Listing:
        """Return the digests of those files that a harness has read, and that belong to the user's project.

        `read` has each file's size and time as they were when it was opened.
        """
        directory = self._task.directory
        with self._lock:
            tracked = {path for files in self._known.values() for path in files} - {self._task.script}
        caches = [self._path(value) for name, value in os.environ.items() if value and _CACHE_VARIABLE.search(name)]
        used = {}
        for name, (size, modified_ns) in read.items():
            path = self._path(name)
            parts = Path(path).relative_to(directory).parts if is_within(path, directory) else ()
            folders = (os.path.join(directory, *parts[: depth + 1]) for depth in range(len(parts) - 1))
            is_in_project = parts and not parts[-1].startswith(".") and not any(map(is_skipped_folder, folders))
            is_cached = any(is_within(path, cache) for cache in caches if not is_within(directory, cache))
            is_of_model = any(is_within(path, run) for run in self._task.runs if not is_within(directory, run))
            if self.is_ours(path) or not (path in tracked or (is_in_project and not is_cached and not is_of_model)):
                continue
            with suppress(OSError):
                status = Path(path).stat()
                is_as_read = (status.st_size, status.st_mtime_ns) == (size, modified_ns)
                used[self._key(path)] = _read_file(path, status).digest if is_as_read else "changed since it was read"
        return used

    def untracked_paths(self) -> list[str]:
        """Return the paths that the command names, and whose changes `read` would not see."""
        task = self._task
        if task.is_function:
            return []
        found = []
        for name in in_command(task.command):
            path = self._path(name)
            is_punctuation = path == "/" or (not name.strip(". ") and name not in task.command)
            if not os.path.exists(path) or is_punctuation or self._is_tracked(path) or self._is_ignored(path):
                continue
            is_model = path in task.models or is_within(path, "/dev")
            if not is_model:
                found.append(name)
        for text in texts_in_command(task.command):
            # Such as data/{name}.jsonl.
            folder = os.path.dirname(text.partition("{")[0])
            if "{" in text and " " not in text and folder.strip("/") and os.path.isdir(self._path(folder)):
                found += [] if self.is_ours(self._path(folder)) or self._is_ignored(self._path(folder)) else [folder]
        covered = [*task.depends, *(self._key(root) for root in self._tracked(in_command(task.command)))]
        keys = {name: key_of(name, task.directory) for name in found}
        return [name for name, key in keys.items() if not any(is_within(key, folder) for folder in covered)]
