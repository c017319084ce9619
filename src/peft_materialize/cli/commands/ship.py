"""`ship`: the pick as a model folder, with its evidence."""

from peft_materialize.cli.parser import CommandParser, Options
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.findings import findings_as_json
from peft_materialize.common.options.recipe import HowToRun, WhatToCheck, WhatToMerge, WhereToWrite
from peft_materialize.common.units import format_size
from peft_materialize.evaluate.decide.goals import WhatToPick
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.settings import WhatToSweep
from peft_materialize.evaluate.ship.flow import run_ship
from peft_materialize.evaluate.ship.settings import HOW_TO_EVALUATE, SHIP_OPTIONS, WhatToShip, make_shipment


def declare(parser: CommandParser) -> None:
    """Add the command's flags."""
    parser.usage = "materialize ship RESULTS... --output DIR [--quantize fp8 | --convert COMMAND] [-- EVALUATION...]"
    parser.intermixed = True
    parser.takes_command = True
    parser.add_argument("folders", metavar="RESULTS", nargs="+", help="a sweep's results")
    parser.add_recipe()
    for group in (WhatToShip, WhereToWrite, WhatToPick, Directions, HowToRun):
        parser.add_options(group, without=["dry_run"])
    parser.add_options(WhatToMerge, "base")
    parser.add_options(WhatToCheck, "strict", "accept", "verify", "tolerance", "prompts", "rehash")
    parser.add_options(WhatToSweep, *HOW_TO_EVALUATE)
    parser.options |= SHIP_OPTIONS  # so that the sweep's own recipe can be given
    parser.epilog = "A smaller model is scored with the evaluations of --config, or with the command after --."


def run(options: Options, terminal: Terminal) -> int:
    """Ship the pick, and print where it is."""
    folders = options.pop("folders")
    command = options.pop("command")
    shipped = run_ship(make_shipment(folders, options, command), terminal)
    size = format_size(sum(file["size"] for file in shipped.manifest["files"].values()))
    summary = f"{'already shipped' if shipped.cached else 'shipped'} {shipped.name}: {size}, with its card"
    if shipped.visibility:
        summary += f", in a {shipped.visibility} repo"
    data = vars(shipped) | {"path": shipped.path and str(shipped.path), "findings": findings_as_json(shipped.findings)}
    terminal.result(shipped.url or str(shipped.path), data, summary)
    return 0
