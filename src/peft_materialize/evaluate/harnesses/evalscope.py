"""EvalScope's reports/<model>/<dataset>.json, and its reviews/<model>/<dataset>_<subset>.jsonl."""

from pathlib import Path
from typing import Any

from .collector import Collector
from .files import json_lines, json_object, messages_text, text_of

_DIRECTIONS = {"higher_is_better": False, "lower_is_better": True}


def _name(metric: dict[str, Any]) -> str:
    if not (identity := metric.get("identity")):  # before its schema 2
        return str(metric["name"]).removeprefix("mean_")
    dimensions = [f"{key}={value}" for key, value in (identity.get("dimensions") or {}).items()]
    return ",".join([identity["name"], *[identity["aggregation"]] * (identity["aggregation"] != "mean"), *dimensions])


def _add_reviews(collector: Collector, path: Path, task: str) -> None:
    """Add a subset's samples. Each repeat of a question has its own sample_id, and they share the group_id."""
    table = collector.table(task)
    for _, line in json_lines(path):
        sample = line["sample_score"]
        score = sample["score"]
        asked = [message for message in line.get("messages") or () if message["role"] != "assistant"]
        table.count_answer(text_of(score.get("prediction")))
        values = {f"{task}/{name}": value for name, value in score["value"].items() if isinstance(value, int | float)}
        texts = (
            messages_text(asked or line.get("input")),
            text_of(score.get("prediction")),
            messages_text(line["target"]),
        )
        question = sample.get("group_id")
        if question is None:
            question = sample["sample_id"]
        table.add(question, values, texts)


def read_report(collector: Collector, path: Path) -> None:
    """Add a dataset's scores, and the samples of each of its subsets."""
    report = json_object(path)
    if not report.keys() >= {"dataset_name", "metrics"}:
        return
    dataset = report["dataset_name"]
    subsets = set()
    collector.task_ran(dataset, path)
    for metric in report["metrics"]:
        name = _name(metric)
        is_lower = _DIRECTIONS.get((metric.get("semantics") or {}).get("direction", ""))
        listed = [subset for category in metric["categories"] for subset in category["subsets"]]
        parts = [subset for subset in listed if not subset.get("is_aggregate")]
        subsets |= {part["name"] for part in parts}
        collector.score(f"{dataset}/{name}", metric["score"], n=metric["num"], is_lower=is_lower)
        if len(subsets) > 1:
            for part in parts:
                collector.score(f"{dataset}/{part['name']}/{name}", part["score"], n=part["num"], is_lower=is_lower)
            collector.group(f"{dataset}/{name}", [f"{dataset}/{part['name']}/{name}" for part in parts])
    for subset in sorted(subsets):
        if (reviews := path.parents[2] / "reviews" / path.parent.name / f"{dataset}_{subset}.jsonl").exists():
            _add_reviews(collector, reviews, f"{dataset}/{subset}" if len(subsets) > 1 else dataset)
    if (summary := report.get("execution_summary") or {}).get("errored"):
        collector.report("samples-missing", f"{dataset}: {summary['errored']} of {summary['requested']} samples failed")


FILES = ((r"reports/[^/]+/[^/]+\.json", read_report),)
