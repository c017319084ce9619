"""The samples of one task, as a reader adds them line by line."""

import json
import math
from array import array
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from peft_materialize.evaluate.results.directions import lower_by_name
from peft_materialize.evaluate.results.scores import AnswerCounts, Hashes, Id, Samples, hash_of

_TEXT_KEPT = 400  # characters of a prompt or an answer, for the report
LARGEST_NUMBER = 1e150  # its square is still finite


def encodable(text: str) -> str:
    """Replace any half of a surrogate pair, which JSON can hold, and no terminal or page can."""
    return text.encode(errors="replace").decode()


@dataclass
class _Column:
    """One metric's values, with an entry in each array for each try."""

    places: "array[int]" = field(default_factory=lambda: array("q"))  # of the try's id, among the table's ids
    values: "array[float]" = field(default_factory=lambda: array("d"))
    sizes: "array[float]" = field(default_factory=lambda: array("d"))

    def append(self, place: int, value: float | None, size: float = 1) -> None:
        if value is None:
            value = math.nan
        elif abs(value) >= LARGEST_NUMBER:
            value = math.inf if value > 0 else -math.inf
        self.places.append(place)
        self.values.append(value)
        self.sizes.append(size)


def _as_id(logged: Any) -> Id:
    if type(logged) is int and abs(logged) < 2**63:
        return logged
    return encodable(logged if type(logged) is str else json.dumps(logged))


class Table:
    """The lines of one task. Those that share an id are tries at one question, and count as their mean."""

    def __init__(self, task: str, answers: IO[str], are_all_metrics: bool) -> None:
        self.task = encodable(task)
        self.are_all_metrics = are_all_metrics  # otherwise its columns only back the scores that were stated
        self._answers = answers
        self.lines = 0
        self.has_line_for_each_filter = False
        self._places: dict[Id, int] = {}
        self._hashes = {kind: array("Q") for kind in ("asked", "prompt", "expected", "group")}
        self._columns: dict[str, _Column] = {}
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
        """Add one try.

        A value is a number, None, or a log-likelihood with its size. `texts` are the prompt, answer and expected.

        `prompt` is all that the model saw, if that is more than the text. `asked` replaces it in telling whether two
        rows had the same sample. `group` is the harness's own id of the question. A try that `failed` has None for
        each metric that it lacks, also for those that only later lines have.
        """
        sample_id = _as_id(id)
        self.lines += 1
        if sample_id not in self._places:
            self._add_question(sample_id, texts, asked, prompt, group)
        place = self._places[sample_id]
        if failed:
            values = {**dict.fromkeys(self._columns), **values}
        for name, value in values.items():
            if name not in self._columns:
                self._columns[name] = _Column()
                for failed_place in self._failed:
                    self._columns[name].append(failed_place, None)
            if isinstance(value, tuple):
                self._columns[name].append(place, *value)
            else:
                self._columns[name].append(place, value)
        if failed:
            self._failed.append(place)

    def _add_question(
        self, sample_id: Id, texts: tuple[str, str, str], asked: object, prompt: object, group: object
    ) -> None:
        prompt_text, answer, expected = texts
        self._places[sample_id] = len(self._places)
        prompt_hash = hash_of(prompt or prompt_text) if prompt or prompt_text else 0
        self._hashes["asked"].append(prompt_hash if asked is None else hash_of(asked))
        self._hashes["prompt"].append(prompt_hash)
        self._hashes["expected"].append(hash_of(expected))
        self._hashes["group"].append(0 if group is None else hash_of(self.task, "question", str(group)))
        if any(texts):
            shown = prompt_text[-_TEXT_KEPT:], answer.strip()[:_TEXT_KEPT], expected[:_TEXT_KEPT]
            print(json.dumps([self.task, sample_id, *shown]), file=self._answers)

    def keep_only(self, names: Container[str]) -> None:
        """Drop the columns that turned out to be no metrics."""
        self._columns = {name: column for name, column in self._columns.items() if name in names}

    def _questions(self, keys: Hashes) -> Hashes:
        """Return each id's question.

        Ids are one question if the harness says so, or if they have one prompt and one expected answer.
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
        """Return each metric's samples, in the order of their keys."""
        ids = list(self._places)
        count = len(ids)
        keys = np.array([hash_of(self.task, str(sample_id)) for sample_id in ids], np.uint64)
        hashes = keys, np.array(self._hashes["asked"]), self._questions(keys)
        found = {}
        for name, column in self._columns.items():
            places = np.array(column.places)
            values = np.array(column.values)
            sizes = np.array(column.sizes)
            tries = np.bincount(places, minlength=count)
            unscored = np.isnan(values)
            finite = values[np.isfinite(values)]
            is_lower = lower_by_name(name)
            if is_lower is not None and finite.size:
                # A failed try counts as the worst one. If all of an id's tries failed, it stays unscored.
                has_other = np.bincount(places, ~unscored, count)[places] > 0
                values[unscored & has_other] = finite.max() if is_lower else finite.min()
            with np.errstate(invalid="ignore"):
                means = [np.bincount(places, part, count) / tries for part in (values, sizes)]
            found[encodable(name)] = Samples(self.task, ids, *hashes, *means).take(np.argsort(keys))
        return found
