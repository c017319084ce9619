"""What happens as each job of a sweep ends: the folder's table and memory are saved, and everyone is told."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.findings import Finding
from peft_materialize.common.progress import Progress

from .attempts.job import Job
from .decide.comparison import named_findings
from .results.digits import with_error
from .results.memory import Latest, Memory, RaceRound, read_memory, write_memory
from .results.outcome import Outcome
from .results.scores import is_about_noise
from .results.table import save_table
from .scheduling.claims import Claims
from .trackers import Trackers

_SCORES_SHOWN = 4
_TABLE_SHARE = 0.05  # of the time, at most. Saving it reads every row, which after each of many would be quadratic


def _progress_line(outcome: Outcome) -> str:
    if outcome.status == "partial":
        return f"{outcome.label}: {outcome.items} items{' done earlier' if outcome.resumed else ''}"
    names = [name for name in sorted(outcome.metrics) if not is_about_noise(name, outcome.metrics)]
    errors = outcome.stderr or {}
    scores = [
        f"{name} {with_error(f'{outcome.metrics[name]:.6g}', errors.get(name))}" for name in names[:_SCORES_SHOWN]
    ]
    more = [f"and {len(names) - _SCORES_SHOWN} more"] if len(names) > _SCORES_SHOWN else []
    return ", ".join([f"{outcome.label}: {'done earlier' if outcome.resumed else outcome.status}", *scores, *more])


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Monitor:
    def __init__(self, results: Path, claims: Claims, trackers: Trackers, progress: Progress) -> None:
        self._results, self._claims, self._trackers, self._progress = results, claims, trackers, progress
        self._lock = threading.RLock()
        self._is_unsaved, self._next_save = False, 0.0
        self._timer: threading.Timer | None = None
        self._latest: dict[str, Latest] = {}
        self._seconds = self._work = 0.0  # of the jobs that ran
        self._last_end = time.monotonic()
        self._said: set[tuple[str, Finding]] = set()
        self._notes: set[Finding] = set()
        self.outcomes: dict[str, Outcome] = {}

    def remember(self, change: Callable[[Memory], object]) -> None:
        with self._lock, self._claims.in_turn(".memory"):
            change(memory := read_memory(self._results))
            write_memory(self._results, memory)

    def note_race(self, rounds: list[RaceRound]) -> None:
        self.remember(lambda memory: setattr(memory, "race", rounds))

    def _note_latest(self, outcome: Outcome) -> None:
        """From its first success on, this sweep is the one that older rows are measured against."""
        name = outcome.evaluation or ""
        known = self._latest[name].base_ids if name in self._latest else []
        latest = Latest(outcome.command, outcome.inputs, sorted({*known, *filter(None, [outcome.base_id or ""])}))
        if self._latest.get(name) != latest:
            self._latest[name] = latest
            self.remember(lambda memory: memory.latest.update({name: latest}))

    def say(self, found: list[tuple[str, Finding]]) -> None:
        """Each row's findings once, and a note for the first row alone."""
        new = [(name, one) for name, one in found if (name, one) not in self._said and one not in self._notes]
        self._said.update(new)
        self._notes.update(one for _, one in new if one.severity == "note")
        self._progress.report(named_findings(new))

    def add(self, job: Job, outcomes: list[Outcome], work_left: float) -> None:
        has_run = not all(outcome.resumed for outcome in outcomes)
        with self._lock:
            if job.work and has_run:
                self._seconds, self._work = self._seconds + time.monotonic() - self._last_end, self._work + job.work
            self._last_end = time.monotonic()
            for outcome, evaluation in zip(outcomes, job.evaluations, strict=True):
                self.outcomes[outcome.label] = outcome
                is_ours = outcome.command == list(evaluation.command) and outcome.inputs == evaluation.inputs
                if is_ours and (outcome.is_evaluated or outcome.status == "partial"):
                    self._note_latest(outcome)
                self._tell(outcome)
            if self._work and work_left and has_run:
                self._progress.on_note(f"about {_duration(work_left * self._seconds / self._work)} left")
            self._is_unsaved = True
            if has_run:
                self._save_soon()

    def _tell(self, outcome: Outcome) -> None:
        if outcome.error:  # which quotes the findings that caused it
            self._said.update((outcome.name, one) for one in outcome.findings if one.message in outcome.error)
        self.say([(outcome.name, one) for one in outcome.findings])
        if outcome.error:
            self._progress.on_warning(f"{outcome.label} {outcome.status}: {outcome.error}")
        else:
            self._trackers.log(outcome)
            self._progress.on_note(_progress_line(outcome))

    def _save_soon(self) -> None:
        if (delay := self._next_save - time.monotonic()) <= 0:
            self.save()
        elif not self._timer:
            self._timer = threading.Timer(delay, self.save)
            self._timer.start()

    def save(self, even_if_unchanged: bool = False) -> None:
        """The table only repeats the outcomes, so one that cannot be written does not stop the sweep."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            began, self._timer = time.monotonic(), None
            if not (self._is_unsaved or even_if_unchanged):
                return
            try:
                with os_errors(self._results), self._claims.in_turn(".table"):
                    save_table(self._results, self._progress)
                self._is_unsaved = False
            except MaterializeError as error:
                self._progress.on_warning(f"the table was not updated: {error.message}")
            self._next_save = began + (time.monotonic() - began) / _TABLE_SHARE
