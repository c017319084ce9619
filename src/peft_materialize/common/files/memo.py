"""Answers that are kept in the cache folder because they are slow to work out, such as a large file's sha256.

A memo only saves time. An entry that is missing, damaged or outdated is worked out again, and a cache that cannot be
written is no error. Each entry is one JSON file, `<cache>/<folder>/<key>.json`:

    {"sha256": "9f86…", "check": "60b7…", "version": [2049, 77, 1048576, …], "path": "/models/model.safetensors"}

The first field holds the answer, and `check` is a checksum of it. `version` and `path` are optional.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from peft_materialize.common.errors import MaterializeError

from .cache_folder import cache_folder, cache_root
from .disk import replace_file
from .text import read_object

Answer = TypeVar("Answer")


class Memo(Generic[Answer]):
    """One kind of remembered answer, for example `Memo("digests-v1", "sha256", str)`.

    `folder` is the subfolder of the cache, and `field` is the answer's name in each entry. Released caches hold both
    names, so they must not change. `answer_type` is any type that msgspec can check a stored answer against.

    A key is a hex digest of everything that the answer depends on, apart from `version`.
    """

    def __init__(self, folder: str, field: str, answer_type: type[Answer]) -> None:
        self.folder = folder
        self._field = field
        self._answer_type = answer_type

    def recall(self, key: str, version: list[int] | None = None) -> Answer | None:
        """Return the stored answer, or None. If `version` is given, the answer must have been stored with it."""
        try:
            return self._load(key, version)
        except LookupError:
            return None

    def remember(self, key: str, answer: Answer, version: list[int] | None = None, path: str | None = None) -> None:
        """Store an answer, in place of any earlier one with this key.

        `version` is the `file_version` of the file that the answer describes, and `path` says where that file is.
        `cache prune` keeps an entry that has a path for as long as the file is unchanged. Other entries expire by age.
        """
        stored = msgspec.to_builtins(answer, str_keys=True)
        entry = {self._field: stored, "check": _checksum(key, stored)}
        if version is not None:
            entry["version"] = version
        if path is not None:
            entry["path"] = path
        with suppress(OSError):
            replace_file(cache_folder(self.folder) / f"{key}.json", json.dumps(entry).encode())

    def recall_or_compute(self, key: str, compute: Callable[[], Answer]) -> Answer:
        """Return the stored answer. If there is none, call `compute` and store its result, which may be None."""
        with suppress(LookupError):
            return self._load(key, None)
        answer = compute()
        self.remember(key, answer)
        return answer

    def _load(self, key: str, version: list[int] | None) -> Answer:
        """Return the stored answer, or raise LookupError."""
        entry = read_entry(self.folder, key)
        stored = entry[self._field]
        if version is not None and entry.get("version") != version:
            raise LookupError("the file has changed")
        # Earlier releases wrote most entries without a checksum.
        if "check" in entry and entry["check"] != _checksum(key, stored):
            raise LookupError("the entry is damaged")
        try:
            return msgspec.convert(stored, self._answer_type, str_keys=True)
        except msgspec.ValidationError as error:
            raise LookupError("the answer has another type") from error


def read_entry(folder: str, key: str) -> dict[str, Any]:
    """Return all the fields of an entry, unchecked. The result is empty if the entry is missing or unreadable."""
    try:
        return read_object(cache_root() / folder / f"{key}.json")
    except (OSError, MaterializeError):
        return {}


def _checksum(key: str, stored: object) -> str:
    return hashlib.sha256(json.dumps([key, stored], sort_keys=True).encode()).hexdigest()
