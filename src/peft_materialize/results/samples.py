"""Per-sample results: a command's samples.jsonl, and lm-eval's own sample files."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..errors import MaterializeError, os_errors
from ..storage.text import decode

OWN_FILE = "samples.jsonl"
LM_EVAL_FILE = re.compile(r"samples_(?P<task>.+)_\d{4}-\d\d-\d\dT[\d.-]+\.jsonl")
_PROMPTS = ("prompt", "question", "input")
_ANSWERS = ("output", "response", "completion", "prediction", "answer")
_TARGETS = ("target", "expected", "reference", "label", "gold")
_HASHES = ("doc_hash", "prompt_hash", "target_hash")
_NO_METRICS = {"id", *_PROMPTS, *_ANSWERS, *_TARGETS, *_HASHES}
QUOTED_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?(e[-+]?\d+)?\s*%?\s*")


@dataclass(frozen=True, slots=True)
class Sample:
    value: float
    asked: int  # a hash of its prompt, valid within this process
    weight: float = 1.0  # for a perplexity, the words or bytes that `value` is the log-likelihood of
    texts: tuple[str, str, str] | None = None  # the prompt, the answer and the expected answer, if asked for


Samples = dict[str, Sample]  # by id


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e150  # so that its square is finite too


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with os_errors(path):
        lines = re.split(r"\r\n?|\n", decode(path.read_bytes(), path))
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise MaterializeError(f"{path}, line {number}, is not valid JSON") from error
            if not isinstance(row, dict):
                raise MaterializeError(f"{path}, line {number}, is not a JSON object")
            yield number, row


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _first(row: dict[str, Any], names: tuple[str, ...]) -> str:
    return next((_text(row[name]) for name in names if name in row), "")


def read_own(path: Path, with_texts: bool, warnings: list[str]) -> dict[str, Samples]:
    """By metric. Lines that share an id are several tries at one question, and count as their mean."""
    tries: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    quoted: Counter[str] = Counter()
    lines = 0
    for number, row in _rows(path):
        if row.get("id") is None:
            raise MaterializeError(f"{path}, line {number}, has no id")
        lines += 1
        asked = hash(tuple(_text(row.get(name)) for name in (*_PROMPTS, *_HASHES)))
        texts = (_first(row, _PROMPTS), _first(row, _ANSWERS), _first(row, _TARGETS)) if with_texts else None
        for name in (name for name in row if name not in _NO_METRICS):
            if type(value := row[name]) is bool or is_number(value):
                tries[name][_text(row["id"])].append(Sample(float(value), asked, texts=texts))
            elif isinstance(value, str) and QUOTED_NUMBER.fullmatch(value):
                quoted[name] += 1
    warnings += [
        f"{path}: {name} is text on every line, and was left out. If it is a metric, write it as a number"
        for name, count in quoted.items()
        if count == lines
    ]
    for name, by_id in tries.items():
        if (count := sum(map(len, by_id.values()))) < lines:
            warnings.append(f"{path}: {name} is a number on only {count} of {lines} lines. The rest were left out")
    if repeated := next((key for by_id in tries.values() for key, same in by_id.items() if len(same) > 1), None):
        warnings.append(f"{path}: ids such as {repeated} are repeated. The lines of each id count as one, their mean")
    return {name: {key: _joined(same) for key, same in by_id.items()} for name, by_id in tries.items()}


def _joined(same: list[Sample]) -> Sample:
    asked = hash(frozenset(sample.asked for sample in same))
    return Sample(fmean(sample.value for sample in same), asked, texts=same[0].texts)


def _lm_eval_texts(row: dict[str, Any]) -> tuple[str, str, str]:
    """For a multiple choice, the answer is the choice with the highest log-likelihood."""
    requests, answers = list(row["arguments"].values()), row["filtered_resps"]
    answer, target = _text(answers[0]), _text(row["target"])
    if len(requests) > 1 and isinstance(answers[0], list):
        choices = [_text(request["arg_1"]) for request in requests]
        answer = max(zip(choices, answers, strict=True), key=lambda pair: float(pair[1][0]))[0]
        target = choices[int(target)] if target.isdecimal() and int(target) < len(choices) else target
    return _text(requests[0]["arg_0"]), answer, target


def read_lm_eval(path: Path, task: str, with_texts: bool) -> dict[str, Samples]:
    """By metric, named as in lm-eval's results. Metrics whose samples are no numbers, such as BLEU, are left out."""
    found: dict[str, Samples] = defaultdict(dict)
    for number, row in _rows(path):
        try:
            asked = hash(tuple(row.get(name) for name in _HASHES))
            texts = _lm_eval_texts(row) if with_texts else None
            for metric in row["metrics"]:
                is_pair = metric in ("word_perplexity", "byte_perplexity", "bits_per_byte")
                value, weight = row[metric] if is_pair else (row[metric], 1)
                if type(value) is bool or is_number(value):
                    name = f"{task}/{metric},{row['filter']}".removesuffix(",none")
                    found[name][str(row["doc_id"])] = Sample(float(value), asked, float(weight), texts)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise MaterializeError(f"{path}, line {number}, is not as lm-eval writes it") from error
    return found


def mean_of(samples: Samples) -> float:
    return fmean(sample.value for sample in samples.values())


def scale_to(value: float, samples: Samples) -> float | None:
    """1 if the value is the samples' mean and 100 if it is that in per cent, to the digits that it was given with."""
    mean = mean_of(samples)
    decimals = len(f"{value:.12f}".rstrip("0").partition(".")[2])
    rounding = 0.5001 * 10.0 ** -max(decimals, 2)
    fits = [scale for scale in (1.0, 100.0) if math.isclose(scale * mean, value, rel_tol=1e-6, abs_tol=rounding)]
    is_percent = value > 1 and abs(100 * mean - value) <= 0.0501 and decimals <= 1
    return fits[0] if fits else 100.0 if is_percent else None


def is_perplexity(value: float, samples: Samples) -> bool:
    """Such a score is no mean, but it falls exactly when the mean of its samples' log-likelihoods rises."""
    weight = sum(sample.weight for sample in samples.values())
    if value <= 0 or weight <= 0:
        return False
    loss = -sum(sample.value for sample in samples.values()) / weight
    return any(math.isclose(loss, nats, rel_tol=1e-6) for nats in (math.log(value), value * math.log(2)))
