"""What a scheduler requests, what a machine is given to do, and what comes back.

Request      "score this row with this evaluation, on these items". A scheduler makes it
Job          one row's requests, which share one merge or swap
Assignment   a request with its task, and with the stored attempts that had that task. Made once the row is claimed
Attempt      the stored record of doing a request: its task, its model, and its inputs before and after
Outcome      the part of an attempt that users read, in outcome.json: its status, scores and findings
Ending       how a request ended for this sweep: its attempt, and whether that was run or reused
"""

import os
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec import UNSET

from peft_materialize.common.options.places import Place
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.evaluate.inputs.snapshots import Snapshot
from peft_materialize.evaluate.inputs.task import Task
from peft_materialize.evaluate.results.attempts import Attempt
from peft_materialize.evaluate.results.outcome import BASE, Outcome
from peft_materialize.evaluate.results.scores import Items
from peft_materialize.evaluate.runs.checkpoints import Checkpoint

from .evaluators.evaluation import Evaluation
from .evaluators.items import Selection


@dataclass(frozen=True)
class RowModel:
    """The model of one row: the base, or a checkpoint at one scale."""

    name: str
    checkpoint: Checkpoint
    source: Place  # what is read: the checkpoint, or the copy that --watch secured
    recipe: Recipe  # of its merge
    run: str | None = None  # with several --checkpoints
    scale: float | None = None  # with --scales
    why_lost: str = "the checkpoint was deleted"

    def new_outcome(self, evaluation: Evaluation) -> Outcome:
        """Return the outcome of an evaluation of this row that is about to start."""
        return Outcome(
            name=self.name,
            step=0 if self.name == BASE else self.checkpoint.step,
            run=UNSET if self.run is None else self.run,
            scale=UNSET if self.scale is None else self.scale,
            evaluation=evaluation.name or UNSET,
            checkpoint=str(self.checkpoint.path),
            found_by=UNSET if self.checkpoint.run == self.checkpoint.path.parent else str(self.checkpoint.run),
            command=list(evaluation.command),
            host=os.uname().nodename,
            started=now(),
        )


@dataclass(frozen=True)
class Request:
    """That one row be scored by one evaluation."""

    row: str
    evaluation: str | None
    items: Items | None = None  # those that must have been scored when it ends. None: all
    everything: Items | None = None  # all the items that there are, where a race knows them
    needs_samples: bool = False

    @property
    def selection(self) -> Selection:
        """What the command is to score for a row that has nothing yet."""
        return Selection(self.items, self.everything, self.everything, self.needs_samples)


@dataclass(frozen=True)
class Assignment:
    """A request, with what the sweep knew of its task and of its row's attempts once it had claimed the row."""

    request: Request
    evaluation: Evaluation
    task: Task
    inputs: Snapshot
    reusable: tuple[Attempt, ...]  # the attempts with scores that had this task, the newest first
    why_none: str = "it has not been evaluated"  # if there is no such attempt
    refused: frozenset[str] = frozenset()  # the files of attempts that failed a comparison with other rows
    guards: tuple[str, ...] = ()  # the names of the guards' metrics
    made_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Job:
    """All that is requested of one row now. It needs one merge or swap."""

    row: RowModel
    requests: tuple[Request, ...]
    assignments: tuple[Assignment, ...] = ()
    waited_since: float | None = None  # another sweep had claimed the row then, whose failure stands for this one too


@dataclass(frozen=True)
class Ending:
    """How a request ended."""

    attempt: Attempt
    is_reused: bool = False  # nothing was run
    is_unrecorded: bool = False  # it only confirms the row's last attempt, and so was not stored
    log_tail: str = ""  # the last lines of a failed command's output
    failure: str | None = None  # equal for rows that failed in the same way. None for a timeout

    @property
    def outcome(self) -> Outcome:
        """The outcome of its attempt, before any --strict or --accept."""
        return self.attempt.outcome


def now() -> str:
    """Return the time as an outcome holds it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")
