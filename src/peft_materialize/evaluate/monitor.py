"""What happens as each job of a sweep ends: the table is saved, and the user and the trackers are told."""

import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.findings import Finding, Policy
from peft_materialize.common.progress import Progress

from .attempts.job import Ending
from .decide.comparison import named_findings
from .results.digits import with_error
from .results.durations import format_duration
from .results.memory import Memory, read_memory, write_memory
from .results.names import listed
from .results.outcome import Outcome, Timings
from .results.rows import read_rows
from .results.scores import is_about_noise
from .results.table import save_table
from .scheduling.claims import Claims
from .trackers import Trackers

_SCORES_SHOWN = 4
_TABLE_SHARE = 0.05  # of the time, at most. Saving it reads every row, which after each of many would be quadratic


def _progress_line(outcome: Outcome, is_reused: bool) -> str:
    if outcome.status == "partial":
        return f"{outcome.label}: {outcome.items} items{' done earlier' if is_reused else ''}"
    names = [name for name in sorted(outcome.metrics) if not is_about_noise(name, outcome.metrics)]
    errors = outcome.stderr or {}
    parts = [f"{outcome.label}: {'done earlier' if is_reused else outcome.status}"]
    for name in names[:_SCORES_SHOWN]:
        parts.append(f"{name} {with_error(f'{outcome.metrics[name]:.6g}', errors.get(name))}")
    if len(names) > _SCORES_SHOWN:
        parts.append(f"and {len(names) - _SCORES_SHOWN} more")
    return ", ".join(parts)


def with_log_tail(message: str, ending: Ending) -> str:
    """The log may hold secrets, so its lines are shown to the user and stored in no table."""
    return f"{message}\n{textwrap.indent(ending.log_tail, '  | ')}" if ending.log_tail else message


class Monitor:
    """Its methods may be called from any job's thread."""

    def __init__(self, results: Path, policy: Policy, claims: Claims, trackers: Trackers, progress: Progress) -> None:
        self._results = results
        self._policy = policy
        self._claims = claims
        self._trackers = trackers
        self._progress = progress
        self._lock = threading.RLock()
        self._is_unsaved = False
        self._next_save = 0.0
        self._timer: threading.Timer | None = None
        self._began = self._last_end = time.monotonic()
        self._job_seconds: list[float] = []  # from the end of one job that ran to that of the next
        self._timings = Timings()
        self._untold_seconds = 0.0  # of the commands that do not tell when their items begin
        self._rows_with: dict[Finding, list[str]] = defaultdict(list)  # by a finding without its row's name
        self._failures_shown: set[str | None] = set()

    def remember(self, change: Callable[[Memory], object]) -> None:
        """Change the folder's memory, in turn with other sweeps."""
        with self._lock, self._claims.in_turn(".memory"):
            memory = read_memory(self._results)
            change(memory)
            write_memory(self._results, memory)

    def _first_rows(self, found: Iterable[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
        """Note each row's findings, and return those that no row has had before."""
        known = set(self._rows_with)
        new = []
        for name, finding in found:
            shared = replace(finding, message=finding.message.replace(name, ""))
            if name not in self._rows_with[shared]:
                is_first = not self._rows_with[shared]
                self._rows_with[shared].append(name)
                if is_first or (shared not in known and name not in finding.message):
                    new.append((name, finding))
        return new

    def say(self, found: Iterable[tuple[str, Finding]]) -> None:
        """Report each finding for the first row that has it."""
        self._progress.report(named_findings(self._first_rows(found)))

    def say_shared(self) -> None:
        """Name all the rows that have had a warning which was shown once."""
        for finding, names in self._rows_with.items():
            if len(names) > 1 and finding.severity != "note":
                self._progress.on_note(f"{len(names)} rows have the finding {finding.code}: {listed(names)}")

    def add(self, endings: Sequence[Ending], jobs_left: int, left_of: str) -> None:
        """Take in one job's endings. `left_of` ends the estimate of the time that the `jobs_left` will take."""
        has_run = not all(ending.is_reused for ending in endings)
        with self._lock:
            seconds = time.monotonic() - self._last_end
            self._last_end = time.monotonic()
            for ending in endings:
                if not ending.is_reused:
                    timings = ending.attempt.timings
                    self._timings += timings
                    self._untold_seconds += timings.command if timings.harness_start is None else 0.0
                    seconds -= timings.server_start + timings.warm_up
                self._tell(ending)
            self._is_unsaved = True
            if not has_run:
                return
            self._job_seconds.append(max(0.0, seconds))
            if jobs_left:
                mean = sum(self._job_seconds) / len(self._job_seconds)
                self._progress.on_note(f"about {format_duration(jobs_left * mean)} left{left_of}")
            elif left_of:  # the next round's jobs have another size
                self._job_seconds.clear()
            self._save_soon()

    def _tell(self, ending: Ending) -> None:
        outcome = ending.outcome.judged(self._policy)
        found = [(outcome.name, finding) for finding in outcome.findings]
        if not outcome.error:
            self.say(found)
            self._trackers.log(outcome)
            self._progress.on_note(_progress_line(outcome, ending.is_reused))
            return
        self._first_rows((name, finding) for name, finding in found if finding.message in outcome.error)
        self.say(found)
        message = f"{outcome.label} {outcome.status}: {outcome.error}"
        if not ending.failure or ending.failure not in self._failures_shown:
            self._failures_shown.add(ending.failure)
            message = with_log_tail(message, ending)
        self._progress.on_warning(message)

    def say_time(self, is_served: bool) -> None:
        """Say where the time went. Merges overlap with evaluations, and so do --jobs, so the parts need not add up."""
        timings = self._timings
        if not timings.command:
            return
        harness = timings.warm_up + (timings.harness_start or 0.0)
        parts = {
            "the server's start": timings.server_start,
            "swaps" if is_served else "merges": timings.model,
            "the harness's starts": harness,
            "the items": timings.command - (timings.harness_start or 0.0) - self._untold_seconds,
            "commands, with their starts": self._untold_seconds,
        }
        spent = [f"{name} {format_duration(seconds)}" for name, seconds in parts.items() if seconds > 0.01]
        self._progress.on_note(f"took {format_duration(time.monotonic() - self._began)}: {'; '.join(spent)}")

    def _save_soon(self) -> None:
        delay = self._next_save - time.monotonic()
        if delay <= 0:
            self.save()
        elif not self._timer:
            self._timer = threading.Timer(delay, self.save)
            self._timer.start()

    def save(self, with_samples: bool = False) -> None:
        """Write the table. It only repeats the attempts, so one that cannot be written does not stop the sweep.

        `with_samples` is for the end, and adds what shows only when the rows' samples stand side by side.
        """
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            if not (self._is_unsaved or with_samples):
                return
            began = time.monotonic()
            try:
                with os_errors(self._results), self._claims.in_turn(".table"):
                    rows = read_rows(self._results, self._policy, samples=with_samples)
                    save_table(self._results, [row.joined() for row in rows], self._progress)
                self._is_unsaved = False
            except MaterializeError as error:
                self._progress.on_warning(f"the table was not updated: {error.message}")
            self._next_save = began + (time.monotonic() - began) / _TABLE_SHARE
