"""A Python function as the evaluation."""

import json
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.progress import Progress, in_thread
from peft_materialize.evaluate.harnesses.own import METRICS, SAMPLES
from peft_materialize.evaluate.inputs.function_inputs import name_of
from peft_materialize.evaluate.results.scores import Id


@dataclass(frozen=True)
class EvaluationJob:
    """What a sweep gives the function that evaluates."""

    model: str  # the merged folder, or with a server the model's name
    name: str  # the row's
    results: Path  # a folder for the function's own files
    url: str | None = None  # of the server
    items: list[Id] | None = None  # the ids to score. None: all
    tokenizer: str | None = None  # its folder
    gpus: str | None = None  # this job's, as CUDA_VISIBLE_DEVICES would list them


Function = Callable[[EvaluationJob], Any]


def _as_json(value: Any) -> str:
    """numpy's and torch's numbers become plain ones."""
    return json.dumps(value, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def _save(returned: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(returned, Mapping):
        (folder / METRICS).write_text(_as_json(dict(returned)))
    elif isinstance(returned, list | tuple | Iterator):
        with (folder / SAMPLES).open("w") as file:
            file.writelines(_as_json(sample) + "\n" for sample in returned)
    elif returned is not None:
        raise TypeError(f"it returned a {type(returned).__name__}, and not a dict of metrics or a list of samples")


def call(function: Function, job: EvaluationJob, log: IO[bytes], timeout: float | None, progress: Progress) -> None:
    """Python cannot stop a thread. After the timeout or Ctrl-C the function runs on, and what it returns is ignored."""

    def work() -> Any:
        result = function(job)
        return list(result) if isinstance(result, Iterator) else result

    returned = in_thread(work)
    began = time.monotonic()
    while not wait([returned], 0.1).done:
        progress.advance()
        if timeout is not None and time.monotonic() - began > timeout:
            raise subprocess.TimeoutExpired(name_of(function), timeout)
    try:
        _save(returned.result(), job.results)
    except (Exception, SystemExit) as error:
        log.write("".join(traceback.format_exception(error)).encode(errors="replace"))
        message = f"{name_of(function)} failed: {type(error).__name__}: {error}; see {log.name}"
        raise MaterializeError(message) from error
