"""`compare`: which checkpoint to take."""

from dataclasses import dataclass
from typing import Any

from ...decide.compare import compare
from ...decide.verdict import Verdict
from ...errors import MaterializeError
from ...options.declaration import option
from ...options.parsers import Several, parse_path, parse_text
from ...results.digits import distinct_format
from ...results.directions import Directions
from ..parser import CommandParser, Options, take
from ..terminal import Terminal, columns, printable


@dataclass(frozen=True)
class WhatToCompare:
    metric: tuple[str, ...] = option((), Several(parse_text), "only this metric; repeat it for several", "NAME")


def declare(parser: CommandParser) -> None:
    parser.intermixed = True
    parser.add_argument("folders", metavar="RESULTS", nargs="+", help="a sweep's results")
    parser.add_recipe()
    parser.add_options(WhatToCompare)
    parser.add_options(Directions)


def _section(verdict: Verdict) -> str:
    show = distinct_format(row.value for row in verdict.rows.values())
    rows: list[list[Any]] = [["name", "value", "stderr", "n", ""]]
    for name, row in verdict.rows.items():
        stderr = None if row.stderr is None else float(f"{row.stderr:.2g}")
        rows.append([name, show(row.value), stderr, row.n, verdict.standing(name)])
    lines = [printable(f"{verdict.metric}: {verdict.sentence()}"), columns(rows)]
    return "\n".join([*lines, "Compared in pairs, on the same samples."] if verdict.paired else lines)


def run(options: Options, terminal: Terminal) -> int:
    folders = [parse_path(text, "RESULTS") for text in options["folders"]]
    wanted = WhatToCompare(**take(WhatToCompare, options)).metric
    comparison = compare(folders, Directions(**take(Directions, options)), wanted)
    if not comparison.verdicts:
        raise MaterializeError(
            f"no row of {', '.join(map(str, folders))} has a score",
            "have the command write metrics.json, samples.jsonl or lm-eval's results into {results}",
        )
    for record in (row.record for row in comparison.rows if row.record.status != "ok"):
        terminal.on_warning(f"{record.name} has no score: its status is {record.status}")
    for warning in comparison.warnings:
        terminal.on_warning(warning)
    verdicts = comparison.verdicts
    terminal.result(
        "\n\n".join(map(_section, verdicts.values())),
        {"metrics": {name: verdicts[name].as_json() for name in verdicts}},
    )
    return 0
