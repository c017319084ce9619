"""The answers that changed between a base and a checkpoint."""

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
    task: str
    id: Id
    before: float
    after: float
    texts_before: Texts = ("", "", "")
    texts_after: Texts = ("", "", "")


@dataclass(frozen=True)
class Changed:
    """The answers of one metric that moved one way."""

    metric: str
    base: str
    name: str
    way: str
    count: int
    total: int
    shown: list[Answer]  # the largest changes first


def _samples(metric: str, scores: Mapping[str, Score]) -> Iterator[tuple[str, Samples]]:
    if (score := scores.get(metric)) and score.samples:
        yield metric, score.samples
    for member in score.members if score else ():
        yield from _samples(member, scores)


def changed_answers(metric: str, is_lower: bool, base: Row, row: Row) -> list[Changed]:
    """The better ones and the worse, without their texts. Empty if the two share no samples."""
    before, moves, total = dict(_samples(metric, base.scores())), list[Answer](), 0
    for name, ours in _samples(metric, row.scores()):
        if theirs := before.get(name):
            _, here, there = np.intersect1d(ours.keys, theirs.keys, assume_unique=True, return_indices=True)
            old, new = theirs.values[there], ours.values[here]
            total += len(here)
            for place in np.flatnonzero(np.abs(new - old) > 0):
                moves.append(Answer(ours.task, ours.ids[here[place]], float(old[place]), float(new[place])))
    moves.sort(key=lambda one: (-abs(one.after - one.before), one.task, isinstance(one.id, str), one.id))
    ways = {
        way: [one for one in moves if (one.after < one.before) == falls]
        for way, falls in (("better", is_lower), ("worse", not is_lower))
    }
    return [
        Changed(metric, base.name, row.name, way, len(own), total, own[:_SHOWN]) for way, own in ways.items() if total
    ]


def add_texts(changes: Sequence[Changed], rows: Mapping[str, Row]) -> None:
    """Each row's answers are read once, however many metrics show some."""

    def place(name: str, metric: str) -> tuple[str, int]:
        return name, next(number for number, one in enumerate(rows[name].current) if metric in one.scores.metrics)

    wanted: dict[tuple[str, int], set[tuple[str, Id]]] = defaultdict(set)
    for change in changes:
        for name in (change.base, change.name):
            wanted[place(name, change.metric)] |= {(one.task, one.id) for one in change.shown}
    texts = {}
    for (name, number), keys in wanted.items():
        evaluated = rows[name].current[number]
        texts[name, number] = read_answers(evaluated.folder, evaluated.outcome, keys)
    for change in changes:
        for one in change.shown:
            one.texts_before = texts[place(change.base, change.metric)].get((one.task, one.id), one.texts_before)
            one.texts_after = texts[place(change.name, change.metric)].get((one.task, one.id), one.texts_after)
