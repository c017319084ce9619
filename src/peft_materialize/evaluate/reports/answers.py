"""The answers that changed between a base and a checkpoint."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from peft_materialize.evaluate.results.rows import Row
from peft_materialize.evaluate.results.scores import Id, Samples, Score
from peft_materialize.evaluate.results.store import Texts, read_answers

_SHOWN = 10  # for each metric, of the better ones and of the worse


@dataclass
class Answer:
    """One sample, as the base and the checkpoint answered it."""

    task: str
    id: Id
    before: float
    after: float | None  # None: the checkpoint has no score for it
    texts_before: Texts = ("", "", "")
    texts_after: Texts = ("", "", "")

    @property
    def change(self) -> float:
        """The size of the change. An answer with no score has the largest."""
        return math.inf if self.after is None else abs(self.after - self.before)


@dataclass(frozen=True)
class Changed:
    """The answers of one metric that moved one way."""

    metric: str
    base: str
    name: str
    way: str  # "better" or "worse"
    count: int
    unscored: int  # of that count, those that the checkpoint failed on or left out
    total: int
    shown: list[Answer]  # the largest changes first


def _samples(metric: str, scores: Mapping[str, Score]) -> Iterator[tuple[str, Samples]]:
    """Yield the metric's samples, or for a group those of each member."""
    score = scores.get(metric)
    if score and score.samples:
        yield metric, score.samples
    for member in score.members if score else ():
        yield from _samples(member, scores)


def changed_answers(metric: str, is_lower: bool, base: Row, row: Row) -> list[Changed]:
    """Return the answers that got better and those that got worse, without their texts.

    As in the verdict, a sample that the checkpoint has no score for is worse, and one that the base has none for is
    left out. The list is empty if the two share no samples.
    """
    of_base = dict(_samples(metric, base.scores()))
    moved: dict[str, list[Answer]] = {"better": [], "worse": []}
    total = 0
    for name, ours in _samples(metric, row.scores()):
        if name not in of_base:
            continue
        theirs = of_base[name]
        _, here, there = np.intersect1d(ours.keys, theirs.keys, assume_unique=True, return_indices=True)
        after = np.full(len(theirs.keys), math.nan)
        after[there] = ours.values[here]
        is_known = np.isfinite(theirs.values)
        total += int(is_known.sum())
        for place in np.flatnonzero(is_known & (after != theirs.values)):
            old = float(theirs.values[place])
            new = float(after[place]) if math.isfinite(after[place]) else None
            is_better = new is not None and (new < old) == is_lower
            moved["better" if is_better else "worse"].append(Answer(theirs.task, theirs.ids[place], old, new))
    changes = []
    for way, answers in moved.items() if total else ():
        answers.sort(key=lambda answer: (-answer.change, answer.task, isinstance(answer.id, str), answer.id))
        unscored = sum(answer.after is None for answer in answers)
        changes.append(Changed(metric, base.name, row.name, way, len(answers), unscored, total, answers[:_SHOWN]))
    return changes


def add_texts(changes: Sequence[Changed], rows: Mapping[str, Row]) -> None:
    """Fill in the prompts and answers. Each evaluation's file is read once, however many metrics show some of it."""

    def evaluation_of(name: str, metric: str) -> tuple[str, int]:
        has_metric = [metric in evaluated.scores.metrics for evaluated in rows[name].current]
        return name, has_metric.index(True)

    wanted: dict[tuple[str, int], set[tuple[str, Id]]] = defaultdict(set)
    for change in changes:
        for name in (change.base, change.name):
            wanted[evaluation_of(name, change.metric)] |= {(answer.task, answer.id) for answer in change.shown}
    texts = {}
    for (name, number), keys in wanted.items():
        evaluated = rows[name].current[number]
        texts[name, number] = read_answers(evaluated.folder, evaluated.outcome, keys)
    for change in changes:
        before = texts[evaluation_of(change.base, change.metric)]
        after = texts[evaluation_of(change.name, change.metric)]
        for answer in change.shown:
            answer.texts_before = before.get((answer.task, answer.id), answer.texts_before)
            answer.texts_after = after.get((answer.task, answer.id), answer.texts_after)
