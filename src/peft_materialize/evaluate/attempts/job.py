"""A job: one row's model, and the evaluations to run on it."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec import UNSET

from peft_materialize.common.options.places import Place
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.evaluate.results.folders import EvaluationFolder
from peft_materialize.evaluate.results.outcome import BASE, Outcome
from peft_materialize.evaluate.runs.checkpoints import Checkpoint

from .evaluators.evaluation import Evaluation


@dataclass(frozen=True)
class Job:
    name: str
    checkpoint: Checkpoint
    source: Place  # what is read: the checkpoint, or the copy that --watch secured
    recipe: Recipe  # of its merge
    evaluations: tuple[Evaluation, ...]
    folder: Path  # the row's
    directory: Path  # where commands run
    run: str | None = None  # with several --checkpoints
    scale: float | None = None  # with --scales
    why_lost: str = "the checkpoint was deleted"
    vllm_args: tuple[str, ...] = ()  # they may change the scores, as the command may
    was_claimed: bool = False  # another sweep was at it, whose failure then stands too
    work: float = 1.0  # its share of the time, in its scheduler's unit

    def folder_of(self, evaluation: Evaluation) -> EvaluationFolder:
        return EvaluationFolder(self.folder, evaluation.name)

    def new_outcome(self, evaluation: Evaluation) -> Outcome:
        return Outcome(
            name=self.name,
            step=0 if self.name == BASE else self.checkpoint.step,
            run=UNSET if self.run is None else self.run,
            scale=UNSET if self.scale is None else self.scale,
            evaluation=evaluation.name or UNSET,
            checkpoint=str(self.checkpoint.path),
            found_by=UNSET if self.checkpoint.run == self.checkpoint.path.parent else str(self.checkpoint.run),
            command=list(evaluation.command),
            inputs=evaluation.inputs,
            host=os.uname().nodename,
            started=now(),
        )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
