"""Takes what the readers find, and matches each stated score with the samples that it follows from."""

import hashlib
import json
import math
import re
from array import array
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec.structs import replace

from peft_materialize.common.findings import Finding, finding
from peft_materialize.evaluate.results.directions import lower_by_name
from peft_materialize.evaluate.results.scores import (
    AnswerCounts,
    Formula,
    Hashes,
    Id,
    Samples,
    Score,
    Scores,
    from_samples,
    group_of,
    hash_of,
)

_TEXT_KEPT = 400
_LOST_LINES = 0.02  # the share of a samples file that may be missing, and the rest still be used
_LOSS = re.compile(r"(?<!hamming_)(?<!one_)loss|nll|log_?p|likelihood|loglik|perplexity|ppl|bpb|bits_|entropy|\bkl")
_OF_REFERENCE = re.compile(r"(?<![a-z])(ref|reference|teacher|base|baseline)(?![a-z])")
_DOZENS = 24
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in the repr of a function, which differs from run to run
_WITHOUT_LOSS: tuple[Formula, ...] = ("mean", "percent")


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e150  # so that its square is finite too


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no terminal or page can."""
    return text.encode(errors="replace").decode()


class Table:
    """The lines of one task. Those that share an id are tries at one question, and count as their mean."""

    def __init__(self, task: str, answers: IO[str], are_all_metrics: bool) -> None:
        self.task, self.are_all_metrics, self._answers = encodable(task), are_all_metrics, answers
        self.lines = 0
        self.has_line_for_each_filter = False
        self._places: dict[Id, int] = {}
        self._hashes = {kind: array("Q") for kind in ("asked", "prompt", "expected", "group")}
        self._columns: dict[str, tuple[array[int], array[float], array[float]]] = {}
        self._failed = array("q")
        self.likelihoods: dict[Id, float] = {}  # behind a multiple choice's right or wrong
        self.answer_counts = AnswerCounts()

    def __len__(self) -> int:
        """The number of distinct ids."""
        return len(self._places)

    @property
    def samples_listed(self) -> int:
        """The number to set against a stated count, in which each try may be a sample."""
        return len(self) if self.has_line_for_each_filter else self.lines

    def count_answer(self, text: str, is_cut_off: bool | None = None, token_limit: Any = None) -> None:
        """Count a generated answer. `is_cut_off` is None if the harness does not log why it ended."""
        counts = self.answer_counts
        self.answer_counts = AnswerCounts(
            counts.total + 1,
            counts.empty + (not text.strip()),
            counts.cut_off if is_cut_off is None else (counts.cut_off or 0) + is_cut_off,
            token_limit if type(token_limit) is int and 0 < token_limit < 2**63 else counts.token_limit,
        )

    def add(
        self,
        id: Any,
        values: Mapping[str, Any],
        texts: tuple[str, str, str],
        *,
        asked: object = None,
        prompt: object = None,
        group: object = None,
        failed: bool = False,
    ) -> None:
        """A value is a number, None, or a log-likelihood with its size. `texts` are the prompt, answer and expected.

        `prompt` is all that the model saw, if that is more than the text. `asked` replaces it in telling whether two
        rows had the same sample. `group` is the harness's own id of the question. A try that `failed` has None for
        each metric that it lacks, also for those that only later lines have.
        """
        key = id if type(id) is int and abs(id) < 2**63 else encodable(id if type(id) is str else json.dumps(id))
        self.lines += 1
        if key not in self._places:
            self._places[key] = len(self._places)
            seen = hash_of(prompt or texts[0]) if prompt or texts[0] else 0
            self._hashes["asked"].append(seen if asked is None else hash_of(asked))
            self._hashes["prompt"].append(seen)
            self._hashes["expected"].append(hash_of(texts[2]))
            self._hashes["group"].append(0 if group is None else hash_of(self.task, "question", str(group)))
            if any(texts):
                shown = texts[0][-_TEXT_KEPT:], texts[1].strip()[:_TEXT_KEPT], texts[2][:_TEXT_KEPT]
                print(json.dumps([self.task, key, *shown]), file=self._answers)
        for name, value in ({**dict.fromkeys(self._columns), **values} if failed else values).items():
            number, size = value if isinstance(value, tuple) else (value, 1)
            if name not in self._columns:
                count = len(self._failed)
                self._columns[name] = self._failed[:], array("d", [math.nan] * count), array("d", [1] * count)
            places, numbers, sizes = self._columns[name]
            places.append(self._places[key])
            is_huge = number is not None and abs(number) >= 1e150
            numbers.append(
                math.nan if number is None else (math.inf if number > 0 else -math.inf) if is_huge else number
            )
            sizes.append(size)
        if failed:
            self._failed.append(self._places[key])

    def keep_only(self, names: Container[str]) -> None:
        self._columns = {name: column for name, column in self._columns.items() if name in names}

    def _questions(self, keys: Hashes) -> Hashes:
        """Ids are one question if the harness says so, or if they have one prompt and one expected answer.

        A prompt tells nothing if all samples have it, or if its expected answers differ, as in a task on images.
        """
        prompts, expected, groups = (np.array(self._hashes[kind]) for kind in ("prompt", "expected", "group"))
        distinct, first, which = np.unique(prompts, return_index=True, return_inverse=True)
        is_ambiguous = np.bincount(which, expected != expected[first][which]) > 0
        tells = (prompts != 0) & ~is_ambiguous[which] & (len(distinct) > 1)
        is_shared = np.bincount(which)[which] > 1
        by_prompt = prompts ^ np.uint64(hash_of(self.task))
        return np.where(groups != 0, groups, np.where(tells & is_shared, by_prompt, keys))

    def samples(self) -> dict[str, Samples]:
        """By metric, in the order of their keys."""
        ids, count = list(self._places), len(self._places)
        keys = np.array([hash_of(self.task, str(one)) for one in ids], np.uint64)
        hashes, found = (keys, np.array(self._hashes["asked"]), self._questions(keys)), {}
        for name, column in self._columns.items():
            places, values, sizes = (np.array(part) for part in column)
            tries, unscored = np.bincount(places, minlength=count), np.isnan(values)
            if (is_lower := lower_by_name(name)) is not None and (finite := values[np.isfinite(values)]).size:
                # A failed try counts as the worst one. If all of an id's tries failed, it stays unscored.
                has_other = np.bincount(places, ~unscored, count)[places] > 0
                values[unscored & has_other] = finite.max() if is_lower else finite.min()
            with np.errstate(invalid="ignore"):
                means = [np.bincount(places, part, count) / tries for part in (values, sizes)]
            found[encodable(name)] = Samples(self.task, ids, *hashes, *means).take(np.argsort(keys))
        return found


def _rounding_of(value: float) -> float:
    """How far a command's rounding may have moved this score."""
    decimals = len(f"{value:.12f}".rstrip("0").partition(".")[2])
    return 0.0501 if value > 1 and decimals <= 1 else 0.5001 * 10.0 ** -max(decimals, 2)


