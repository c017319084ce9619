"""Turns a dataclass that refers to input files into plain JSON, with each file replaced by its sha256.

A merge's key is the digest of that JSON. Every field counts unless it is declared with `unhashed`, so a new field
cannot be forgotten. A field that is at its default is left out, so a new field leaves existing keys as they are.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from .digests import InputFile


def unhashed(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that cannot change a result: a name for messages, or a value parsed from the hashed files."""
    return dataclasses.field(default=default, metadata={"hashed": False})


def inline() -> Any:
    """Declare a mapping of files whose entries are listed directly in the JSON of the dataclass that holds it."""
    return dataclasses.field(default_factory=dict, metadata={"inline": True})


def contents_of(value: Any) -> Any:
    """Return the JSON form of a value. A file that has not been hashed yet gives None."""
    if isinstance(value, InputFile):
        return value.sha256
    if dataclasses.is_dataclass(value):
        return {name: contents_of(part) for name, part in _hashed_parts(value)}
    if isinstance(value, Mapping):
        return {str(key): contents_of(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [contents_of(item) for item in value]
    return value


def files_in(value: Any) -> Iterator[InputFile]:
    """Yield each file whose digest `contents_of` needs."""
    if isinstance(value, InputFile):
        yield value
    elif dataclasses.is_dataclass(value):
        for _, part in _hashed_parts(value):
            yield from files_in(part)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from files_in(item)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from files_in(item)


def _hashed_parts(instance: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if field.metadata.get("inline"):
            yield from sorted(value.items())
        elif field.metadata.get("hashed", True) and not _is_default(field, value):
            yield field.name, value


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    if field.default_factory is not dataclasses.MISSING:
        return bool(value == field.default_factory())
    return field.default is not dataclasses.MISSING and bool(value == field.default)
