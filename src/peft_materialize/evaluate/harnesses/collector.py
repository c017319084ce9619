"""Takes what the readers find, and matches each stated score with the samples that it follows from."""

import hashlib
import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec.structs import replace

from peft_materialize.common.findings import Finding, finding
from peft_materialize.evaluate.results.directions import lower_by_name
from peft_materialize.evaluate.results.scores import (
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
_LOSS = re.compile(r"(?<!hamming_)(?<!one_)loss|nll|log_?p|likelihood|loglik|perplexity|ppl|bpb|bits_|entropy|\bkl")
_DOZENS = 24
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
        self._places: dict[Id, int] = {}
        self._hashes = {kind: array("Q") for kind in ("asked", "prompt", "expected", "group")}
        self._columns: dict[str, tuple[array[int], array[float], array[float]]] = {}
        self._failed = array("q")
        self.likelihoods: dict[Id, float] = {}  # behind a multiple choice's right or wrong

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
    by_lost_lines = (100 if is_percent else 1) * float(np.ptp(finite)) * max(0.02, 1 / len(finite))
    return found if abs(found.value - stated.value) <= by_lost_lines else None


def _loss_digest(values: Sequence[float]) -> str | None:
    """None unless there are so many, and so varied, that two models would not share them all."""
    distinct = {value for value in values if math.isfinite(value) and not value.is_integer()}
    precise = sum(value != round(value, 4) for value in distinct)
    if len(distinct) >= _DOZENS or (len(values) >= _DOZENS and precise >= 5):
        return hashlib.sha256(np.sort(values).tobytes()).hexdigest()[:32]
    return None


class Collector:
    def __init__(self, folder: Path, names: Sequence[str], answers: IO[str]) -> None:
        self.folder, self.names, self._answers = folder, names, answers
        self._stated: dict[str, Score] = {}
        self._groups: dict[str, list[str]] = {}
        self._tables: dict[str, Table] = {}
        self._runs: dict[str, tuple[Path, object]] = {}
        self._findings: list[Finding] = []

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
        stated = self._stated.get(name)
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
        metrics, losses = dict(self._stated), defaultdict[str, list[float]](list)
        for table in self._tables.values():
            losses[table.task] += table.likelihoods.values()
            for name, samples in table.samples().items() if table.lines else ():
                if score := self._with_samples(name, samples, table):
                    metrics[name] = score
                if score and _LOSS.search(name.lower().rpartition("/")[2]):
                    losses[name] += samples.values.tolist()
                is_grouped = score and score.samples and len(np.unique(samples.questions)) < table.lines
                if is_grouped and table.are_all_metrics:
                    said = f"{table.lines} samples are tries at {len(np.unique(samples.questions))} questions"
                    self.report("tries-grouped", f"{table.task}: {said}" if table.task else said)
        for name in self._groups:
            self._add_group(name, metrics)
        digests = {name: digest for name, values in losses.items() if (digest := _loss_digest(values))}
        return Scores(metrics, list(dict.fromkeys(self._findings)), digests)
