"""What a results folder remembers of its sweeps, in .memory.json."""

from collections.abc import Container, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import json_bytes, read_object

from .outcome import Outcome

_FILE = ".memory.json"


class Latest(Struct):
    """The latest sweep in which an evaluation succeeded. Rows that differ from it are outdated."""

    command: list[str]
    inputs: dict[str, str]
    base_ids: list[str] = []  # of its rows
    some_inputs: bool = False


class RaceRound(Struct):
    items: int
    scores: dict[str, float]  # by row: the target, on the items so far


class Memory(Struct):
    target: tuple[str, ...] = ()
    guard: tuple[str, ...] = ()
    latest: dict[str, Latest] = {}  # by evaluation; "" is the unnamed one
    race: list[RaceRound] = []
    depends: dict[str, list[str]] = {}  # by the digest of a command: its --depends
    existed: dict[str, dict[str, bool]] = {}  # by the same: whether each path existed when it was first named
    written: list[str] = []  # what evaluations have written: paths that they name, and a function's variables
    appeared: list[str] = []  # files that came to be in an input's folder while a sweep ran


def read_memory(results: Path) -> Memory:
    if not (path := results / _FILE).is_file():
        return Memory()
    with library_errors(f"{path} is damaged", "delete it"):
        return msgspec.convert(read_object(path), Memory)


def write_memory(results: Path, memory: Memory) -> None:
    replace_file(results / _FILE, json_bytes(msgspec.to_builtins(memory)))


def changed_inputs(outcome: Outcome, inputs: Mapping[str, str], written: Container[str] = ()) -> list[str]:
    """Those that are not as they were when it was evaluated."""
    names = outcome.inputs.keys() if outcome.some_inputs else outcome.inputs.keys() | inputs.keys()
    return sorted(name for name in names if outcome.inputs.get(name) != inputs.get(name) and name not in written)
