"""The `materialize` command."""

import gc
import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from peft_materialize.common.errors import Cancelled, MaterializeError, os_errors
from peft_materialize.common.findings import Refused, findings_as_json
from peft_materialize.common.options.parsers import parse_switch
from peft_materialize.common.options.recipe import OPTIONS
from peft_materialize.common.progress import INTERRUPTED

from .parser import CommandParser, Options
from .terminal import Terminal

# Each has a module in `commands`, which is imported only when it runs.
COMMANDS = {
    "verify": "re-hash a merged folder, and compare its logits with the live PEFT model",
    "run": "merge into the cache, and run a command on the result",
    "sweep": "run a command on each checkpoint of a training run",
    "compare": "say which checkpoint of a sweep to take",
    "ship": "merge that checkpoint, and publish it with its evidence",
    "serve": "start vLLM's server on a merge that is never written",
    "swap": "make that server hold another checkpoint",
    "cache": "list, remove and prune cached merges",
    "report": "write an HTML page for a merge or a sweep",
    "blend": "interpolate two models",
    "gguf": "export a model folder for llama.cpp",
    "ui": "serve the web page",
}


def _parse(arguments: list[str]) -> tuple[ModuleType, Options]:
    """Return the command's module, and the options that its flags and its recipe give."""
    place = next((index for index, word in enumerate(arguments) if word not in ("--json", "--quiet", "-q")), 0)
    name = arguments[place] if arguments else ""
    if name in COMMANDS:
        parser = CommandParser(f"materialize {name}", COMMANDS[name])
        arguments = arguments[:place] + arguments[place + 1 :]
    else:
        name = "merge"
        parser = CommandParser("materialize", "Merge a PEFT adapter into its base, and print the output's path.")
        others = (f"  {command:8}{purpose}" for command, purpose in COMMANDS.items())
        parser.epilog = "\n".join(["other commands (materialize COMMAND --help):", *others])
    command = importlib.import_module(f"{__package__}.commands.{name}")
    command.declare(parser)
    flags = parser.parse(arguments)
    if "config" not in flags:
        return command, flags
    from .recipe_file import with_recipe

    return command, with_recipe(flags, OPTIONS | parser.options)


def main(arguments: list[str]) -> int:
    """Run one command, and return its exit code. A refusal is printed, and with --json is the result."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    terminal = Terminal(quiet=False, as_json="--json" in own)
    try:
        with os_errors():
            command, options = _parse(arguments)
            terminal.quiet = parse_switch(options.pop("quiet", False), "--quiet")
            terminal.as_json = parse_switch(options.pop("json", False), "--json")
            return int(command.run(options, terminal))
    except KeyboardInterrupt:
        error: MaterializeError = Cancelled("interrupted")
    except MaterializeError as refusal:
        error = refusal
    terminal.close_bar()
    with suppress(OSError):  # a closed pipe
        terminal.say(f"error: {error}")
        if terminal.as_json and not terminal.has_result:
            findings = dict.fromkeys(terminal.findings)
            if isinstance(error, Refused):
                findings |= dict.fromkeys(error.findings)
            failure = {"ok": False, "error": error.message, "hint": error.hint, "exit_code": error.exit_code}
            print(json.dumps(failure | {"findings": findings_as_json(findings)}))
    return error.exit_code


def run() -> NoReturn:
    """Set up the process's signals and interpreter, run `main`, and exit."""
    received = [signal.SIGINT.value]

    def interrupt(number: int, _: object) -> None:
        """A scheduler's SIGTERM cleans up as Ctrl-C does."""
        received.append(number)
        INTERRUPTED.set()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)  # a script starts its background jobs with SIGINT ignored
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, interrupt)
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    # Threads that copy must get the interpreter back soon while another imports torch.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(100_000)  # imports and plans make many objects and no garbage
    code = main(sys.argv[1:])
    code = 128 + received[-1] if code == Cancelled.exit_code else code
    if "torch" in sys.modules and "ray" not in sys.modules:
        # Everything is on disk, and taking torch apart takes half a second.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
