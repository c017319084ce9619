"""An Inspect task for what the training should leave alone."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes


@task
def sums():
    samples = [Sample(f"What is {a} + {b}?", target=str(a + b)) for a in range(2, 8) for b in range(2, 7)]
    return Task(samples, scorer=includes())