def _fitted(stated: Score, samples: Samples) -> Score | None:
    """The score with the samples that it follows from. A few lines may be missing, as when a logger lost one."""
    losses = replace(samples, values=-samples.values)
    exact = [from_samples(samples, formula) for formula in _WITHOUT_LOSS]
    for found in exact:
        if math.isclose(found.value, stated.value, rel_tol=1e-6, abs_tol=_rounding_of(stated.value)):
            return found
    for found in (from_samples(losses, "perplexity"), from_samples(losses, "bits")):
        if found.value > 0 and math.isclose(found.value, stated.value, rel_tol=1e-6):
            return found
    is_percent = abs(stated.value - exact[1].value) < abs(stated.value - exact[0].value) and stated.value > 1
    found, finite = exact[is_percent], samples.values[np.isfinite(samples.values)]
    by_lost_lines = (100 if is_percent else 1) * float(np.ptp(finite)) * max(_LOST_LINES, 1 / len(finite))
    return found if abs(found.value - stated.value) <= by_lost_lines else None


def _loss_digest(values: Sequence[float]) -> str | None:
    """None unless there are so many, and so varied, that two models would not share them all."""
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
        self.folder, self.names, self._answers = folder, names, answers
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
            text = _ADDRESS.sub("", value if isinstance(value, str) else json.dumps(value, sort_keys=True))
            described[name] = text if re.fullmatch(r"[\w.+-]{1,20}", text, re.ASCII) else f"#{hash_of(text):016x}"
        self._task_settings[encodable(task)] = described

    def report(self, code: str, message: str) -> None:
        self._findings.append(finding(code, encodable(message)))

    def task_ran(self, task: str, path: Path, settings: object = None) -> None:
        """A second try with the same settings, into the same folder, is no finding."""
        earlier, its_settings = self._runs.get(task, (path, settings))
        if earlier.parent != path.parent or its_settings != settings:
            self.report("task-repeated", f"{earlier} has {task} as the later {path} does, and was left out")
        self._runs[task] = path, settings

    def score(self, name: str, value: Any, stderr: Any = None, n: Any = None, is_lower: bool | None = None) -> None:
        self._stated.pop(name := encodable(name), None)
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
        """A stated score that should be a mean of these others."""
        self._groups[encodable(name)] = list(map(encodable, members))

    def table(self, task: str, are_all_metrics: bool = False) -> Table:
        """Unless they `are_all_metrics`, its columns only back the scores that were stated."""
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
        if not (finite := int(np.isfinite(samples.values).sum())):
            if not stated and table.are_all_metrics:
                self.report("metric-left-out", f"{name} is finite in none of its samples, and was left out")
            return stated
        if not stated and not table.are_all_metrics:
            return None
        if not (found := _fitted(stated, samples) if stated else from_samples(samples)):
            assert stated
            mean = from_samples(samples)
            if not table.are_all_metrics:  # a harness's score that is no mean, such as a median
                return stated
            self.report("samples-unused", f"{name} is {stated.value:g}, but the mean of its samples is {mean.value:g}")
            # The stated error may take tries for questions, so the samples' own is the least that is believed.
            return replace(stated, stderr=stated.stderr and max(stated.stderr, mean.stderr or 0), n=mean.n)
        if finite < len(samples.ids):
            self.report("samples-missing", f"{name} is a finite number in only {finite} of {len(samples.ids)} samples")
        if not stated:
            return found
        is_grouped = found.n != finite or (table.are_all_metrics and table.lines != len(samples.ids))
        stderr = stated.stderr if stated.stderr is not None else found.stderr
        stderr = max(stderr or 0, found.stderr or 0) if is_grouped and found.stderr is not None else stderr
        return replace(found, value=stated.value, stderr=stderr, is_lower=stated.is_lower)

    def _is_subset(self, stated: Score, samples: Samples) -> bool:
        """Whether the harness scored just these samples, though it states the count of the whole task."""
        return not self.counts_are_exact and math.isclose(samples.evaluate("mean")[0], stated.value, rel_tol=1e-9)

    def _add_group(self, name: str, metrics: dict[str, Score]) -> None:
        members = [member for member in self._groups[name] if member in metrics]
        if not members or not (stated := metrics.get(name)):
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
                    said = f"{table.lines} samples are tries at {len(np.unique(samples.questions))} questions"
                    self.report("tries-grouped", f"{table.task}: {said}" if table.task else said)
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
