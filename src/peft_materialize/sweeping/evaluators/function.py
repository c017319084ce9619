"""A Python function as the evaluation."""

import functools
import json
import subprocess
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ...errors import MaterializeError
from ...progress import Progress, in_thread
from ...results.readers.own import METRICS, SAMPLES
from ...results.scores import Id
from ...storage.digests import digest_of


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
    return json.dumps(value, default=lambda one: one.tolist() if hasattr(one, "tolist") else str(one))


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
        raise MaterializeError(
            f"{name_of(function)} failed: {type(error).__name__}: {error}; see {log.name}"
        ) from error


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _plain(value: Any, depth: int = 0) -> Any:
    """Data or code as JSON. Any other object, such as a model or a client, counts as its type alone."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes | Path | range):
        return repr(value)
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, _plain(value.co_consts)]
    if isinstance(value, Mapping) and depth < 20:
        return sorted(_as_json(_plain(pair, depth + 1)) for pair in list(value.items()))
    if isinstance(value, list | tuple | set | frozenset) and depth < 20:
        items = [_plain(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(map(_as_json, items))
    return type(value).__name__


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    )


def _variables(function: Any) -> dict[str, Any]:
    """All that it can see, beside its argument."""
    if isinstance(function, functools.partial):
        return {"function": function.func, "arguments": function.args, **function.keywords}
    if isinstance(function, types.MethodType):
        return {"function": function.__func__, **getattr(function.__self__, "__dict__", {})}
    if not isinstance(function, types.FunctionType):
        return {"function": type(function).__call__, **getattr(function, "__dict__", {})}
    code, known = function.__code__, function.__globals__
    seen = {name: known[name] for name in sorted(_names_in(code) & known.keys())}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        seen[name] = cell.cell_contents if cell != types.CellType() else None
    return seen | {"code": code, "defaults": [function.__defaults__, function.__kwdefaults__]}


def function_inputs(function: Any, visited: set[int] | None = None) -> dict[str, str]:
    """The digests of its code, of the plain data that it names, and of the functions of its module that it calls."""
    visited = set() if visited is None else visited
    visited.add(id(function))
    inputs: dict[str, str] = {}
    for name, value in _variables(function).items():
        is_ours = name == "function" or getattr(value, "__module__", None) == getattr(function, "__module__", "")
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial) and is_ours:
            inputs |= {} if id(value) in visited else function_inputs(value, visited)
        else:
            inputs[f"{name_of(function)}'s {name}"] = digest_of(_plain(value))
    return inputs
