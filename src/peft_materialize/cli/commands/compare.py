"""`compare`: which checkpoint to take."""

from dataclasses import dataclass
from typing import Any

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal, columns, printable
from peft_materialize.common.options.declaration import switch
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.recipe import WhatToCheck
from peft_materialize.evaluate.decide.compare import WhatToCompare, compare_folders
from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.decide.verdict import Verdict
from peft_materialize.evaluate.results.directions import Directions

_SECTIONS = 4  # with more metrics than this, each gets one line


@dataclass(frozen=True)
class WhatToPrint:
    """The options that change only what is printed."""

    pick: bool = switch("print only the picked checkpoint's path; exit 1 unless it is shown to beat the base")


def declare(parser: CommandParser) -> None:
    """Add the command's flags."""
    parser.intermixed = True
    parser.add_argument("folders", metavar="RESULTS", nargs="+", help="a sweep's results")
    parser.add_recipe()
    for group in (WhatToCompare, WhatToPrint, Directions):
        parser.add_options(group)
    parser.add_options(WhatToCheck, "strict", "accept")


def _section(verdict: Verdict) -> str:
    """Return one metric's sentence, above a table of its rows."""
    rows: list[list[Any]] = [["name", "value", "stderr", "n", "vs base", ""]]
    for name, row in verdict.rows.items():
        stderr = None if row.stderr is None else float(f"{row.stderr:.2g}")
        standing = ": ".join(filter(None, [verdict.standing(name), verdict.tie_note(name)]))
        rows.append([name, verdict.show(row.value), stderr, row.n, verdict.vs_base.get(name), standing])
    lines = [printable(f"{verdict.metric}: {verdict.summary}"), columns(rows)]
    return "\n".join([*lines, "Compared in pairs, on the same samples."] if verdict.paired else lines)


def _overview(verdicts: list[Verdict]) -> str:
    """Return a table with one line for each metric."""
    rows: list[list[Any]] = [["metric", "best", "value", "base", "vs base", "tied"]]
    for verdict in verdicts:
        scores = [name and verdict.score_of(name) for name in (verdict.best, verdict.base)]
        standing = verdict.vs_base.get(verdict.best or "")
        rows.append([verdict.metric, verdict.best, *scores, standing, len(verdict.tied_with)])
    return columns(rows)


def _text(comparison: Comparison, shown: list[str]) -> str:
    words = printable("\n".join(comparison.sentences()))
    if comparison.decision:
        header, *lines = comparison.table(comparison.deciding)
        notes = [comparison.decision.verdict.tie_note(line[0]) for line in lines]
        if any(notes):
            header.append("")
            lines = [[*line, note] for line, note in zip(lines, notes, strict=True)]
        return f"{words}\n\n{columns([header, *lines])}"
    verdicts = [comparison.metrics[name] for name in shown]
    parts = [words, _overview(verdicts)] if len(verdicts) > _SECTIONS else list(map(_section, verdicts))
    dropped = [[row.name, f"dropped after {row.items} items"] for row in comparison.rows if row.status == "dropped"]
    return "\n\n".join([*parts, columns(dropped)] if dropped else parts)


def run(options: Options, terminal: Terminal) -> int:
    """Print the verdict, or with `--pick` only a path."""
    folders = [parse_path(text, "RESULTS") for text in options["folders"]]
    wanted = WhatToCompare(**take(WhatToCompare, options))
    only_pick = WhatToPrint(**take(WhatToPrint, options)).pick
    policy = WhatToCheck(**take(WhatToCheck, options)).policy
    comparison = compare_folders(folders, Directions(**take(Directions, options)), wanted, policy, only_pick)
    terminal.report(finding for finding in comparison.findings if not policy.refuses(finding))
    comparison.require_scores(policy)
    if only_pick and not terminal.as_json:
        comparison.enforce(policy)
        terminal.result(str(comparison.path_to_ship(policy)), {}, "\n".join(comparison.sentences()))
        return 0
    shown = list(comparison.metrics) if wanted.metric else comparison.headline
    terminal.result(_text(comparison, shown), comparison.as_json())
    comparison.enforce(policy)
    if only_pick:
        comparison.shippable()
    if comparison.next_step:
        terminal.on_note(f"next: {comparison.next_step}")
    return 0
