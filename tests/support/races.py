"""The product's own race, on answers that are known beforehand. scripts/benchmark uses it too."""

from dataclasses import dataclass

import numpy as np

from peft_materialize.evaluate.decide.columns import Columns
from peft_materialize.evaluate.decide.goals import WhatToPick
from peft_materialize.evaluate.decide.race import MOST_ROUNDS, plan_rounds
from peft_materialize.evaluate.decide.verdict import judge
from peft_materialize.evaluate.results.scores import Samples, Scores, from_samples, hash_of
from peft_materialize.evaluate.scheduling.race import Course, Scored, next_step


@dataclass
class Raced:
    winner: int | None  # its row in the answers. None: no finalist passed the guard
    beats_base: bool
    share: float  # of a full sweep's items, the guard's included
    runs: int  # of a command, on the checkpoints
    qualifying: list[int]  # the checkpoints that pass the guard in a full sweep


class _Answers:
    def __init__(self, name, right):
        self.name, self.right = name, right
        self.keys = np.array([hash_of(name, str(item)) for item in range(right.shape[1])], np.uint64)

    def scores(self, row, ids):
        ids = np.array(ids)[np.argsort(self.keys[ids])]
        keys = self.keys[ids]
        samples = Samples(self.name, ids.tolist(), keys, keys, keys, self.right[row, ids], np.ones(len(ids)))
        return Scores({f"{self.name}/acc": from_samples(samples)})

    def in_full(self, row):
        return Scored(self.scores(row, list(range(self.right.shape[1]))), is_final=True)


def simulate_race(right, share=0.3, guarded=None, guard="old", most_rounds=MOST_ROUNDS):
    """`right` has a row of answers for the base, and one for each checkpoint. `guarded` has those of the guard."""
    tasks = {"new": _Answers("new", right)} | ({} if guarded is None else {"old": _Answers("old", guarded)})
    scored = {("base", name): task.in_full(0) for name, task in tasks.items()}
    course = Course(list(tasks), scored, WhatToPick(("new",), () if guarded is None else (guard,)))
    entrants = [str(row) for row in range(1, len(right))]
    plan = plan_rounds(len(entrants), right.shape[1], share, most_rounds)
    runs = 0
    while requests := next_step(course, entrants, plan, scored).requests:
        runs += len(requests)
        for request in requests:
            task, row = tasks[request.evaluation], int(request.row)
            entry = task.in_full(row)
            if request.items:
                entry = Scored(task.scores(row, request.items[task.name]), request.items)
            scored[request.row, request.evaluation] = entry

    spent = sum(len(ids) for entry in scored.values() for ids in entry.scores.items.values())
    in_full = {(row, name): task.in_full(int(row)) for row in entrants for name, task in tasks.items() if name == "old"}
    qualifying = [row for row in entrants if course.passes_guards(row, in_full)]
    finalists = [row for row in qualifying if (row, "new") in scored and scored[row, "new"].is_final]
    columns = Columns({row: scored[row, "new"].scores.metrics for row in ("base", *finalists)}, ["base"])
    verdict = judge(columns["new/acc"], dict.fromkeys(finalists, "base"), entrants=len(entrants))
    everything = sum(task.right.size for task in tasks.values())
    winner = int(verdict.best) if verdict.best else None
    return Raced(winner, bool(verdict.beats_base), spent / everything, runs, list(map(int, qualifying)))
