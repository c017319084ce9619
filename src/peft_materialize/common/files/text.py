"""Text and JSON files, as editors save them: UTF-8, 16 or 32, with or without a byte order mark."""

import json
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.units import format_size

CONFIG_LIMIT = 16_000_000
INDEX_LIMIT = 100_000_000


def refuse_lfs_pointer(start: bytes, label: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise MaterializeError(f"{label} is a Git LFS pointer, not the file itself", "run git lfs pull in its folder")


def refuse_oversize(size: int, limit: int, label: object) -> None:
    if size > limit:
        raise MaterializeError(
            f"{label} is {format_size(size)}, over the limit of {limit // 10**6} MB",
            "check that it is the right file, and not damaged",
        )


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def large_json_bytes(value: object) -> bytes:
    """Far faster, for a value without NaN, infinity or a lone surrogate in a name."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def decode(data: bytes, label: object) -> str:
    refuse_lfs_pointer(data, label)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise MaterializeError(f"{label} is not UTF-8 text (byte {error.start})", "save it as UTF-8") from error


def read_bytes(path: Path, limit: int = CONFIG_LIMIT) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    refuse_oversize(max(len(data), path.stat().st_size), limit, path)
    return data


def parse_object(data: bytes, label: object) -> dict[str, Any]:
    hint = "restore the file from its source"

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs) and (twice := [key for key, value in pairs if result[key] != value]):
            raise MaterializeError(f"{label} gives {twice[0]!r} twice, with different values", "keep one")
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
    return parse_object(read_bytes(path, INDEX_LIMIT), path)
