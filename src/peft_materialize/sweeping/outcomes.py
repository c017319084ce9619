"""What happens as each row of a sweep ends: the table is saved, the trackers are fed, and the user is told."""

import threading
from pathlib import Path

from ..errors import MaterializeError, os_errors
from ..progress import Progress
from ..results.digits import with_error
from ..results.readers.metrics import is_about_noise
from ..results.records import Record
from ..results.table import save_table
from .claims import Claims
from .trackers import Trackers

_SCORES_SHOWN = 4


def _progress_line(record: Record) -> str:
    names = [name for name in sorted(record.metrics) if not is_about_noise(name, record.metrics)]
    errors = record.stderr or {}
    scores = [f"{name} {with_error(f'{record.metrics[name]:.6g}', errors.get(name))}" for name in names[:_SCORES_SHOWN]]
    more = [f"and {len(names) - _SCORES_SHOWN} more"] if len(names) > _SCORES_SHOWN else []
    return ", ".join([f"{record.name}: {'done earlier' if record.resumed else record.status}", *scores, *more])


class Outcomes:
    def __init__(self, results: Path, claims: Claims, trackers: Trackers, progress: Progress) -> None:
        self._results, self._claims, self._trackers, self._progress = results, claims, trackers, progress
        self._lock = threading.Lock()
        self._unsaved = False
        self.records: dict[str, Record] = {}

    def add(self, record: Record) -> None:
        with self._lock:
            self.records[record.name], self._unsaved = record, True
            if not record.resumed:  # saving reads every record, which for each finished row would be quadratic
                self.save()
            self._trackers.log(record)
            for warning in record.warnings:
                self._progress.on_warning(f"{record.name}: {warning}")
            if record.error:
                self._progress.on_warning(f"{record.name} {record.status}: {record.error}")
            else:
                self._progress.on_note(_progress_line(record))

    def save(self) -> None:
        """The table only repeats the records, so one that cannot be written does not stop the sweep."""
        if not self._unsaved:
            return
        try:
            with os_errors(self._results), self._claims.in_turn(".table"):
                save_table(self._results, self._progress)
            self._unsaved = False
        except MaterializeError as error:
            self._progress.on_warning(f"the table was not updated: {error.message}")
