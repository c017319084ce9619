"""`sweep`: a command on each checkpoint of a run."""

import msgspec

from ...errors import MaterializeError
from ...evaluate.records import read_records, table
from ...evaluate.sweep import Sweep, WhatToSweep, plan_sweep, run_sweep
from ...options.recipe import HowToRun, WhatToCheck, WhatToMerge, WhereToWrite, make_recipe
from ..parser import CommandParser, Options, take
from ..terminal import Terminal, columns
from .merge import refuse_destination


def declare(parser: CommandParser) -> None:
    parser.usage = "materialize sweep --base B --checkpoints DIR --results DIR -- COMMAND... {model} {name} {results}"
    parser.takes_command = True
    parser.add_recipe()
    for group in (WhatToSweep, WhatToMerge, WhatToCheck, HowToRun):
        parser.add_options(group, without=["adapter"])
    parser.add_options(WhereToWrite, "dry_run")


def run(options: Options, terminal: Terminal) -> int:
    own, command = take(WhatToSweep, options), tuple(options.pop("command"))
    if absent := [name for name in ("checkpoints", "results") if name not in own]:
        raise MaterializeError(f"sweep needs --{absent[0]}", "see materialize sweep --help")
    if "adapter" in options:
        raise MaterializeError("a sweep's recipe takes no adapter", "remove that line")
    refuse_destination(options, "sweep")
    plan = Sweep(**own, recipe=make_recipe(options | {"adapter": "each checkpoint"}), command=command)
    if plan.recipe.dry_run:
        chosen = [str(one.path) for one in plan_sweep(plan, terminal)]
        terminal.result("\n".join(chosen), {"checkpoints": chosen})
        return 0

    def show(text: str | None) -> None:
        if (records := read_records(plan.results)) or text:
            terminal.result(
                columns(table(records)),
                {"results": str(plan.results), "checkpoints": msgspec.to_builtins(records)},
                text,
            )

    try:
        outcomes = run_sweep(plan, terminal)
    except KeyboardInterrupt:
        show(None)
        raise
    failed = [record.name for record in outcomes if record.status not in ("ok", "skipped")]
    show(
        f"{len(failed)} of {len(outcomes)} failed: {', '.join(failed)}" if failed else f"results are in {plan.results}"
    )
    return 1 if failed else 0
