"""A command's own metrics.json and samples.jsonl. If they lie in several subfolders, those tell them apart."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from peft_materialize.common.files.text import read_object
from peft_materialize.evaluate.results.directions import is_metric_name, lower_by_name
from peft_materialize.evaluate.results.scores import is_about_noise

from .collector import Collector
from .files import json_lines, leaves, text_of

METRICS = "metrics.json"
SAMPLES = "samples.jsonl"
_PROMPTS = ("prompt", "question", "input")
_ANSWERS = ("output", "response", "completion", "prediction", "answer")
_EXPECTED = ("target", "expected", "reference", "label", "gold")
_QUESTIONS = ("question_id", "group_id", "problem_id")
_BESIDE_PROMPT = ("doc_hash", "prompt_hash", "target_hash", "image", "images", "image_path", "audio", "video")
_NO_METRICS = {"id", "max_tokens", *_PROMPTS, *_ANSWERS, *_EXPECTED, *_QUESTIONS, *_BESIDE_PROMPT}
_HOLD_METRICS = ("scores/", "metrics/", "rewards/")
_QUOTED = re.compile(r"\s*([-+]?\d+([.,]\d+)?(e[-+]?\d+)?\s*%?|true|false)\s*", re.IGNORECASE)
_NO_NUMBER = re.compile(r"\s*(n/?a|nan|none|null|-?inf(inity)?|error|failed|-*)\s*", re.IGNORECASE)


def _prefix(collector: Collector, path: Path) -> str:
    """Return the subfolder to put before a file's metrics, if there are several files like it."""
    counts = Counter(Path(name).name for name in collector.names)
    is_one_of_several = counts[METRICS] > 1 or counts[path.name] > 1
    return "/".join(path.parent.relative_to(collector.folder).parts) if is_one_of_several else ""


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_numbers, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float)


def _report_unread(collector: Collector, path: Path, name: str, what: str) -> None:
    """Report a field that gives no score. That is a doubt if its name is a metric's, and else a note."""
    code = "metric-left-out" if is_metric_name(name) else "field-ignored"
    collector.report(code, f"{name} in {path.name} is {what}, and was left out")


def read_metrics(collector: Collector, path: Path) -> None:
    """Add each number of a metrics.json, with the standard error and the count that stand beside it."""
    found = leaves(read_object(path), _prefix(collector, path))
    for name, leaf in found.items():
        is_bad_number = leaf is None or (
            isinstance(leaf, str) and (_QUOTED.fullmatch(leaf) or _NO_NUMBER.fullmatch(leaf))
        )
        if type(leaf) in (int, float) or is_bad_number:
            beside = "".join(name.rpartition("/")[:2])
            count = found.get(f"{name}_n", found.get(f"{beside}n", found.get("n")))
            if is_about_noise(name, found):
                count = None
            collector.score(name, leaf, found.get(f"{name}_stderr"), count)
        elif _holds_numbers(leaf):
            _report_unread(collector, path, name, "a list" if isinstance(leaf, list) else "true or false")


def _first(line: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((line[name] for name in names if name in line), None)


def _is_metric(name: str) -> bool:
    """Whether a nested number is a metric. It may instead be a part of the question, or a count of tokens."""
    return name.startswith(_HOLD_METRICS) or is_metric_name(name.rpartition("/")[2])


def read_samples(collector: Collector, path: Path) -> None:
    """Add each line of a samples.jsonl. Every field that is a number in some line is a metric."""
    prefix = _prefix(collector, path)
    table = collector.table(prefix, are_all_metrics=True)
    scored = set()
    unread = {}  # for each field that holds numbers and is no metric, what it is
    quoted: Counter[str] = Counter()  # for each field, in how many lines it is a number in quotes
    start = f"{prefix}/" if prefix else ""
    for number, line in json_lines(path):
        if line.get("id") is None:
            collector.table(prefix)  # a new table, which drops the lines so far
            collector.report("samples-unused", f"{path}, line {number}, has no id")
            return
        values: dict[str, Any] = {}
        for name, value in leaves({name: line[name] for name in line if name not in _NO_METRICS}).items():
            if isinstance(value, int | float) and (name in line or _is_metric(name)):
                scored.add(name)
                values[start + name] = value
            elif isinstance(value, str) and _QUOTED.fullmatch(value):
                quoted[name] += 1
            elif name not in unread and _holds_numbers(value):
                unread[name] = "a list" if isinstance(value, list) else "nested"
            elif value is None and lower_by_name(name) is False:
                unread.setdefault(name, "null")
            if name in scored or value is None or (isinstance(value, str) and _NO_NUMBER.fullmatch(value)):
                values.setdefault(start + name, None)  # a later line may show that it is a metric
        texts = (text_of(_first(line, _PROMPTS)), text_of(_first(line, _ANSWERS)), text_of(_first(line, _EXPECTED)))
        if any(name in line for name in _ANSWERS):
            reason = line.get("finish_reason")
            is_cut_off = None if reason is None else reason == "length"
            table.count_answer(texts[1], is_cut_off, line.get("max_tokens"))
        seen = [text_of(line[name]) for name in (*_PROMPTS, *_BESIDE_PROMPT) if line.get(name)]
        error = line.get("error")
        failed = isinstance(error, str | dict) and bool(error)
        table.add(line["id"], values, texts, prompt=seen, group=_first(line, _QUESTIONS), failed=failed)
    table.keep_only({start + name for name in scored})
    for name, count in quoted.items():
        if name not in scored and (count == table.lines or is_metric_name(name)):
            collector.report("metric-left-out", f"{name} in {path.name} is text, and was left out")
    for name in sorted(unread.keys() - scored):
        _report_unread(collector, path, name, unread[name])


FILES = ((r"metrics\.json", read_metrics), (r"samples\.jsonl", read_samples))
