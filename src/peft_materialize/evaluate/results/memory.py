"""What a results folder remembers of the user's goals and of its latest race, in .memory.json."""

from pathlib import Path

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import json_bytes, read_object

MEMORY = ".memory.json"


class RaceRound(Struct):
    """How one round of a race ended."""

    items: int
    scores: dict[str, float]  # by row: the target, on the items so far
    survivors: tuple[str, ...] = ()  # the rows that went on


class Round(Struct, frozen=True):
    """One round of a race's plan."""

    rows: int  # how many take part
    items: int  # how many of the target's items each has been scored on when it ends


class Memory(Struct):
    """What a later sweep or `compare` takes over from the sweeps of this folder."""

    target: tuple[str, ...] = ()
    guard: tuple[str, ...] = ()
    race: list[RaceRound] = []
    # A plan follows from measured times, so a resumed race would not make the same one again.
    race_plans: dict[str, list[Round]] = {}  # by the digest of the race's entrants, goals and share

    def has_dropped(self, row: str) -> bool:
        """Whether the latest race went on without this row."""
        last = max((number for number, ended in enumerate(self.race) if row in ended.scores), default=None)
        return last is not None and (row not in self.race[last].survivors or last < len(self.race) - 1)


def read_memory(results: Path) -> Memory:
    """Return the folder's memory, which is empty if it has none."""
    path = results / MEMORY
    if not path.is_file():
        return Memory()
    with library_errors(f"{path} is damaged", "delete it"):
        return msgspec.convert(read_object(path), Memory)


def write_memory(results: Path, memory: Memory) -> None:
    """Keys that this release does not know stay, since the migration of an earlier one's rows reads them."""
    path = results / MEMORY
    stored = read_object(path) if path.is_file() else {}
    replace_file(path, json_bytes(stored | msgspec.to_builtins(memory)))
