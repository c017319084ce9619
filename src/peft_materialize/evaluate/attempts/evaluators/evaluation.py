"""One evaluation of a sweep, and running it on a model."""

import json
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from peft_materialize.common.errors import MaterializeError, os_errors
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.harnesses.warm.pool import FilesRead, WarmHarnesses
from peft_materialize.evaluate.results.scores import Items

from .command import environment, filled_in, start, unfilled
from .function import EvaluationJob, Function, call
from .items import Selection, with_selection


@dataclass(frozen=True)
class Evaluation:
    """A command or a function, with the name that its metrics get."""

    name: str | None
    command: tuple[str, ...]  # for a function, its name
    function: Function | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class Finished:
    """What is known of an evaluation that succeeded. Only a warm harness tells the last two."""

    items: Items | None  # those that it was given. None: all
    harness_start: float | None = None  # the seconds until it was ready for its first item
    files_read: FilesRead | None = None


class CommandFailed(MaterializeError):
    """The command exited with `code`, or did not end."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class TimedOut(CommandFailed):
    """The evaluation did not end within --timeout."""

    pass


def _call_function(
    evaluation: Evaluation,
    values: Mapping[str, str],
    selection: Selection,
    slot: Mapping[str, str],
    log: IO[bytes],
    progress: Progress,
) -> Finished:
    assert evaluation.function
    job = EvaluationJob(
        model=values["model"],
        name=values["name"],
        results=Path(values["results"]),
        url=values.get("url"),
        items=selection.ids,
        tokenizer=values.get("tokenizer", values["model"]),
        gpus=slot.get("CUDA_VISIBLE_DEVICES"),
    )
    call(evaluation.function, job, log, evaluation.timeout, progress)
    return Finished(selection.items)


def run_evaluation(
    evaluation: Evaluation,
    values: Mapping[str, str],
    selection: Selection,
    slot: Mapping[str, str],
    directory: Path,
    log: IO[bytes],
    progress: Progress,
    harnesses: WarmHarnesses | None = None,
) -> Finished:
    """Run the command in `directory`, or call the function. Raises `CommandFailed` unless the command exits with 0.

    `values` fill the placeholders, and `slot` is added to the environment. A harness that `harnesses` keeps warm is
    forked, and any other command is started anew.
    """
    began = time.time()
    try:
        if evaluation.function:
            return _call_function(evaluation, values, selection, slot, log, progress)
        with tempfile.TemporaryDirectory() as scratch, os_errors(evaluation.command[0]):
            ids = Path(scratch, "items.json")
            ids.write_text(json.dumps(selection.ids))
            values = {**values, "items": str(ids)}
            warm = harnesses.ready(evaluation.command, slot, progress) if harnesses else None
            command, asked = with_selection(evaluation.command, selection, Path(scratch), any_length=bool(warm))
            if warm:
                arguments = filled_in(command, values)
                code, report = warm.run(
                    arguments, environment(values), log, Path(scratch), evaluation.timeout, progress
                )
                start_seconds = report.first_item_at - began if report.first_item_at else None
                finished = Finished(asked, start_seconds, report.files_read)
            else:
                options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
                with start(command, values, slot, cwd=directory, **options) as tree:
                    code = tree.wait(progress, evaluation.timeout)
                finished = Finished(asked)
    except subprocess.TimeoutExpired as error:
        raise TimedOut(f"it did not end within the --timeout of {error.timeout:g} s; see {log.name}") from None
    if code:
        left = unfilled(evaluation.command, values)
        advice = f". Only --serve and --url fill in {' and '.join(left)}" if left else ""
        raise CommandFailed(f"the command exited with {code}; see {log.name}{advice}", code)
    return finished
