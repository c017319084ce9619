"""Reading and writing text and JSON files, with size limits and errors that name the file.

Input may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `label` is the file's name in messages.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.units import format_size

# The most bytes that are read into memory: of a config, and of a shard index or a tokenizer.json.
CONFIG_LIMIT = 16_000_000
INDEX_LIMIT = 100_000_000


def refuse_lfs_pointer(start: bytes, label: object) -> None:
    """Raise if a file's first bytes show it to be a Git LFS pointer, as a clone without git-lfs leaves."""
    if start.startswith(b"version https://git-lfs"):
        raise MaterializeError(f"{label} is a Git LFS pointer, not the file itself", "run git lfs pull in its folder")


def refuse_oversize(size: int, limit: int, label: object) -> None:
    """Raise if a file is larger than `limit` bytes."""
    if size > limit:
        raise MaterializeError(
            f"{label} is {format_size(size)}, over the limit of {limit // 10**6} MB",
            "check that it is the right file, and not damaged",
        )


def json_bytes(value: object) -> bytes:
    """Return the content of an indented JSON file."""
    return (json.dumps(value, indent=2) + "\n").encode()


def large_json_bytes(value: object) -> bytes:
    """Do what `json_bytes` does, far faster. The value must hold no NaN, infinity or lone surrogate."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def decode(data: bytes, label: object) -> str:
    """Decode a file's bytes as UTF-8, UTF-16 or UTF-32. Refuse any other bytes, and a Git LFS pointer."""
    refuse_lfs_pointer(data, label)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise MaterializeError(f"{label} is not UTF-8 text (byte {error.start})", "save it as UTF-8") from error


def read_bytes(path: Path, limit: int = CONFIG_LIMIT) -> bytes:
    """Return a file's content, or raise if it is larger than `limit` bytes."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    refuse_oversize(max(len(data), path.stat().st_size), limit, path)
    return data


def parse_object(data: bytes, label: object) -> dict[str, Any]:
    """Parse a JSON object. A key that appears twice with different values is refused, since parsers differ on it."""
    hint = "restore the file from its source"

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if result[key] != value:
                    raise MaterializeError(f"{label} gives {key!r} twice, with different values", "keep one")
        return result

    refuse_lfs_pointer(data, label)
    try:
        value = json.loads(data, object_pairs_hook=without_conflicts)
    except RecursionError:
        raise MaterializeError(f"{label} is nested too deep", hint) from None
    except ValueError as error:
        raise MaterializeError(f"{label} is not valid JSON: {error}", f"correct it, or {hint}") from error
    if not isinstance(value, dict):
        raise MaterializeError(f"{label} does not hold a JSON object", hint)
    return value


def read_object(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    return parse_object(read_bytes(path, INDEX_LIMIT), path)
