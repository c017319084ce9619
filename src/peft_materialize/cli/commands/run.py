"""`run`: a command on one merge."""

import sys
import time
from dataclasses import dataclass

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.declaration import switch
from peft_materialize.common.options.recipe import HowToRun, WhatToCheck, WhatToMerge, make_recipe
from peft_materialize.evaluate.attempts.evaluators.command import check_command
from peft_materialize.evaluate.reports.words import summary
from peft_materialize.evaluate.run import run_command
from peft_materialize.merge.cache.entries import remove_entry
from peft_materialize.merge.pipeline import held_in_cache, open_merge

from .merge import refuse_destination, result_as_json


@dataclass(frozen=True)
class Afterwards:
    rm: bool = switch("free the cache entry once the command succeeds")


def declare(parser: CommandParser) -> None:
    parser.usage, parser.takes_command = "materialize run [flags] -- COMMAND... {model}", True
    parser.add_recipe()
    for group in (WhatToMerge, WhatToCheck, HowToRun, Afterwards):
        parser.add_options(group)


def run(options: Options, terminal: Terminal) -> int:
    began = time.monotonic()
    command = options.pop("command")
    remove = Afterwards(**take(Afterwards, options)).rm
    check_command(command)
    refuse_destination(options, "run")
    if options.get("dry_run"):
        raise MaterializeError("run has no dry run, and the recipe sets dry-run", "remove that line")
    with held_in_cache(open_merge(make_recipe(options), terminal)) as result:
        terminal.close_bar()
        terminal.on_note(summary(result, time.monotonic() - began))
        code = run_command(command, str(result.path), sys.stderr if terminal.as_json else None)
    removed = remove and code == 0 and remove_entry(result.manifest["key"])
    if remove and code == 0 and not removed:
        terminal.on_note(f"{result.path} stays, as another process is using it")
    terminal.result(None, result_as_json(result) | {"exit_code": code, "removed": removed})
    return code
