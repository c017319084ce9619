"""`report`: an HTML page."""

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.findings import findings_as_json
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.recipe import WhatToCheck
from peft_materialize.evaluate.decide.compare import WhatToCompare
from peft_materialize.evaluate.reports.pages import write_report
from peft_materialize.evaluate.results.directions import Directions


def declare(parser: CommandParser) -> None:
    """Add the command's flags."""
    parser.intermixed = True
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a merge, or the results of one or more sweeps")
    parser.add_argument("--output", metavar="FILE.html", required=True)
    parser.add_options(WhatToCompare)
    parser.add_options(Directions)
    parser.add_options(WhatToCheck, "strict", "accept")


def run(options: Options, terminal: Terminal) -> int:
    """Write the page, and print its path."""
    target = parse_path(options["output"], "--output")
    folders = [parse_path(text, "DIR") for text in options["folders"]]
    wanted = WhatToCompare(**take(WhatToCompare, options))
    policy = WhatToCheck(**take(WhatToCheck, options)).policy
    findings = write_report(folders, target, Directions(**take(Directions, options)), wanted, policy)
    terminal.result(str(target), {"path": str(target), "findings": findings_as_json(findings)})
    policy.enforce(findings)
    return 0
