"""One evaluation of a sweep, and running it on a model."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.scores import Items

from .command import start, unfilled
from .function import EvaluationJob, Function, call
from .items import Selection, with_selection


@dataclass(frozen=True)
class Evaluation:
    name: str | None
    command: tuple[str, ...]  # for a function, its name
    function: Function | None = None
    timeout: float | None = None
    redo: bool = False
    inputs: dict[str, str] = field(default_factory=dict)  # as they were when the sweep started
    written: frozenset[str] = frozenset()  # inputs whose changes are the evaluation's own doing
    in_race: bool = False
    items: Items | None = None  # those that a race wants to have scored. None: all
    everything: Items | None = None  # all that there are


class CommandFailed(MaterializeError):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def run_evaluation(
    evaluation: Evaluation,
    values: Mapping[str, str],
    selection: Selection,
    slot: Mapping[str, str],
    directory: Path,
    log: IO[bytes],
    progress: Progress,
) -> Items | None:
    """`values` fill the placeholders, and `slot` is added to the environment. Returns the items that it was given."""
    try:
        if evaluation.function:
            model, gpus = values["model"], slot.get("CUDA_VISIBLE_DEVICES")
            places = Path(values["results"]), values.get("url"), selection.ids, values.get("tokenizer", model), gpus
            call(evaluation.function, EvaluationJob(model, values["name"], *places), log, evaluation.timeout, progress)
            return selection.items
        with tempfile.TemporaryDirectory() as scratch, os_errors(evaluation.command[0]):
            (ids := Path(scratch, "items.json")).write_text(json.dumps(selection.ids))
            command, asked = with_selection(evaluation.command, selection, Path(scratch))
            values = {**values, "items": str(ids)}
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            with start(command, values, slot, cwd=directory, **options) as tree:
                code = tree.wait(progress, evaluation.timeout)
    except subprocess.TimeoutExpired as error:
        raise CommandFailed(f"it did not end within the --timeout of {error.timeout:g} s; see {log.name}") from None
    if code:
        left = unfilled(evaluation.command, values)
        advice = f". Only --serve and --url fill in {' and '.join(left)}" if left else ""
        raise CommandFailed(f"the command exited with {code}; see {log.name}{advice}", code)
    return asked
