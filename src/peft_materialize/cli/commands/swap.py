"""`swap`: make a running server hold another checkpoint."""

import time
from dataclasses import dataclass

import msgspec

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.declaration import option, switch
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.serve.client import Client, parse_url
from peft_materialize.serve.confinement import IN_SWAP, read_request, request_for


@dataclass(frozen=True)
class WhereToSwap:
    """The flags of `swap` that are no merge flags."""

    url: str | None = option(None, parse_url, "of a server that materialize serve started, ending in /v1", "URL")
    to_base: bool = switch("serve the base again")


def declare(parser: CommandParser) -> None:
    """Declare the command's flags."""
    parser.usage = "materialize swap --url URL (--adapter A | --model M | --to-base) [flags]"
    parser.add_recipe()
    parser.add_options(WhereToSwap)
    parser.add_options(Recipe, *IN_SWAP)


def run(options: Options, terminal: Terminal) -> int:
    """Ask the server to swap, and print the new merge's key."""
    began = time.monotonic()
    own = WhereToSwap(**take(WhereToSwap, options))
    if own.url is None:
        raise MaterializeError("swap needs --url", "give the one that materialize serve printed")
    request = request_for(read_request(options | {"to_base": own.to_base}))
    terminal.on_stage("swapping", 0)
    served = Client(own.url).swap(request).served
    terminal.report(served.findings)
    kept = "" if served.delta_kept is None else f", delta_kept {served.delta_kept:.3g}"
    terminal.result(
        served.key, msgspec.to_builtins(served), f"serving {served.label}{kept} ({time.monotonic() - began:.1f} s)"
    )
    return 0
