"""Starting the user's command. No shell is involved, so a path stays one argument."""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.processes.process_tree import ProcessTree

from .shell import PLACEHOLDER, fill_script, script_places


def check_command(command: Sequence[str], here: bool = True) -> None:
    """Before any merging. `here` is False if other machines will run it."""
    if not command:
        raise MaterializeError("no command was given", "put it after --, as in: -- vllm serve {model}")
    named_later = PLACEHOLDER.search(command[0].partition(" ")[0])
    if here and not named_later and not shutil.which(command[0]):
        raise MaterializeError(
            f"{command[0]}: command not found, or not executable",
            "give the program and its arguments as separate words; no shell is involved",
        )


def unfilled(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """The placeholders that reach the command as they are."""
    return sorted({match[0] for word in command for match in PLACEHOLDER.finditer(word) if match[1] not in values})


def filled_in(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Return the command with each of `values` in the place of its placeholder."""
    scripts = script_places(command)
    return [
        fill_script(word, values)
        if place in scripts
        else PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word)
        for place, word in enumerate(command)
    ]


def environment(values: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that hold the placeholders' values."""
    return {f"MATERIALIZE_{name.upper()}": value for name, value in values.items()}


def start(command: Sequence[str], values: Mapping[str, str], env: Mapping[str, str], **options: Any) -> ProcessTree:
    """Each of `values` replaces its placeholder in the command, and is exported as $MATERIALIZE_<NAME>."""
    return ProcessTree(filled_in(command, values), env={**os.environ, **environment(values), **env}, **options)
