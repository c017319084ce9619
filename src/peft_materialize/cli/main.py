"""The `materialize` command."""

import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

from ..errors import Cancelled, MaterializeError, os_errors
from ..options.recipe import parse_options, parse_path, parse_switch
from . import merge_commands, other_commands
from .flags import SWEEP_OPTIONS, parse
from .terminal import Terminal

_HANDLERS = {
    None: merge_commands.merge,
    "run": merge_commands.run,
    "sweep": merge_commands.sweep,
    "verify": other_commands.verify,
    "cache": other_commands.cache,
    "report": other_commands.report,
    "blend": other_commands.blend,
    "gguf": other_commands.gguf,
    "ui": other_commands.ui,
}


def _with_recipe(command: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    if "config" not in flags:
        return flags
    from .recipe_file import read_recipe

    path = parse_path(flags.pop("config"), "--config")
    recipe = read_recipe(path)
    own = {"json", "quiet", *{"sweep": SWEEP_OPTIONS, "run": ("rm",)}.get(command or "", ())}
    if flags.keys() & {"output", "push_to"}:  # the command line's destination replaces the recipe's
        recipe = {name: value for name, value in recipe.items() if name not in ("output", "push_to")}
    try:
        parse_options({name: value for name, value in recipe.items() if name not in own and name not in flags})
    except MaterializeError as error:
        raise MaterializeError(f"{path}: {error.message}", error.hint) from error
    return recipe | flags


def main(arguments: list[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    terminal = Terminal(quiet=False, as_json="--json" in own)
    try:
        with os_errors():
            command, flags = parse(arguments)
            options = _with_recipe(command, flags)
            terminal.quiet = parse_switch(options.pop("quiet", False), "--quiet")
            terminal.as_json = parse_switch(options.pop("json", False), "--json")
            return _HANDLERS[command](options, terminal)
    except KeyboardInterrupt:
        error: MaterializeError = Cancelled("interrupted")
    except MaterializeError as refusal:
        error = refusal
    terminal.close_bar()
    with suppress(OSError):  # a closed pipe
        terminal.say(f"error: {error}")
        if terminal.as_json and not terminal.has_result:
            print(json.dumps({"ok": False, "error": error.message, "hint": error.hint, "exit_code": error.exit_code}))
    return error.exit_code


def run() -> NoReturn:
    received = [signal.SIGINT.value]

    def interrupt(number: int, _: object) -> None:
        """A scheduler's SIGTERM cleans up as Ctrl-C does."""
        received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)  # a script starts its background jobs with SIGINT ignored
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, interrupt)
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    # Threads that copy must get the interpreter back soon while another imports torch.
    sys.setswitchinterval(0.0005)
    code = main(sys.argv[1:])
    code = 128 + received[-1] if code == Cancelled.exit_code else code
    if "torch" in sys.modules and "ray" not in sys.modules:
        # Everything is on disk, and taking torch apart takes half a second.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
