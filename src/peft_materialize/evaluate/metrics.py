"""Reading the numbers that an evaluation left in its result folder."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import MaterializeError, os_errors
from ..storage.files import list_files
from ..storage.text import read_object

_LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|bits_per_byte|(?<![a-z])(errors?|ppl|wer|cer|nll|mse|mae|rmse)(?![a-z])"
)
_QUOTED_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?(e[-+]?\d+)?\s*%?\s*")
_LM_EVAL_FILE = re.compile(r"results(_.*)?\.json|.*_\d{4}-\d\d-\d\dT[\d.-]+\.json")


class Metrics(NamedTuple):
    metrics: dict[str, float]
    lower_is_better: list[str]
    warnings: list[str]  # of what was left out


def _leaves(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    parts = (_leaves(item, f"{name}/{key}" if name else key) for key, item in value.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def _numbers(value: Any, name: str = "") -> dict[str, float]:
    return {key: leaf for key, leaf in _leaves(value, name).items() if type(leaf) in (int, float)}


def _lm_eval_scores(content: dict[str, Any]) -> dict[str, float]:
    return {
        name.removesuffix(",none"): number
        for name, number in _numbers(content.get("results")).items()
        if "_stderr" not in name and not name.endswith(("/sample_len", "/samples")) and "/sample_count/" not in name
    }


def _lm_eval_directions(content: dict[str, Any]) -> dict[str, bool]:
    tasks = content.get("higher_is_better")
    return {
        f"{task}/{name}": higher
        for task, by_metric in (tasks.items() if isinstance(tasks, dict) else ())
        for name, higher in (by_metric.items() if isinstance(by_metric, dict) else ())
        if higher is not None
    }


def _read(path: Path, warnings: list[str]) -> dict[str, Any]:
    try:
        with os_errors(path):
            return read_object(path)
    except MaterializeError as error:
        warnings.append(f"{error.message}, and was left out")
        return {}


def read_metrics(folder: Path) -> Metrics:
    """Of two lm-eval files, the later wins. Several metrics.json files are told apart by their folders."""
    paths = sorted(map(Path, list_files(folder)), key=lambda path: path.name)
    own = [path for path in paths if path.name == "metrics.json"]
    found: dict[str, float] = {}
    stated: dict[str, bool] = {}
    warnings: list[str] = []
    for path in paths:
        if path in own:
            content = _read(folder / path, warnings)
            prefix = "/".join(path.parent.parts) if len(own) > 1 else ""
            found |= _numbers(content, prefix)
            warnings += [
                f"{folder / path}: {name} is the text {leaf!r}, and was left out. Write it as a number"
                for name, leaf in _leaves(content, prefix).items()
                if isinstance(leaf, str) and _QUOTED_NUMBER.fullmatch(leaf)
            ]
        elif _LM_EVAL_FILE.fullmatch(path.name):
            content = _read(folder / path, warnings)
            found |= _lm_eval_scores(content)
            stated |= _lm_eval_directions(content)
    metrics = {name: number for name, number in found.items() if abs(number) < 1e300}
    warnings += [f"{name} is {found[name]}, and was left out" for name in found if name not in metrics]
    lower = [
        name for name in metrics if not stated.get(name.partition(",")[0], not _LOWER_IS_BETTER.search(name.lower()))
    ]
    return Metrics(metrics, lower, warnings)
