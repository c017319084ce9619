"""Takes what the readers find, and matches each stated score with the samples that it follows from."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec.structs import replace

from peft_materialize.common.findings import Finding, finding
from peft_materialize.evaluate.results.directions import lower_by_name
from peft_materialize.evaluate.results.scores import (
    AnswerCounts,
    Formula,
    Samples,
    Score,
    Scores,
    from_samples,
    group_of,
    hash_of,
)

from .table import LARGEST_NUMBER, Table, encodable

_LOST_LINES = 0.02  # the share of a samples file that may be missing, and the rest still be used
_LOSS = re.compile(r"(?<!hamming_)(?<!one_)loss|nll|log_?p|likelihood|loglik|perplexity|ppl|bpb|bits_|entropy|\bkl")
_OF_REFERENCE = re.compile(r"(?<![a-z])(ref|reference|teacher|base|baseline)(?![a-z])")
_DOZENS = 24
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in the repr of a function, which differs from run to run
_WITHOUT_LOSS: tuple[Formula, ...] = ("mean", "percent")


def is_number(value: Any) -> bool:
    """Whether a logged value is a finite number, and no boolean."""
    return type(value) in (int, float) and abs(value) < LARGEST_NUMBER


def _rounding_of(value: float) -> float:
    """Return how far a command's rounding may have moved this score."""
    decimals = len(f"{value:.12f}".rstrip("0").partition(".")[2])
    return 0.0501 if value > 1 and decimals <= 1 else 0.5001 * 10.0 ** -max(decimals, 2)


def _fitted(stated: Score, samples: Samples) -> Score | None:
    """Return the score that the samples give, if it is the stated one. A few lines may be missing."""
    losses = replace(samples, values=-samples.values)
    exact = [from_samples(samples, formula) for formula in _WITHOUT_LOSS]
    for found in exact:
        if math.isclose(found.value, stated.value, rel_tol=1e-6, abs_tol=_rounding_of(stated.value)):
            return found
    for found in (from_samples(losses, "perplexity"), from_samples(losses, "bits")):
        if found.value > 0 and math.isclose(found.value, stated.value, rel_tol=1e-6):
            return found
    is_percent = abs(stated.value - exact[1].value) < abs(stated.value - exact[0].value) and stated.value > 1
    found = exact[is_percent]
    finite = samples.values[np.isfinite(samples.values)]
    by_lost_lines = (100 if is_percent else 1) * float(np.ptp(finite)) * max(_LOST_LINES, 1 / len(finite))
    return found if abs(found.value - stated.value) <= by_lost_lines else None


def _loss_digest(values: Sequence[float]) -> str | None:
    """Return a digest of the losses, if they are so many, and so varied, that two models would not share them."""
    distinct = {value for value in values if math.isfinite(value) and not value.is_integer()}
    precise = sum(value != round(value, 4) for value in distinct)
    if len(distinct) >= _DOZENS or (len(values) >= _DOZENS and precise >= 5):
        return hashlib.sha256(np.sort(values).tobytes()).hexdigest()[:32]
    return None


def _is_own_loss(metric: str) -> bool:
    """Whether the metric is a loss of the evaluated model, and not of a reference model, as DPO logs."""
    name = metric.lower().rpartition("/")[2]
    return bool(_LOSS.search(name)) and not _OF_REFERENCE.search(name)


def _all_values(metrics: Mapping[str, Samples]) -> list[bytes]:
    """Return a digest of each metric that is known to measure the model, unlike a timing, which no cache repeats."""
    judged = sorted(name for name in metrics if lower_by_name(name) is not None and "latency" not in name)
    return [hashlib.sha256(metrics[name].values.tobytes()).digest() for name in judged]


