import os

import peft_materialize

ITEMS, SEEN = list(range(int(os.environ.get("ITEMS", 10)))), []


def evaluate(job):
    SEEN.append(job.name)
    with open(os.environ["CALLS"], "a") as calls:  # noqa: PTH123
        print(job.name, file=calls)
    return [{"id": item, "acc": item % 2} for item in ITEMS]


peft_materialize.sweep("base", "run", "by-function", evaluate, steps="1")
