"""Reading the numbers that an evaluation left in its result folder."""

import math
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ...errors import MaterializeError, os_errors
from ...storage.files import list_files
from ...storage.text import read_object
from .. import samples
from ..directions import lower_by_name
from ..samples import Samples, is_number

_OWN_FILE = "metrics.json"
_NO_NUMBER = re.compile(r"\s*(n/?a|nan|none|null|-?inf(inity)?|error|failed|-*)\s*", re.IGNORECASE)
_LM_EVAL_FILE = re.compile(r"results(_.*)?\.json|.*_\d{4}-\d\d-\d\dT[\d.-]+\.json")


@dataclass
class Scores:
    metrics: dict[str, float] = field(default_factory=dict)
    stderr: dict[str, float] = field(default_factory=dict)
    n: dict[str, int] = field(default_factory=dict)
    is_lower: dict[str, bool] = field(default_factory=dict)  # where lm-eval says so
    samples: dict[str, Samples] = field(default_factory=dict)  # only those that the metric follows from
    warnings: list[str] = field(default_factory=list)  # of what was left out

    def for_record(self) -> dict[str, Any]:
        is_lower = {name: self.is_lower.get(name.partition(",")[0], lower_by_name(name)) for name in self.metrics}
        return {
            "metrics": self.metrics,
            "stderr": {name: error for name, error in self.stderr.items() if name in self.metrics},
            "n": {name: count for name, count in self.n.items() if name in self.metrics},
            "lower_is_better": [name for name, lower in is_lower.items() if lower],
            "higher_is_better": [name for name, lower in is_lower.items() if lower is False],
            "warnings": self.warnings,
        }


def is_about_noise(name: str, metrics: Container[str]) -> bool:
    """Whether this number of a metrics.json is a standard error or a count. It has a column, but no best row."""
    measured, _, suffix = name.rpartition("_")
    return name.rpartition("/")[2] == "n" or (suffix in ("stderr", "n") and measured in metrics)


