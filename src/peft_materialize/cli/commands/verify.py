"""`verify`: is a folder what its manifest says, and what was trained?"""

from peft_materialize.cli.parser import CommandParser, Options
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.units import counted
from peft_materialize.merge.checks.verification import describe_logits
from peft_materialize.merge.checks.verify import verify_folder
from peft_materialize.merge.manifest import LogitReport


def declare(parser: CommandParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--logits", action="store_true", help="also run it beside the live PEFT model and the base")
    parser.add_argument("--url", help="also compare the vLLM server there with the trained model; ends in /v1")
    parser.add_argument("--base", "--base-model", help="the base, if it has moved")
    parser.add_argument("--adapter", action="append", help="each adapter, if they have moved")
    parser.add_options(Recipe, "prompts", "tolerance", "strict", "accept", "trust_remote_code", "workers")


def run(options: Options, terminal: Terminal) -> int:
    folder = parse_path(options.pop("folder"), "DIR")
    logits = options.pop("logits", False)
    if "url" in options:
        from peft_materialize.serve.verification import verify_server  # it imports torch

        found = verify_server(folder, options.pop("url"), logits, options, terminal)
    else:
        found = verify_folder(folder, logits, options, terminal)
    files = len(found.manifest["files"])
    text = f"ok: {counted(files, 'file')} match the manifest"
    for subject, figures in (("", found.logits), ("the server's ", found.server)):
        if figures:
            report = LogitReport(**figures)
            text += f"\n{'ok' if report.conclusive else 'inconclusive'}: {subject}{describe_logits(report)}"
    data = {"ok": True, "path": str(folder), "files": files, "logits": found.logits}
    if found.server:
        data["server"] = found.server
    terminal.result(text, data)
    return 0
