"""An evaluation's command and settings: all that its scores depend on, apart from the model and the files."""

import difflib
import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile, sha256_of

from .named_paths import with_real_paths

_LONGEST_QUOTE = 60
_HEADER_BYTES = 64  # a compiled program has a zero among them


class Task(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an evaluation runs, and how."""

    command: tuple[str, ...]  # for a function, its name
    real_command: tuple[str, ...] = ()  # the same, with one spelling for each path
    is_function: bool = False
    directory: str = ""  # where the command runs. Empty if that is unknown
    vllm_args: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()  # the keys of --depends
    function_files: tuple[str, ...] = ()  # the paths that a function's code and data may name
    ignored: tuple[str, ...] = ()  # the keys of --ignore-changes
    models: tuple[str, ...] = ()  # the folders of the base and the first stages, which are no inputs
    runs: tuple[str, ...] = ()  # the folders that hold the checkpoints, which are none either
    script: str | None = None  # the path of the program, if it is a script. It is read like any other input
    binary: str | None = None  # the digest of the program, if it is compiled. That may differ between machines
    variables: dict[str, str] = {}  # the digests of a function's code and data, when the sweep started


def command_task(command: Sequence[str]) -> Task:
    """Describe a command as it would run now, in the current folder."""
    directory = os.path.realpath(Path.cwd())
    script = binary = None
    program = shutil.which(command[0]) if command else None
    with suppress(OSError, MaterializeError):  # it may be executable, and not readable
        if program:
            file = LocalFile(Path(program))
            if b"\0" not in file.read(0, min(_HEADER_BYTES, file.size)):
                script = os.path.realpath(program)
            else:
                file.recall_digest()
                binary = sha256_of(file)
    return Task(
        command=tuple(command),
        real_command=with_real_paths(command, directory),
        directory=directory,
        script=script,
        binary=binary,
    )


def has_same_command(old: Task, new: Task) -> bool:
    """Whether each word is the same, or names the same paths."""
    if len(old.command) != len(new.command):
        return False
    words = zip(old.command, new.command, old.real_command or old.command, new.real_command or new.command, strict=True)
    return all(before == after or real_before == real_after for before, after, real_before, real_after in words)


def _quoted(words: Sequence[str]) -> str:
    text = shlex.join(words)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}…"


def changed_words(old: Sequence[str], new: Sequence[str]) -> str:
    """Name the first words that differ, as in "--batch_size 64 is now --batch_size 32"."""
    # A script for `sh -c` is one argument, so its own words are compared.
    before = " ".join(old).split()
    after = " ".join(new).split()
    edits = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    for kind, old_start, old_end, new_start, new_end in edits:
        if kind == "equal":
            continue
        removed, added = before[old_start:old_end], after[new_start:new_end]
        if not added:
            return f"{_quoted(removed)} is gone"
        if not removed:
            return f"{_quoted(added)} is new"
        previous = before[old_start - 1] if old_start else ""
        flag = [previous] if previous.startswith("-") and not removed[0].startswith("-") else []
        return f"{_quoted(flag + removed)} is now {_quoted(flag + added)}"
    return "its spaces or quotes differ"


def settings_change(old: Task, new: Task) -> str | None:
    """Say how the command, its program or the server's flags differ. None if they do not."""
    if not has_same_command(old, new):
        return f"the command has changed: {changed_words(old.command, new.command)}"
    if old.vllm_args != new.vllm_args:
        return f"--vllm-args has changed: {changed_words(old.vllm_args, new.vllm_args)}"
    if old.binary and new.binary and old.binary != new.binary:
        return f"the program {new.command[0]} has changed"
    return None
