"""lighteval's results_<time>.json, and the details_<task>_<time>.parquet of --save-details."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import require

from .collector import Collector
from .files import TIME, json_object, text_of

_DETAILS = rf"details_([^/]+)_{TIME}\.parquet"
_READ = (
    "doc.id",
    "doc.query",
    "doc.choices",
    "doc.gold_index",
    "metric",
    "model_response.text",
    "model_response.logprobs",
)


def _directions(content: dict[str, Any]) -> dict[str, bool]:
    """Return whether lower is better, by the metric's name. One entry may stand for several metrics."""
    found = {}
    for metric in (metric for task in content.get("config_tasks", {}).values() for metric in task.get("metrics", ())):
        higher = metric["higher_is_better"]
        if not isinstance(higher, dict):
            higher = {str(metric["metric_name"]): higher}
        for name, is_higher in higher.items():
            found[name] = not is_higher
    return found


def _members(group: str, tasks: list[str]) -> list[str]:
    """Return a group's tasks. `all` has every task, and `mmlu:_average|5` those like `mmlu:anatomy|5`."""
    family, _, shots = group.partition(":_average")
    return [task for task in tasks if group == "all" or (task.startswith(f"{family}:") and task.endswith(shots))]


def read_results(collector: Collector, path: Path) -> None:
    """Add the scores, groups and task settings of a results file."""
    content = json_object(path)
    if "config_general" not in content:  # lm-eval's has the same name
        return
    is_lower = _directions(content)
    general = content["config_general"]
    collector.harness_ran("lighteval", general.get("lighteval_sha"))
    parameters = (general.get("model_config") or {}).get("generation_parameters") or {}
    collector.default_token_limit = parameters.get("max_new_tokens")
    for task, config in content.get("config_tasks", {}).items():
        collector.describe_task(task, {key: config.get(key) for key in ("version", "num_fewshots")})
        collector.default_token_limit = collector.default_token_limit or config.get("generation_size")
    tasks = [task for task in content["results"] if task != "all" and ":_average" not in task]
    for task, stated in content["results"].items():
        if task in tasks:
            collector.task_ran(task, path)
        for metric in (name for name in stated if not name.endswith("_stderr")):
            candidates = [] if task in tasks else _members(task, tasks)
            members = [member for member in candidates if metric in content["results"][member]]
            if task in tasks or len(members) > 1:
                collector.score(
                    f"{task}/{metric}", stated[metric], stated.get(f"{metric}_stderr"), None, is_lower.get(metric)
                )
                collector.group(f"{task}/{metric}", [f"{member}/{metric}" for member in members])


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with require("pyarrow.parquet", "lighteval").ParquetFile(path) as file:
        for batch in file.iter_batches(256, columns=list(_READ)):
            yield from batch.to_pylist()


def read_details(collector: Collector, path: Path) -> None:
    """Add a task's samples."""
    task = re.findall(_DETAILS, path.name)[0]
    table = collector.table(task)
    for line in _lines(path):
        doc = line["doc"]
        response = line["model_response"]
        values = {}
        for name, value in line["metric"].items():
            if isinstance(value, dict) and isinstance(value.get("logprobs"), float) and "weights" in value:
                values[f"{task}/{name}"] = value["logprobs"], value["weights"]  # a perplexity's
            elif value is None or isinstance(value, int | float):
                values[f"{task}/{name}"] = value  # type: ignore[assignment]
        choices = doc["choices"] or []
        gold = doc["gold_index"]
        if not isinstance(gold, list):
            gold = [gold]
        likelihoods = response["logprobs"]
        answer = (response["text"] or [""])[0]
        for text in response["text"] or ():
            table.count_answer(text_of(text))
        if likelihoods:
            table.likelihoods[doc["id"]] = likelihoods[0]
            answer = max(zip(likelihoods, choices, strict=False), default=(0, ""))[1]
        expected = [choice for place, choice in enumerate(choices) if place in gold]
        texts = text_of(doc["query"]), text_of(answer), " | ".join(map(text_of, expected))
        table.add(doc["id"], values, texts, prompt=(doc["query"], choices))


FILES = ((rf"results_{TIME}\.json", read_results), (_DETAILS, read_details))
