"""Recognising lm-eval and Inspect in a command, and finding the Python that they are installed in."""

import importlib.metadata
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

LM_EVAL = "lm-eval"
INSPECT = "Inspect"
_MODULES = {"lm_eval": LM_EVAL, "inspect_ai": INSPECT}
_PACKAGES = {LM_EVAL: "lm_eval", INSPECT: "inspect_ai"}
_SUBCOMMAND = re.compile(
    r"(?<![\w-])(inspect|inspect_ai)\s+eval(-set)?(?![\w./-])|(?<![\w-])(lm[-_]eval)\s+run(?![\w./-])"
)
_PYTHON = re.compile(r"python[\d.]*")
# pip starts a launcher with its Python's path. If that is long or has a space, it goes through the shell.
_SHEBANG = re.compile(r"""#!(?:/bin/sh\n'''exec' ["']?(?P<quoted>[^\n"']+?)["']? "\$0"|(?P<plain>/\S+)\n)""")
_LAUNCHER_IMPORT = re.compile(r"^from (lm_eval|inspect_ai)\.[\w.]+ import \w+$", re.MULTILINE)
_LAUNCHER_BYTES = 1024


@dataclass(frozen=True)
class HarnessCall:
    """A command that starts a harness directly, as `lm_eval ...` or `python -m lm_eval ...` does."""

    harness: str
    python: str
    launcher: str | None  # the script that pip wrote. None for `python -m`
    first_argument: int  # the place in the command of the harness's first own word

    @property
    def module(self) -> str:
        return _PACKAGES[self.harness]


def harness_in(words: Sequence[str]) -> str | None:
    """Return the harness that these words run. It may follow another program, as in `uv run lm_eval`."""
    for place, word in enumerate(words):
        name = word.rpartition("/")[2]
        previous = words[place - 1] if place else ""
        is_flag_value = previous.startswith("--") and previous != "--"
        if re.fullmatch(r"lm[-_]eval", name) and not is_flag_value and (previous == "-m" or not Path(word).is_dir()):
            return LM_EVAL
        if name in ("inspect", "inspect_ai") and list(words[place + 1 : place + 2]) in (["eval"], ["eval-set"]):
            return INSPECT
    return None


def without_subcommands(text: str) -> str:
    """Drop words such as the `eval` of `inspect eval`, which name no folder."""
    return _SUBCOMMAND.sub(lambda match: match[1] or match[3], text)


def direct_call(command: Sequence[str]) -> HarnessCall | None:
    """None unless the command's program is the harness's own launcher, or a Python that is given its module."""
    program = shutil.which(command[0]) if command and harness_in(command) else None
    if not program:
        return None
    program = os.path.abspath(program)  # noqa: PTH100 (a link to a Python is another environment)
    start = ""
    with suppress(OSError), Path(program).open("rb") as file:
        start = file.read(_LAUNCHER_BYTES).decode(errors="replace")
    if _PYTHON.fullmatch(Path(program).name) and not start.startswith("#!"):
        is_module = len(command) > 2 and command[1] == "-m" and command[2] in _MODULES
        return HarnessCall(_MODULES[command[2]], program, None, 3) if is_module else None
    shebang = _SHEBANG.match(start)
    imported = _LAUNCHER_IMPORT.search(start)
    if not shebang or not imported or len(start) == _LAUNCHER_BYTES:
        return None
    python = shebang["quoted"] or shebang["plain"]
    return HarnessCall(_MODULES[imported[1]], python, program, 1) if _PYTHON.fullmatch(Path(python).name) else None


def installed_versions(command: Sequence[str]) -> dict[str, str]:
    """Return the harness's version, without starting it. Empty if that cannot be told."""
    call = direct_call(command)
    if not call:
        return {}
    folders = sorted(map(str, Path(call.python).parent.parent.glob("lib/python*/*-packages")))
    for package in importlib.metadata.distributions(name=call.module, path=folders):
        return {call.harness: package.version}
    return {}
