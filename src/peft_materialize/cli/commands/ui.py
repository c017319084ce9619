"""`materialize ui`, which serves the web page."""

from peft_materialize.cli.parser import CommandParser, Options
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.options.parsers import parse_count
from peft_materialize.web.server import serve


def declare(parser: CommandParser) -> None:
    """Add the command's flags."""
    parser.add_argument("--host", default="127.0.0.1", help="any address but loopback implies --hub-only")
    parser.add_argument("--port", default="7860")
    parser.add_argument("--hub-only", action="store_true", help="take no local path, and use only each visitor's token")


def run(options: Options, terminal: Terminal) -> int:
    """Serve the page until Ctrl-C. Its URL is the command's result, and is printed at once."""

    def announce(url: str, note: str) -> None:
        terminal.result(url, {"url": url}, note)

    port = parse_count(options["port"], "--port")
    serve(options["host"], port, options.get("hub_only", False), announce)
    return 0
