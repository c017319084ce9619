"""Inspect's logs: a zip named .eval, or with --log-format json one JSON file. Metrics are `task/scorer/metric`."""

import json
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError, require

from .collector import Collector
from .files import json_object, messages_text, text_of

_ERRORS = ("stderr", "bootstrap_stderr")
_SPREADS = (*_ERRORS, "std", "var")
_HIGHER_IS_BETTER = ("exact", "f1", "includes", "pattern", "choice", "answer")  # its own scorers that report a mean
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def _number(value: Any) -> float | None:
    try:
        return _GRADES[text] if (text := str(value).lower()) in _GRADES else float(value)
    except (TypeError, ValueError):
        return None


def _add_scores(collector: Collector, task: str, log: dict[str, Any]) -> dict[Any, dict[str, float | None]]:
    """Add the stated scores. Return each sample's values, which Inspect has already reduced over its epochs."""
    scores = (log.get("results") or {}).get("scores", [])
    reduced = {(part["scorer"], part.get("reducer")): part["samples"] for part in log.get("reductions") or ()}
    values: dict[Any, dict[str, float | None]] = defaultdict(dict)
    for score in scores:
        is_shared = sum(other["name"] == score["name"] for other in scores) > 1
        stem = f"{task}/{score['name']}"
        if is_shared and score.get("reducer"):
            stem += f"/{score['reducer']}"
        stated = {name: metric["value"] for name, metric in score["metrics"].items()}
        metrics = [name for name in stated if name not in _SPREADS]
        for name in metrics:
            is_mean = name in ("accuracy", "mean") or len(metrics) == 1
            stderr = next((stated[error] for error in _ERRORS if is_mean and error in stated), None)
            is_lower = False if is_mean and score["scorer"] in _HIGHER_IS_BETTER else None
            collector.score(f"{stem}/{name}", stated[name], stderr, score.get("scored_samples"), is_lower)
            samples = reduced.get((score["scorer"], score.get("reducer"))) or reduced.get((score["scorer"], None), [])
            for sample in samples if is_mean else ():
                value = sample["value"]
                if isinstance(value, dict):  # a scorer that gives several scores
                    value = value.get(score["name"])
                values[sample["sample_id"]][f"{stem}/{name}"] = _number(value)
    return values


def _add_log(collector: Collector, path: Path, log: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
    task = log["eval"]["task"]
    collector.task_ran(task, path, log["eval"].get("task_args"))
    collector.harness_ran("Inspect", (log["eval"].get("packages") or {}).get("inspect_ai"))
    collector.describe_task(task, {"version": log["eval"].get("task_version")})
    values = _add_scores(collector, task, log)
    table = collector.table(task)
    settings = (log.get("plan") or {}).get("config") or log["eval"].get("model_generate_config") or {}
    seen = set()
    for sample in samples:
        for choice in (sample.get("output") or {}).get("choices", [])[:1]:
            is_cut_off = choice.get("stop_reason") in ("max_tokens", "model_length")
            answer = sample["output"].get("completion") or choice["message"].get("tool_calls") or ""
            table.count_answer(text_of(answer), is_cut_off, settings.get("max_tokens"))
        if sample["id"] not in seen:
            seen.add(sample["id"])
            prompt = messages_text(sample["input"])
            answer = (sample.get("output") or {}).get("completion")
            texts = prompt, text_of(answer), text_of(sample.get("target"))
            table.add(sample["id"], values.get(sample["id"], {}), texts, prompt=(prompt, sample.get("choices")))
    for sample_id in values.keys() - seen:  # with --no-log-samples
        table.add(sample_id, values[sample_id], ("", "", ""))


def _is_finished(collector: Collector, path: Path, log: dict[str, Any]) -> bool:
    """Inspect exits 0 when a task fails. A retry leaves a later log, whose name has the same task."""
    if log["status"] == "success":
        return True
    task = path.name.split("_", 1)[-1].rpartition("_")[0]
    if any(f"_{task}_" in name and Path(name).name > path.name for name in collector.names):
        return False
    cause = " ".join(((log.get("error") or {}).get("message") or log["status"]).split())[:200]
    raise MaterializeError(f"Inspect did not finish {path}: {cause}")


def read_zip(collector: Collector, path: Path) -> None:
    """Add the scores and samples of a .eval log."""
    if sys.version_info < (3, 14):
        require("zipfile_zstd", "inspect")  # importing it teaches zipfile the compression
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        log = {"status": "it was stopped"}
        if "header.json" in names:
            log = json.loads(archive.read("header.json"))
        if _is_finished(collector, path, log):
            if "reductions.json" in names:
                log["reductions"] = json.loads(archive.read("reductions.json"))
            samples = (json.loads(archive.read(name)) for name in names if name.startswith("samples/"))
            _add_log(collector, path, log, samples)


def read_json(collector: Collector, path: Path) -> None:
    """Add the scores and samples of a JSON log."""
    if (log := json_object(path)).keys() >= {"eval", "status"} and _is_finished(collector, path, log):
        _add_log(collector, path, log, log.get("samples") or ())


FILES = ((r"[^/]*\.eval", read_zip), (r"\d{4}-\d\d-\d\dT[^/]*_[^/]*\.json", read_json))
