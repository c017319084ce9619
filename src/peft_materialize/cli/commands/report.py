"""`report`: an HTML page."""

from ...options.parsers import parse_path
from ...reports.pages import write_report
from ...results.directions import Directions
from ..parser import CommandParser, Options, take
from ..terminal import Terminal


def declare(parser: CommandParser) -> None:
    parser.intermixed = True
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a merge, or the results of one or more sweeps")
    parser.add_argument("--output", metavar="FILE.html", required=True)
    parser.add_options(Directions)


def run(options: Options, terminal: Terminal) -> int:
    target, folders = parse_path(options["output"], "--output"), [parse_path(one, "DIR") for one in options["folders"]]
    write_report(folders, target, Directions(**take(Directions, options)))
    terminal.result(str(target), {"path": str(target)})
    return 0
