"""`sweep`: a command on each checkpoint of a run."""

import dataclasses
from typing import Any

import msgspec

from ...decide.compare import compare
from ...errors import MaterializeError
from ...options.declaration import parse_options
from ...options.recipe import OPTIONS, HowToRun, WhatToCheck, WhatToMerge, WhereToWrite, make_recipe
from ...results.directions import Directions
from ...results.records import read_records
from ...results.table import readable, table
from ...sweeping.settings import Sweep, WhatToSweep
from ...sweeping.sweep import plan_sweep, run_sweep
from ..parser import CommandParser, Options, take
from ..terminal import Terminal, columns
from .merge import refuse_destination

_VERDICTS_SHOWN = 8
_NOT_SWEPT = ("model", "combine", "density")


def declare(parser: CommandParser) -> None:
    parser.usage = "materialize sweep --base B --checkpoints DIR --results DIR -- COMMAND... {model} {name} {results}"
    parser.takes_command = True
    parser.add_recipe()
    for group in (WhatToSweep, Directions, WhatToMerge, WhatToCheck, HowToRun):
        parser.add_options(group, without=_NOT_SWEPT)
    parser.add_options(WhereToWrite, "dry_run")
    parser.epilog = "--adapter is a fixed first stage, applied at scale 1 before each checkpoint and to the base's row."


def _sweep(options: Options) -> Sweep:
    own, directions = take(WhatToSweep, options), Directions(**take(Directions, options))
    if absent := [name for name in ("checkpoints", "results") if not own.get(name)]:
        raise MaterializeError(f"sweep needs --{absent[0]}", "see materialize sweep --help")
    if found := [name for name in _NOT_SWEPT if name in options]:
        raise MaterializeError(f"a sweep's recipe takes no {found[0]}", "remove that line")
    if "scales" in own and "scale" in options:
        raise MaterializeError("--scale and --scales both set the checkpoints' scale", "give one of them")
    refuse_destination(options, "sweep")
    command, stages = tuple(options.pop("command")), parse_options(OPTIONS, {"adapter": options.get("adapter")})
    recipe = make_recipe(options | {"adapter": "each checkpoint"})
    recipe = dataclasses.replace(recipe, adapter=stages.get("adapter", ()))
    return Sweep(**own, recipe=recipe, command=command, directions=directions)


def _show(sweep: Sweep, terminal: Terminal, notes: list[str], **more: Any) -> None:
    records = read_records(sweep.results)
    data = {"results": str(sweep.results), "checkpoints": msgspec.to_builtins(records), **more}
    if records or notes:
        terminal.result(columns(readable(table(records))), data)
    for note in notes:
        terminal.on_note(note)


def run(options: Options, terminal: Terminal) -> int:
    sweep = _sweep(options)
    if sweep.recipe.dry_run:
        chosen = [str(one.path) for one in plan_sweep(sweep, terminal)]
        terminal.result("\n".join(chosen), {"checkpoints": chosen})
        return 0
    try:
        outcomes = run_sweep(sweep, terminal)
    except KeyboardInterrupt:
        _show(sweep, terminal, [])
        raise
    verdicts = {}
    if read_records(sweep.results):
        comparison = compare([sweep.results], sweep.directions)
        verdicts = comparison.verdicts
        for warning in comparison.warnings:
            terminal.on_warning(warning)
    notes = [f"{name}: {verdict.sentence()}" for name, verdict in verdicts.items()]
    if len(notes) > _VERDICTS_SHOWN:
        notes[_VERDICTS_SHOWN:] = [f"for all {len(notes)} metrics, run: materialize compare {sweep.results}"]
    failed = [record.name for record in outcomes if record.status not in ("ok", "skipped")]
    notes.append(
        f"{len(failed)} of {len(outcomes)} failed: {', '.join(failed)}" if failed else f"results are in {sweep.results}"
    )
    _show(sweep, terminal, notes, metrics={name: verdict.as_json() for name, verdict in verdicts.items()})
    return 1 if failed else 0
