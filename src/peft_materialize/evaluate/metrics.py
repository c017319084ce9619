"""Reading the numbers that an evaluation left in its result folder."""

import re
from pathlib import Path
from typing import Any

from ..storage.files import list_files, read_object_or_none

_LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|bits_per_byte|(?<![a-z])(errors?|ppl|wer|cer|nll|mse|mae|rmse)(?![a-z])"
)


def _numbers(value: Any, name: str = "") -> dict[str, float]:
    if isinstance(value, dict):
        parts = (_numbers(item, f"{name}/{key}" if name else key) for key, item in value.items())
        return {key: number for part in parts for key, number in part.items()}
    return {name: value} if type(value) in (int, float) and abs(value) < 1e300 else {}


def read_metrics(folder: Path) -> tuple[dict[str, float], list[str]]:
    """The metrics, and the names of those for which lower is better. Of two lm-eval files, the later wins."""
    metrics: dict[str, float] = {}
    stated: dict[str, float] = {}
    for path in sorted((folder / name for name in list_files(folder)), key=lambda path: path.name):
        if path.name == "metrics.json":
            metrics |= _numbers(read_object_or_none(path))
        elif re.fullmatch(r"results(_.*)?\.json|.*_\d{4}-\d\d-\d\dT[\d.-]+\.json", path.name):
            content = read_object_or_none(path) or {}
            for name, number in _numbers(content.get("results")).items():
                if (
                    "_stderr" not in name
                    and not name.endswith(("/sample_len", "/samples"))
                    and "/sample_count/" not in name
                ):
                    metrics[name.removesuffix(",none")] = number
            directions = content.get("higher_is_better")
            for task, by_metric in directions.items() if isinstance(directions, dict) else ():
                if isinstance(by_metric, dict):
                    stated |= {f"{task}/{name}": higher for name, higher in by_metric.items() if higher is not None}
    lower = [
        name for name in metrics if not stated.get(name.partition(",")[0], not _LOWER_IS_BETTER.search(name.lower()))
    ]
    return metrics, lower