def _leaves(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    parts = (_leaves(item, f"{name}/{key}" if name else key) for key, item in value.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def _keep(scores: Scores, name: str, value: float, stderr: Any, count: Any) -> None:
    for known in (scores.metrics, scores.stderr, scores.n):  # from an earlier file
        known.pop(name, None)
    if not abs(value) < 1e300:
        scores.warnings.append(f"{name} is {value}, and was left out")
        return
    scores.metrics[name] = value
    if is_number(stderr) and stderr >= 0:
        scores.stderr[name] = float(stderr)
    if is_number(count) and count >= 1:
        scores.n[name] = int(count)


def _add_own(scores: Scores, path: Path, prefix: str) -> None:
    leaves = _leaves(read_object(path), prefix)
    for name, leaf in leaves.items():
        if type(leaf) in (int, float):
            beside = "".join(name.rpartition("/")[:2])
            count = leaves.get(f"{name}_n", leaves.get(f"{beside}n", leaves.get("n")))
            _keep(scores, name, leaf, leaves.get(f"{name}_stderr"), None if is_about_noise(name, leaves) else count)
        elif isinstance(leaf, str) and samples.QUOTED_NUMBER.fullmatch(leaf):
            scores.warnings.append(f"{path}: {name} is the text {leaf!r}, and was left out. Write it as a number")
        elif leaf is None or (isinstance(leaf, str) and _NO_NUMBER.fullmatch(leaf)):
            scores.warnings.append(f"{path}: {name} is {'null' if leaf is None else repr(leaf)}, and was left out")


def _note_tasks(scores: Scores, runs: dict[str, tuple[Path, Any]], path: Path, content: dict[str, Any]) -> None:
    """`runs` has each task's file and number of shots. A second try of the same run is no cause for a warning."""
    shots, replaced = _leaves(content.get("n-shot"), ""), {}
    for task in {name.rpartition("/")[0] for name in _leaves(content.get("results"), "")}:
        earlier, its_shots = runs.get(task, (path, shots.get(task)))
        if earlier.parent != path.parent or its_shots != shots.get(task):
            replaced[task] = earlier
        runs[task] = path, shots.get(task)
    if replaced:
        scores.warnings.append(
            f"{replaced[min(replaced)]} has {min(replaced)} as the later {path} does, and was left out. "
            "Give each setting of a task a sweep of its own"
        )


def _add_lm_eval(scores: Scores, content: dict[str, Any]) -> None:
    results, counts = _leaves(content.get("results"), ""), _leaves(content.get("n-samples"), "")
    for name, leaf in results.items():
        is_count = name.endswith(("/sample_len", "/samples")) or "/sample_count/" in name
        if type(leaf) in (int, float) and "_stderr" not in name and not is_count:
            (task, _, own), (metric, comma, filtered) = name.rpartition("/"), name.partition(",")
            count = results.get(f"{task}/sample_count/{own}", results.get(f"{task}/sample_len"))
            stderr = results.get(f"{metric}_stderr{comma}{filtered}")
            _keep(scores, name.removesuffix(",none"), leaf, stderr, count or counts.get(f"{task}/effective"))
    stated = _leaves(content.get("higher_is_better"), "")
    scores.is_lower |= {name: not higher for name, higher in stated.items() if isinstance(higher, bool)}


def _add_samples(scores: Scores, name: str, found: Samples, own_file: Path | None = None) -> None:
    values = [sample.value for sample in found.values()]
    if own_file and name not in scores.metrics:
        scores.metrics[name] = fmean(values)
    if name not in scores.metrics:
        return
    if scale := samples.scale_to(scores.metrics[name], found):
        if len(values) > 1:
            scores.stderr.setdefault(name, scale * stdev(values) / math.sqrt(len(values)))
    elif not samples.is_perplexity(scores.metrics[name], found):
        if own_file:
            scores.warnings.append(
                f"{name} is {scores.metrics[name]:g}, but its mean in {own_file} is {fmean(values):g}. "
                "Those samples were not used"
            )
        return
    scores.samples[name], scores.n[name] = found, len(found)


def _tasks_of(group: str, groups: dict[str, list[str]]) -> list[str]:
    others = {name: members for name, members in groups.items() if name != group}
    return [task for member in groups.get(group, ()) for task in _tasks_of(member, others)] or [group]


def _add_groups(scores: Scores, groups: dict[str, list[str]]) -> None:
    """A group of lm-eval, such as mmlu, has the samples of all its tasks."""
    for name in scores.metrics.keys() - scores.samples.keys():
        group, _, metric = name.rpartition("/")
        parts = {task: scores.samples.get(f"{task}/{metric}", {}) for task in _tasks_of(group, groups)}
        if all(parts.values()):
            _add_samples(scores, name, {f"{task}/{key}": one for task in parts for key, one in parts[task].items()})


@contextmanager
def _reading(path: Path, scores: Scores) -> Iterator[None]:
    try:
        with os_errors(path):
            yield
    except MaterializeError as error:
        scores.warnings.append(f"{error.message}, and was left out")


def read_scores(folder: Path, with_texts: bool = False) -> Scores:
    """Of two lm-eval files, the later wins. If a command's own files lie in several folders, those tell them apart."""
    paths = sorted(map(Path, list_files(folder)), key=lambda path: path.name)
    homes = {path.parent for path in paths if path.name == _OWN_FILE}
    sample_homes = {path.parent for path in paths if path.name == samples.OWN_FILE}
    scores, lm_eval_samples = Scores(), {}
    groups: dict[str, list[str]] = {}
    runs: dict[str, tuple[Path, Any]] = {}
    for path in paths:
        with _reading(folder / path, scores):
            if path.name == _OWN_FILE:
                _add_own(scores, folder / path, "/".join(path.parent.parts) if len(homes) > 1 else "")
            elif _LM_EVAL_FILE.fullmatch(path.name):
                _add_lm_eval(scores, content := read_object(folder / path))
                _note_tasks(scores, runs, folder / path, content)
                members = _leaves(content.get("group_subtasks"), "")
                groups |= {name: list(map(str, tasks)) for name, tasks in members.items() if isinstance(tasks, list)}
            elif match := samples.LM_EVAL_FILE.fullmatch(path.name):
                lm_eval_samples[match["task"]] = folder / path
    for task, path in lm_eval_samples.items():
        with _reading(path, scores):
            for name, found in samples.read_lm_eval(path, task, with_texts).items():
                _add_samples(scores, name, found)
    _add_groups(scores, groups)
    for home in sorted(sample_homes):
        with _reading(path := folder / home / samples.OWN_FILE, scores):
            prefix = home.parts if len(homes) > 1 or len(sample_homes) > 1 else ()
            for name, found in samples.read_own(path, with_texts, scores.warnings).items():
                _add_samples(scores, "/".join((*prefix, name)), found, path)
    if not scores.metrics:
        scores.warnings.append(
            f"the command left no scores in {folder}. Have it write metrics.json, samples.jsonl or lm-eval's "
            "results into {results}"
        )
    return scores
