"""The main command: merge adapters into a base."""

import itertools
import time
from typing import Any

from peft_materialize.cli.parser import CommandParser, Options
from peft_materialize.cli.terminal import Terminal, columns
from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.recipe import HowToRun, WhatToCheck, WhatToMerge, WhereToWrite, make_recipe
from peft_materialize.common.units import format_size
from peft_materialize.evaluate.reports.words import summary
from peft_materialize.merge.pipeline import Result, run_recipe


def declare(parser: CommandParser) -> None:
    parser.usage = "materialize --base BASE --adapter ADAPTER [--output DIR] [flags]"
    parser.add_recipe()
    for group in (WhatToMerge, WhereToWrite, WhatToCheck, HowToRun):
        parser.add_options(group)


def result_as_json(result: Result) -> dict[str, Any]:
    """Return what --json prints for a merge."""
    data = {
        "path": str(result.path) if result.path else None,
        "cached": result.cached,
        "base": result.base,
        "adapters": result.adapters,
        "manifest": result.manifest,
    }
    optional = {"url": result.url, "visibility": result.visibility, "plan": result.plan}
    return data | {name: value for name, value in optional.items() if value}


def run(options: Options, terminal: Terminal) -> int:
    began = time.monotonic()
    result = run_recipe(make_recipe(options), terminal)
    text = _plan_as_text(result.plan) if result.plan else result.url or str(result.path)
    terminal.result(text, result_as_json(result), summary(result, time.monotonic() - began))
    return 0


def _plan_as_text(plan: dict[str, Any]) -> str:
    """Return the tables of a dry run: the tensors, the output's files, and the role of each checkpoint's files."""
    tensors = [
        [name, tensor["dtype"], tensor["shape"], "merge" if tensor["merged"] else "copy"]
        for name, tensor in plan["tensors"].items()
    ]
    shards = [[name, format_size(size)] for name, size in plan["shards"].items()]
    tables = [columns(tensors), columns(shards + [[name, ""] for name in plan["side_files"]])]
    for checkpoint, files in itertools.groupby(plan["files"], key=lambda file: file["checkpoint"]):
        rows = [[f"  {file['name']}", file["role"], file["reason"]] for file in files]
        tables.append(f"{checkpoint}\n{columns(rows)}")
    return "\n\n".join(tables)


def refuse_destination(options: Options, command: str) -> None:
    """Refuse a recipe that names an output, for a command that merges into the cache."""
    for name in ("output", "push_to"):
        if options.get(name):
            raise MaterializeError(f"{command} merges into the cache, and the recipe sets {name}", "remove that line")
