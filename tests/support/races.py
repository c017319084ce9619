"""The race's rule on answers that are known beforehand. scripts/benchmark uses it too."""

from dataclasses import dataclass

import numpy as np

from peft_materialize.evaluate.decide.columns import Columns
from peft_materialize.evaluate.decide.goals import resolve
from peft_materialize.evaluate.decide.race import ItemOrder, plan_rounds, survivors
from peft_materialize.evaluate.decide.verdict import judge
from peft_materialize.evaluate.results.scores import Samples, from_samples, hash_of


@dataclass
class Raced:
    winner: int  # its row in the answers
    beats_base: bool
    share: float  # of a full sweep's items


def simulate_race(right, share=0.3):
    """`right` has a row of answers for the base, and one for each checkpoint."""
    count = right.shape[1]
    keys = np.sort(np.array([hash_of("", str(item)) for item in range(count)], np.uint64))
    rows = {
        str(number): {"acc": from_samples(Samples("", list(range(count)), keys, keys, keys, row, np.ones(count)))}
        for number, row in enumerate(right)
    }
    base, field = Columns({"0": rows["0"]}, ["0"]), list(rows)[1:]
    order = ItemOrder(resolve("acc", base), rows["0"], {"acc": None})
    spent, done = count, 0
    plan = plan_rounds(len(field), count, share)
    for one, following in zip(plan, [*plan[1:], plan[-1]], strict=True):
        spent, done = spent + len(field) * (one.items - done), one.items
        standings = order.standings({name: rows[name] for name in field}, one.items, base)
        ranked = standings.ranked(sorted(field, key=int, reverse=True))
        field = survivors(standings, ranked, following.rows, one.items / count)
    final = Columns({name: rows[name] for name in ("0", *field)}, ["0"])
    verdict = judge(final["acc"], dict.fromkeys(field, "0"), entrants=len(right) - 1)
    return Raced(int(verdict.best), verdict.beats_base, spent / right.size)
