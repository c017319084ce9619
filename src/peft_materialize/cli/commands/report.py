"""`report`: an HTML page."""

from ...options.parsers import parse_path
from ...report.pages import write_report
from ..parser import CommandParser, Options
from ..terminal import Terminal


def declare(parser: CommandParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a merge, or a sweep's results")
    parser.add_argument("--output", metavar="FILE.html", required=True)


def run(options: Options, terminal: Terminal) -> int:

    target = parse_path(options["output"], "--output")
    write_report(parse_path(options["folder"], "DIR"), target)
    terminal.result(str(target), {"path": str(target)})
    return 0
