"""`sweep`: a command on each checkpoint of a run."""

import msgspec

from peft_materialize.cli.parser import CommandParser, Options
from peft_materialize.cli.terminal import Terminal, columns
from peft_materialize.common.findings import Policy
from peft_materialize.common.options.declaration import declared
from peft_materialize.common.options.recipe import HowToRun, WhatToCheck, WhatToMerge, WhereToWrite
from peft_materialize.evaluate.decide.goals import WhatToPick
from peft_materialize.evaluate.recap import SweepPlan
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.results.rows import read_rows
from peft_materialize.evaluate.results.table import readable, table
from peft_materialize.evaluate.settings import NOT_SWEPT, WhatToSweep, make_sweep
from peft_materialize.evaluate.sweep import run_sweep


def declare(parser: CommandParser) -> None:
    parser.usage = "materialize sweep --base B --checkpoints DIR --results DIR -- COMMAND... {model} {name} {results}"
    parser.takes_command = True
    parser.add_recipe()
    for group in (WhatToSweep, WhatToPick, Directions, WhatToMerge, WhatToCheck, HowToRun):
        parser.add_options(group, without=NOT_SWEPT)
    parser.add_options(WhereToWrite, "dry_run")
    parser.options["evaluations"] = declared(WhatToSweep)["evaluations"]  # only a recipe can give them
    parser.epilog = "--adapter is a fixed first stage, applied at scale 1 before each checkpoint and to the base's row."


def _show_plan(plan: SweepPlan, terminal: Terminal) -> int:
    for row in plan.rows:
        name = f"{row.name}/{row.evaluation}" if row.evaluation else row.name
        terminal.on_note(f"{name}: would run, since {row.reason}" if row.would_run else f"{name}: done earlier")
    terminal.result("\n".join(plan.checkpoints), msgspec.to_builtins(plan))
    return 0


def run(options: Options, terminal: Terminal) -> int:
    command = options.pop("command")
    sweep = make_sweep(options, command)
    try:
        result = run_sweep(sweep, terminal)
    except KeyboardInterrupt:
        if rows := msgspec.to_builtins([row.joined() for row in read_rows(sweep.results, Policy(), samples=False)]):
            terminal.result(columns(readable(table(rows))), {"results": str(sweep.results), "checkpoints": rows})
        raise
    if result.plan:
        return _show_plan(result.plan, terminal)
    data = result.as_json()
    terminal.result(columns(readable(table(data["checkpoints"]))), data)
    for sentence in result.sentences():
        terminal.on_note(sentence)
    result.check(sweep.recipe.policy)
    terminal.on_note(f"results are in {sweep.results}")
    if result.next_step:
        terminal.on_note(f"next: {result.next_step}")
    return 0
