"""Where an evaluation's files lie, and how they make way for another attempt's.

<results>/<row>/             the unnamed evaluation
<results>/<row>/<NAME>/      a named one
<results>/.previous/         attempts that were redone
<results>/.parked/<row>/     the named evaluations, while the unnamed one may clear the row's folder
"""

import glob
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.disk import list_files

from .outcome import OUTCOME, Outcome, read_outcome

_PREVIOUS, _PARKED = ".previous", ".parked"


def named_evaluations(row: Path) -> dict[Path, Outcome]:
    """A command may write an outcome.json of its own into a subfolder. That is no evaluation."""
    found = {}
    for path in sorted(row.glob(f"*/{OUTCOME}")):
        if b"materialize_sweep" in _start_of(path) and (outcome := read_outcome(path.parent)) and outcome.evaluation:
            found[path.parent] = outcome
    return found


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(200)
    return b""


@dataclass(frozen=True)
class EvaluationFolder:
    row: Path
    evaluation: str | None

    @property
    def path(self) -> Path:
        return self.row / self.evaluation if self.evaluation else self.row

    @property
    def _stem(self) -> str:
        return f"{self.row.name}--{self.evaluation}" if self.evaluation else self.row.name

    def clear(self) -> None:
        """Leave it empty. An earlier attempt's files move to where its scores cannot be taken for the next one's."""
        with self.others_parked():
            if files := list_files(self.path):
                if not read_outcome(self.path) and not all(name.endswith(".tmp") for name in files):
                    raise MaterializeError(f"{self.path} holds files that no sweep wrote", "choose another --results")
                (previous := self.row.parent / _PREVIOUS).mkdir(exist_ok=True)
                self.path.rename(previous / f"{self._stem}-{time.time_ns()}")
            self.path.mkdir(parents=True, exist_ok=True)

    def find_previous(self, fits: Callable[[Outcome, Path], bool]) -> Path | None:
        """The latest attempt that was set aside, and fits."""
        for old in sorted((self.row.parent / _PREVIOUS).glob(f"{glob.escape(self._stem)}-*"), reverse=True):
            outcome = read_outcome(old)
            is_ours = outcome and (outcome.name, outcome.evaluation or None) == (self.row.name, self.evaluation)
            if outcome and is_ours and fits(outcome, old):
                return old
        return None

    def restore(self, previous: Path) -> None:
        self.clear()
        with self.others_parked():
            previous.rename(self.path)

    @contextmanager
    def others_parked(self) -> Iterator[None]:
        """The unnamed evaluation's folder holds the named ones, which must not go where it goes."""
        parked = self.row.parent / _PARKED / self.row.name
        for folder in () if self.evaluation else named_evaluations(self.row):
            parked.mkdir(parents=True, exist_ok=True)
            folder.rename(parked / folder.name)
        try:
            yield
        finally:
            unpark(self.row)


def unpark(row: Path) -> None:
    """Also after a sweep was killed with evaluations parked."""
    parked = row.parent / _PARKED / row.name
    for folder in list(parked.glob("*")):
        row.mkdir(exist_ok=True)
        if (place := row / folder.name).exists():  # the unnamed command wrote under that name
            place.rename(row / f"{folder.name}-{time.time_ns()}")
        folder.rename(place)
    with suppress(OSError):
        parked.rmdir()


def parked_rows(results: Path) -> list[Path]:
    return sorted((results / _PARKED).glob("*"))
