"""`serve`: vLLM's server on a merge that is never written."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import parse_text
from peft_materialize.common.options.recipe import HowToRun, WhatToCheck, WhatToMerge
from peft_materialize.serve.merges import open_for_serving, refuse_options_without_merge
from peft_materialize.serve.vllm.launcher.dry_run import check_before_start
from peft_materialize.serve.vllm.launcher.installation import check_vllm
from peft_materialize.serve.vllm.launcher.server import Launch, Server, free_port
from peft_materialize.serve.vllm.settings import ServerSettings


def parse_port(value: Any, flag: str) -> int:
    """Parse a TCP port, or 0."""
    if not re.fullmatch(r"[0-9]{1,5}", str(value)) or int(value) > 65535:
        raise MaterializeError(f"{flag}: {value!r} is not valid", "give a number up to 65535, or 0 for any free port")
    return int(value)


@dataclass(frozen=True)
class WhereToListen:
    """The flags for the server's address."""

    host: str = option("127.0.0.1", parse_text, "default: 127.0.0.1, which only this machine can reach", "H")
    port: int = option(8000, parse_port, "default: 8000; 0 takes any free one", "N")


def declare(parser: CommandParser) -> None:
    """Declare the command's flags."""
    parser.usage = "materialize serve --base BASE [--adapter A] [--allow-adapters DIR] [flags] [-- VLLM ARGS]"
    parser.takes_command = True
    parser.add_recipe()
    for group in (WhereToListen, ServerSettings, WhatToMerge, WhatToCheck, HowToRun):
        parser.add_options(group)


def run(options: Options, terminal: Terminal) -> int:
    """Check the merge, start vLLM on it, print its URL, and wait until it is stopped."""
    where = WhereToListen(**take(WhereToListen, options))
    settings = ServerSettings(**take(ServerSettings, options))
    launch = Launch(options.pop("command"), where.host, where.port, settings.allow_adapters)
    refuse_options_without_merge(options)
    check_vllm()
    free_port(launch.host, launch.port)  # refused now, and not after the merge
    operation = open_for_serving(options, terminal, may_verify=True)
    result = check_before_start(operation, launch.facts)
    server = Server(operation, launch, sys.stderr)
    try:
        terminal.close_bar()
        server.wait_until_ready("above", terminal)
        url = server.client.url
        served = server.client.status().served
        terminal.report(served.findings)
        names = {"url": url, "name": server.name, "merge_name": served.name}
        inputs = {"key": served.key, "base": result.base, "adapters": result.adapters}
        terminal.result(url, names | inputs, f"serving {server.name}")
        code = server.wait(terminal)
    finally:
        server.stop()
    raise EnvironmentFailure(f"vLLM has stopped (exit code {code})", "its last messages are above")
