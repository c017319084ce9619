"""All that the command line prints. stdout carries the result alone."""

import json
import os
import re
import sys
import threading
from typing import Any

from peft_materialize.common.findings import Finding, findings_as_json
from peft_materialize.common.progress import Progress


def printable(text: object) -> str:
    """Replace control characters, so that names from users' files cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", str(text))


class Terminal(Progress):
    """Shows progress and findings on stderr, and a command's result on stdout."""

    def __init__(self, quiet: bool, as_json: bool) -> None:
        super().__init__()
        self.quiet = quiet
        self.as_json = as_json
        self.has_result = False
        self.findings: list[Finding] = []
        self._bar: Any = None
        self._printing = threading.RLock()

    def on_stage(self, name: str, total_bytes: int) -> None:
        with self._printing:
            self.close_bar()
            if self.quiet or not sys.stderr.isatty():
                return
            from tqdm import tqdm

            style = {"total": total_bytes} if total_bytes else {"bar_format": "{desc} ..."}
            self._bar = tqdm(desc=printable(name), unit="B", unit_scale=True, leave=False, **style)

    def on_bytes(self, count: int) -> None:
        bar = self._bar  # another thread may close it meanwhile
        if bar is not None:
            bar.update(count)

    def close_bar(self) -> None:
        """Remove the progress bar, if one is shown."""
        with self._printing:
            if self._bar is not None:
                self._bar.close()
                self._bar = None

    def say(self, message: str) -> None:
        """Print a line on stderr, also under --quiet."""
        with self._printing:
            if self._bar is not None:
                self._bar.clear()
            print(printable(message), file=sys.stderr, flush=True)

    def on_note(self, message: str) -> None:
        if not self.quiet:
            self.say(message)

    def on_warning(self, message: str) -> None:
        """Print a warning. It is shown under --quiet too, since it says that the model may not be what was meant."""
        self.say(f"warning: {message}")

    def on_finding(self, finding: Finding) -> None:
        with self._printing:
            if finding in self.findings:
                return
            self.findings.append(finding)
            super().on_finding(finding)
            if finding.severity == "doubt" and not finding.accepted:
                self.say(f"  hint: {finding.hint}")

    def result(self, text: str | None, data: dict[str, Any], summary: str | None = None) -> None:
        """Print a command's result on stdout: `data` under --json, and otherwise `text`. `summary` goes to stderr.

        Unless `data` has `findings` of its own, it gets all that were reported.
        """
        data = {"findings": findings_as_json(self.findings)} | data
        self.close_bar()
        if summary:
            self.on_note(summary)
        if self.as_json:
            _print_result(json.dumps(data))
        elif text:
            _print_result(text)
        self.has_result = True


def _print_result(text: str) -> None:
    try:
        try:
            print(text, flush=True)
        except UnicodeEncodeError:  # such as a metric named `précision` on an ASCII stdout
            encoding = sys.stdout.encoding
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # its reader has seen enough, as `head` does. Python flushes again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def columns(rows: list[list[Any]]) -> str:
    """Format rows as a table whose columns are aligned on the left."""
    cells = [list(map(_format_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines)


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    return printable(value).replace("\n", " ")
