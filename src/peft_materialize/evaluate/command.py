"""Starting the user's command. No shell is involved, so a path stays one argument."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import MaterializeError

_PLACEHOLDER = re.compile(r"\{(model|name|results)\}")
_PR_SET_PDEATHSIG = 1


def check_command(command: Sequence[str], here: bool = True) -> None:
    """Before any merging. `here` is False if other machines will run it."""
    if not command:
        raise MaterializeError("no command was given", "put it after --, as in: -- vllm serve {model}")
    named_later = _PLACEHOLDER.search(command[0].partition(" ")[0])
    if here and not named_later and not shutil.which(command[0]):
        raise MaterializeError(
            f"{command[0]}: command not found, or not executable",
            "give the program and its arguments as separate words; no shell is involved",
        )


def start(
    command: Sequence[str], values: Mapping[str, str], env: Mapping[str, str], **options: Any
) -> "subprocess.Popen[bytes]":
    """The calling thread must wait for the process: on Linux, it is ended when that thread dies.

    Otherwise it would outlive a killed holder, and go on using a model that is no longer leased.
    """
    arguments = [_PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word) for word in command]
    exported = {f"MATERIALIZE_{name.upper()}": value for name, value in values.items()}
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
    return subprocess.Popen(arguments, env={**os.environ, **exported, **env}, **options)


def exit_code(status: int) -> int:
    """As a shell reports it."""
    return status if status >= 0 else 128 - status
