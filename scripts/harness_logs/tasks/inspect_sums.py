from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import exact, match


@task
def small():
    return Task(json_dataset("small.jsonl", FieldSpec(input="question", target="answer")), scorer=match())


@task
def large():
    return Task(json_dataset("large.jsonl", FieldSpec(input="question", target="answer")), scorer=[match(), exact()])
