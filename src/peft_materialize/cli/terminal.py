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
    """Names from users' files must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", str(text))


class Terminal(Progress):
    def __init__(self, quiet: bool, as_json: bool) -> None:
        super().__init__()
        self.quiet, self.as_json = quiet, as_json
        self.has_result = False
        self.findings: list[Finding] = []
        self._bar: Any = None
        self._printing = threading.RLock()

    def on_stage(self, name: str, total_bytes: int) -> None:
        with self._printing:
            self.close_bar()
            if not self.quiet and sys.stderr.isatty():
                from tqdm import tqdm

                style = {"total": total_bytes} if total_bytes else {"bar_format": "{desc} ..."}
                self._bar = tqdm(desc=printable(name), unit="B", unit_scale=True, leave=False, **style)

    def on_bytes(self, count: int) -> None:
        if bar := self._bar is not None and self._bar.update:
            bar(count)

    def close_bar(self) -> None:
        with self._printing:
            if self._bar is not None:
                self._bar.close()
                self._bar = None

    def say(self, message: str) -> None:
        with self._printing:
            if self._bar is not None:
                self._bar.clear()
            print(printable(message), file=sys.stderr, flush=True)

    def on_note(self, message: str) -> None:
        if not self.quiet:
            self.say(message)

    def on_warning(self, message: str) -> None:
        """Shown under --quiet too: a warning says that the model may not be what was meant."""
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
        """Unless `data` has `findings` of its own, it gets all that were reported."""
        data = {"findings": findings_as_json(self.findings)} | data
        self.close_bar()
        if summary:
            self.on_note(summary)
        if self.as_json or text:
            try:
                print(json.dumps(data) if self.as_json else text, flush=True)
            except BrokenPipeError:  # its reader has seen enough, as `head` does. Python flushes again on exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        self.has_result = True


def columns(rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return (
            "-"
            if value is None
            else f"{value:.4g}"
            if isinstance(value, float)
            else " ".join(printable(value).split("\n"))
        )

    cells = [list(map(cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
