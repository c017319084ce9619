"""lm-eval's results_<time>.json, and the samples_<task>_<time>.jsonl of --log_samples."""

import re
from pathlib import Path
from typing import Any

from .collector import Collector
from .files import TIME, json_lines, json_object, leaves, text_of
from .table import Table

_SAMPLES = rf"samples_([^/]+)_{TIME}\.jsonl"
# The keys of a task's config that decide what is asked. Its data shows in each sample's own hashes.
_QUESTION_KEYS = (
    "output_type", "description", "doc_to_text", "doc_to_target", "doc_to_choice", "gen_prefix", "num_fewshot",
    "target_delimiter", "fewshot_delimiter",
)  # fmt: skip
_WITH_SIZE = ("word_perplexity", "byte_perplexity", "bits_per_byte")


def _add_groups(collector: Collector, group: str, groups: dict[str, Any], results: dict[str, Any]) -> list[str]:
    """Add a group's metrics, and return the tasks below it. Each metric is a mean over those."""
    tasks = [task for member in groups.get(group) or () for task in _add_groups(collector, member, groups, results)]
    for own in (name.removeprefix(f"{group}/") for name in results if tasks and name.startswith(f"{group}/")):
        metric = own.removesuffix(",none")
        collector.group(f"{group}/{metric}", [f"{task}/{metric}" for task in tasks])
    return tasks or [group]


def _token_limit(config: dict[str, Any]) -> int | None:
    """Return the limit of the tasks that set none. lm-eval's own default is 256 tokens."""
    arguments = config.get("model_args")
    limit = arguments.get("max_gen_toks", 256) if isinstance(arguments, dict) else None
    return limit if type(limit) is int else None


def read_results(collector: Collector, path: Path) -> None:
    """Add the scores, groups and task settings of a results file."""
    content = json_object(path)
    if not isinstance(content.get("results"), dict) or "config_general" in content:  # lighteval's has the same name
        return
    results, counts, shots, higher = (
        leaves(content.get(key)) for key in ("results", "n-samples", "n-shot", "higher_is_better")
    )
    for task in content["results"]:
        collector.task_ran(task, path, shots.get(task))
    collector.harness_ran("lm-eval", content.get("lm_eval_version"))
    for task, config in (content.get("configs") or {}).items():
        settings = {key: config.get(key) for key in _QUESTION_KEYS}
        settings["version"] = (content.get("versions") or {}).get(task)
        settings["system_instruction"] = content.get("system_instruction")
        collector.describe_task(task, settings)
    for name, leaf in results.items():
        task, _, own = name.rpartition("/")  # as in "gsm8k" and "exact_match,strict-match"
        metric, comma, filtered = name.partition(",")
        is_count = own in ("sample_len", "samples") or "/sample_count/" in name
        if (comma or type(leaf) in (int, float)) and "_stderr" not in name and not is_count:
            count = results.get(f"{task}/sample_count/{own}", results.get(f"{task}/sample_len"))
            # Before 0.4.13, lm-eval says that a higher TER is better. It is a rate of errors.
            is_higher = False if metric.endswith("/ter") else higher.get(metric)
            collector.score(
                name.removesuffix(",none"),
                leaf,
                results.get(f"{metric}_stderr{comma}{filtered}"),
                count or counts.get(f"{task}/effective"),
                not is_higher if isinstance(is_higher, bool) else None,
            )
    # Before 0.4.13, the only count is that of the whole task, also when --samples chose a part of it.
    collector.counts_are_exact = any(name.endswith("/sample_len") for name in results)
    collector.default_token_limit = _token_limit(content.get("config") or {})
    groups = content.get("group_subtasks") or {}
    for group in groups.keys() - {member for members in groups.values() for member in members}:
        _add_groups(collector, group, groups, results)


def _texts(line: dict[str, Any], requests: list[dict[str, Any]]) -> tuple[str, str, str]:
    """Return the prompt, the answer and the expected answer. A multiple choice's answer is its likeliest choice."""
    answers = line.get("filtered_resps") or [""]
    answer = text_of(answers[0])
    expected = text_of(line.get("target"))
    if len(requests) == len(answers) > 1 and isinstance(answers[0], list):
        choices = [text_of(request.get("arg_1")) for request in requests]
        answer = max(zip(choices, answers, strict=True), key=lambda pair: float(pair[1][0]))[0]
        if expected.isdecimal() and int(expected) < len(choices):
            expected = choices[int(expected)]
    return text_of(requests[0].get("arg_0")) if requests else "", answer, expected


def _likelihood(line: dict[str, Any]) -> float | None:
    """Return the first request's log-likelihood, if it asked for one. It is logged as text, with "was it greedy"."""
    match line.get("resps"):
        case [[[likelihood, "True" | "False" | True | False]], *_]:
            return float(likelihood)
    return None


def _count_answers(table: Table, line: dict[str, Any], requests: list[dict[str, Any]]) -> None:
    """Count the generated answers of one document. lm-eval does not log why they ended."""
    for request, answers in zip(requests, line.get("resps") or (), strict=False):
        settings = request.get("arg_1")
        if isinstance(settings, dict):  # a request for a likelihood has its continuation here
            limit = settings.get("max_tokens") or settings.get("max_gen_toks") or settings.get("max_new_tokens")
            for answer in answers:
                table.count_answer(text_of(answer), token_limit=limit)


def read_samples(collector: Collector, path: Path) -> None:
    """Add a task's samples. A metric whose samples are no numbers, such as BLEU, gets none."""
    task = re.findall(_SAMPLES, path.name)[0]
    table = collector.table(task)
    table.has_line_for_each_filter = True
    for _, line in json_lines(path):
        known_ids = len(table)
        values = {}
        for metric in line["metrics"]:
            value = tuple(line[metric]) if metric in _WITH_SIZE else line[metric]
            if isinstance(value, int | float | tuple):
                values[f"{task}/{metric},{line['filter']}".removesuffix(",none")] = value
        requests = list(line.get("arguments", {}).values())
        # The few-shot examples depend on which samples a run takes, so rows are paired by the document alone.
        asked = line.get("doc_hash"), line.get("target_hash")
        table.add(line["doc_id"], values, _texts(line, requests), asked=asked, prompt=requests)
        if len(table) > known_ids:  # a document has one line for each filter, all with the same answers
            _count_answers(table, line, requests)
        if (likelihood := _likelihood(line)) is not None:
            table.likelihoods[line["doc_id"]] = likelihood


FILES = ((rf"results(_[^/]*)?\.json|[^/]*_{TIME}\.json", read_results), (_SAMPLES, read_samples))
