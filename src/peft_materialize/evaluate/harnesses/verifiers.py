"""verifiers' traces.jsonl, with one episode a line. Metrics are `env/reward`, and each of its parts by name."""

from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError

from .collector import Collector
from .files import json_lines, messages_text, text_of
from .table import Table


def _values(trace: dict[str, Any]) -> dict[str, float]:
    rewards = {name: reward or {"score": 0.0} for name, reward in (trace.get("rewards") or {}).items()}
    values = {f"rewards/{name}": reward["score"] for name, reward in rewards.items()}
    values |= {f"metrics/{name}": value for name, value in (trace.get("metrics") or {}).items()}
    return values | {"reward": sum(reward["score"] * reward.get("weight", 1.0) for reward in rewards.values())}


def read_traces(collector: Collector, path: Path) -> None:
    """Add each rollout. One that failed earns no reward, as in the mean that verifiers prints in brackets."""
    tables: dict[str, Table] = {}
    failed = succeeded = 0
    rewards: set[str] = {"reward"}
    for _, episode in json_lines(path):
        if not episode.keys() >= {"env", "task", "traces"}:  # a file of the user's
            return
        env = episode["env"]["id"]
        task = episode["task"]
        if env not in tables:
            collector.task_ran(env, path)
            tables[env] = collector.table(env, are_all_metrics=True)
        traces = [trace for trace in episode["traces"] if trace["agent"].get("trainable", True)] or episode["traces"]
        for trace in traces or [{}]:
            values = _values(trace) if trace.get("ok") else dict.fromkeys(rewards, 0.0)
            rewards |= {name for name in values if name.startswith("rewards/")}
            succeeded += bool(trace.get("ok"))
            failed += not trace.get("ok")
            replies = [node["message"].get("content") for node in trace.get("nodes", ()) if node.get("sampled")]
            texts = (
                messages_text(task["data"].get("prompt")),
                messages_text(replies[-1:]),
                text_of(task["data"].get("answer")),
            )
            collector.harness_ran("verifiers", (trace.get("verifiers") or {}).get("version"))
            for call in trace.get("calls", [])[-1:]:
                limit = (call.get("sampling") or {}).get("max_tokens")
                tables[env].count_answer(texts[1], call.get("finish_reason") == "length", limit)
            named = {f"{env}/{name}": value for name, value in values.items()}
            tables[env].add(task["key"], named, texts, group=task["key"])
    if failed and not succeeded:
        raise MaterializeError(f"every rollout in {path} failed")
    if failed:
        collector.report("samples-missing", f"{failed} of {failed + succeeded} rollouts failed, and earn no reward")


FILES = ((r"traces\.jsonl", read_traces),)
