"""`--report-to`: logging the scores against step. A tracker that fails or hangs costs a warning, and nothing else."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from peft_materialize.common.errors import MaterializeError, require
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.progress import Progress

from .results.outcome import BASE, Outcome

_PATIENCE_SECONDS = 120


class Tracker(Protocol):
    """A service that charts scores against step."""

    def log(self, outcome: Outcome) -> None: ...

    def close(self) -> None: ...


def _series(outcome: Outcome) -> str:
    return BASE if outcome.name == BASE else outcome.series


class _TensorBoard:
    """A TensorBoard run for each series, under <results>/tensorboard."""

    def __init__(self, results: Path) -> None:
        self._summary = require("tensorboard.summary", "tensorboard")
        self._folder = results / "tensorboard"
        self._writers: dict[str, Any] = {}

    def log(self, outcome: Outcome) -> None:
        # A second sweep adds to the same runs, where a repeated point would make the line double back.
        logged = self._folder / ".logged" / digest_of([outcome.name, outcome.metrics])
        if logged.exists():
            return
        if (series := _series(outcome) or "checkpoints") not in self._writers:
            self._writers[series] = self._summary.Writer(str(self._folder / series))
        for name, value in outcome.metrics.items():
            self._writers[series].add_scalar(name, float(value), outcome.step)
        self._writers[series].flush()
        logged.parent.mkdir(exist_ok=True)
        logged.touch()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


class _WeightsAndBiases:
    """One run for each sweep. $WANDB_PROJECT and the library's other variables apply."""

    def __init__(self, results: Path) -> None:
        self._wandb = require("wandb", "wandb")
        settings = self._wandb.Settings(console="off", silent=True, x_disable_stats=True)
        self._run = self._wandb.init(dir=results, job_type="sweep", settings=settings)
        self._run.define_metric("*", step_metric="checkpoint_step")  # its own step may never go back

    def log(self, outcome: Outcome) -> None:
        prefix = f"{series}/" if (series := _series(outcome)) else ""
        self._run.log(
            {prefix + name: value for name, value in outcome.metrics.items()} | {"checkpoint_step": outcome.step}
        )

    def close(self) -> None:
        self._run.finish()
        self._wandb.teardown()


TRACKERS: dict[str, Callable[[Path], Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Trackers:
    """Each has a thread, so that the sweep does not wait for a network."""

    def __init__(self, names: Sequence[str], results: Path, progress: Progress) -> None:
        self._results, self._progress = results, progress
        self._queues: dict[str, queue.Queue[Outcome | None]] = {name: queue.Queue() for name in names}
        self._threads = {name: threading.Thread(target=self._feed, args=[name], daemon=True) for name in names}
        for thread in self._threads.values():
            thread.start()

    def _feed(self, name: str) -> None:
        try:
            with closing(TRACKERS[name](self._results)) as tracker:
                while outcome := self._queues[name].get():
                    tracker.log(outcome)
        except Exception as error:  # these libraries raise every type
            cause = error.message if isinstance(error, MaterializeError) else f"{type(error).__name__}: {error}"
            self._progress.on_warning(f"--report-to {name} failed, and the sweep goes on without it: {cause}")

    def log(self, outcome: Outcome) -> None:
        for waiting in self._queues.values() if outcome.metrics else ():
            waiting.put(outcome)

    def close(self) -> None:
        for waiting in self._queues.values():
            waiting.put(None)
        for name, thread in self._threads.items():
            thread.join(_PATIENCE_SECONDS)
            if thread.is_alive():
                self._progress.on_warning(f"--report-to {name} did not finish in time, and may lack some scores")