class Collector:
    """Gathers the stated scores, groups and samples of one evaluation's files."""

    def __init__(self, folder: Path, names: Sequence[str], answers: IO[str]) -> None:
        self.folder = folder
        self.names = names  # of all its score files
        self._answers = answers  # gets each sample's texts
        self._stated: dict[str, Score] = {}
        self._groups: dict[str, list[str]] = {}
        self._tables: dict[str, Table] = {}
        self._runs: dict[str, tuple[Path, object]] = {}
        self._findings: list[Finding] = []
        self.default_token_limit: int | None = None  # of the answers whose own log gives none
        self.counts_are_exact = True  # whether a stated count is that of the samples that were scored
        self._harnesses: dict[str, str] = {}
        self._task_settings: dict[str, dict[str, str]] = {}

    def harness_ran(self, name: str, version: Any) -> None:
        """Note the harness's version, if its log gives one."""
        if version and version != "?":
            self._harnesses[name] = encodable(str(version))[:80]

    def describe_task(self, task: str, settings: Mapping[str, Any]) -> None:
        """Note the settings that decide what a task asks. A long one, such as a prompt's template, is hashed."""
        described = {}
        for name, value in settings.items():
            text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            text = _ADDRESS.sub("", text)
            if not re.fullmatch(r"[\w.+-]{1,20}", text, re.ASCII):
                text = f"#{hash_of(text):016x}"
            described[name] = text
        self._task_settings[encodable(task)] = described

    def report(self, code: str, message: str) -> None:
        """Add a finding about these files."""
        self._findings.append(finding(code, encodable(message)))

    def task_ran(self, task: str, path: Path, settings: object = None) -> None:
        """Report a task that ran twice. A retry with the same settings, into the same folder, is no finding."""
        earlier, its_settings = self._runs.get(task, (path, settings))
        if earlier.parent != path.parent or its_settings != settings:
            self.report("task-repeated", f"{earlier} has {task} as the later {path} does, and was left out")
        self._runs[task] = path, settings

    def score(self, name: str, value: Any, stderr: Any = None, n: Any = None, is_lower: bool | None = None) -> None:
        """Add a score that the harness states. It replaces an earlier one of that name."""
        name = encodable(name)
        self._stated.pop(name, None)
        if type(value) not in (int, float) or not abs(value) < 1e300:
            self.report("metric-left-out", f"{name} is {json.dumps(value)[:60]}, and was left out")
            return
        self._stated[name] = Score(
            value if abs(value) < 2**63 else float(value),
            float(stderr) if is_number(stderr) and stderr >= 0 else None,
            int(n) if is_number(n) and 1 <= n < 2**63 else None,
            is_lower,
        )

    def group(self, name: str, members: Sequence[str]) -> None:
        """Note that a stated score should be a mean of these others."""
        self._groups[encodable(name)] = list(map(encodable, members))

    def table(self, task: str, are_all_metrics: bool = False) -> Table:
        """Start a task's table. Unless they `are_all_metrics`, its columns only back the stated scores."""
        self._tables[task] = Table(task, self._answers, are_all_metrics)
        return self._tables[task]

    def _with_samples(self, name: str, samples: Samples, table: Table) -> Score | None:
        """Return the metric's score, joined with its samples if they give the stated value."""
        stated = self._stated.get(name)
        if stated and stated.n and table.samples_listed < stated.n and not self._is_subset(stated, samples):
            self.report(
                "samples-cut-short", f"{name} was scored on {stated.n} samples, and its file has {table.samples_listed}"
            )
            if table.samples_listed < (1 - _LOST_LINES) * stated.n - 1:
                return stated  # so few samples would stand for neither the score nor its noise
        finite = int(np.isfinite(samples.values).sum())
        if not finite:
            if not stated and table.are_all_metrics:
                self.report("metric-left-out", f"{name} is finite in none of its samples, and was left out")
            return stated
        if not stated and not table.are_all_metrics:
            return None
        found = _fitted(stated, samples) if stated else from_samples(samples)
        if not found:
            assert stated
            mean = from_samples(samples)
            if not table.are_all_metrics:  # a harness's score that is no mean, such as a median
                return stated
            self.report("samples-unused", f"{name} is {stated.value:g}, but the mean of its samples is {mean.value:g}")
            # The stated standard error may treat repeated attempts as independent, and so be too small.
            return replace(stated, stderr=stated.stderr and max(stated.stderr, mean.stderr or 0), n=mean.n)
        if finite < len(samples.ids):
            self.report("samples-missing", f"{name} is a finite number in only {finite} of {len(samples.ids)} samples")
        if not stated:
            return found
        is_grouped = found.n != finite or (table.are_all_metrics and table.lines != len(samples.ids))
        stderr = stated.stderr if stated.stderr is not None else found.stderr
        if is_grouped and found.stderr is not None:
            stderr = max(stderr or 0, found.stderr)
        return replace(found, value=stated.value, stderr=stderr, is_lower=stated.is_lower)

    def _is_subset(self, stated: Score, samples: Samples) -> bool:
        """Whether the harness scored just these samples, though it states the count of the whole task."""
        return not self.counts_are_exact and math.isclose(samples.evaluate("mean")[0], stated.value, rel_tol=1e-9)

    def _add_group(self, name: str, metrics: dict[str, Score]) -> None:
        """Give the stated score its members, if it is their mean, by size or not."""
        members = [member for member in self._groups[name] if member in metrics]
        stated = metrics.get(name)
        if not members or not stated:
            return
        for by_size in (True, False):
            mean = group_of(members, metrics, by_size)
            if math.isclose(mean.value, stated.value, rel_tol=1e-6, abs_tol=2e-4):
                is_lower = mean.is_lower if stated.is_lower is None else stated.is_lower
                stderr = mean.stderr if stated.stderr is None else stated.stderr
                metrics[name] = replace(mean, value=stated.value, stderr=stderr, is_lower=is_lower)
                return

    def scores(self) -> Scores:
        """Return all that the readers found."""
        metrics = dict(self._stated)
        digests = {}
        for table in self._tables.values():
            losses = {"likelihoods": list(table.likelihoods.values())}
            table_samples = table.samples() if table.lines else {}
            for name, samples in table_samples.items():
                if score := self._with_samples(name, samples, table):
                    metrics[name] = score
                if score and _is_own_loss(name):
                    losses[name] = samples.values.tolist()
                is_grouped = score and score.samples and len(np.unique(samples.questions)) < table.lines
                if is_grouped and table.are_all_metrics:
                    message = f"{table.lines} samples are tries at {len(np.unique(samples.questions))} questions"
                    self.report("tries-grouped", f"{table.task}: {message}" if table.task else message)
            # A cache repeats every column. One column alone may be a reference model's, and so the same in all rows.
            by_column = {name: digest for name, values in losses.items() if (digest := _loss_digest(values))}
            if by_column:
                label = table.task if "likelihoods" in by_column else min(by_column)
                digests[label] = f"{hash_of(sorted(by_column.items()), _all_values(table_samples)):016x}"
        for name in self._groups:
            self._add_group(name, metrics)
        answers = sum((table.answer_counts for table in self._tables.values()), AnswerCounts())
        answers = replace(answers, token_limit=answers.token_limit or self.default_token_limit)
        findings = list(dict.fromkeys(self._findings))
        return Scores(
            metrics, findings, digests, self._harnesses, self._task_settings, answers if answers.total else None
        )
