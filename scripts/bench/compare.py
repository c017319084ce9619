"""Time compare and report on lm-eval's logs of MMLU's size, for 40 checkpoints and for 400.

This file imports no numpy: a child's peak memory starts from its parent's.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path
from statistics import mean

from suites import OURS, Bench

TASKS, ITEMS_EACH, TIME = 57, 246, "2026-01-01T00-00-00.000000"


def write_outcome(folder, step, weights):
    (checkpoint := folder.parents[1] / "run" / folder.name).mkdir(parents=True, exist_ok=True)
    outcome = dict(
        schema="materialize_sweep_v1", name=folder.name, step=step, checkpoint=str(checkpoint), command=["lm_eval"],
        status="ok", host="host", started="2026-01-01T00:00:00+00:00", findings=[], weights_id=str(weights),
    )  # fmt: skip
    (folder / "outcome.json").write_text(json.dumps(outcome))


def sample(task, item, is_right, draw):
    question = f"Question {item} of {task}. " + "Some words. " * 30
    requests = {f"gen_args_{n}": {"arg_0": question, "arg_1": f" {letter}"} for n, letter in enumerate("ABCD")}
    answers = [[str(-draw.random() - 2 * (n != (not is_right))), "False"] for n in range(4)]
    return dict(
        doc_id=item, target="0", arguments=requests, resps=[[one] for one in answers], filtered_resps=answers,
        filter="none", metrics=["acc"], doc_hash=f"{task}{item}", target_hash="0", acc=float(is_right),
    )  # fmt: skip


def write_row(folder, step):
    folder.mkdir(parents=True)
    difficulty, draw, results = random.Random(0), random.Random(step + 1), {}
    for task in (f"mmlu_{number}" for number in range(TASKS)):
        right = [difficulty.random() + draw.gauss(0, 0.1) < 0.4 + step / 400 for _ in range(ITEMS_EACH)]
        lines = (json.dumps(sample(task, item, is_right, draw)) + "\n" for item, is_right in enumerate(right))
        (folder / f"samples_{task}_{TIME}.jsonl").write_text("".join(lines))
        results[task] = {"acc,none": mean(map(float, right)), "sample_len": ITEMS_EACH}
    groups = {"mmlu": list(results)}
    results["mmlu"] = {"acc,none": mean(one["acc,none"] for one in results.values())}
    (folder / f"results_{TIME}.json").write_text(json.dumps({"results": results, "group_subtasks": groups}))
    write_outcome(folder, step, step)


def main(bench):
    few, many = bench.folder / "40", bench.folder / "400"
    names = ["base", *(f"checkpoint-{step}" for step in range(1, 401))]
    for step, name in enumerate(names[:41]):
        write_row(few / name, step)
    first = bench.time([*OURS, "compare", str(few)])
    print(f"Parsing the logs, which a sweep does once as each row ends: {first.seconds:.0f} s, {first.rss:.0f} MB.")
    for step, name in enumerate(names):  # a row keeps its samples when its logs are deleted
        source = step and (step - 1) % 40 + 1
        shutil.copytree(few / names[source], many / name, ignore=shutil.ignore_patterns("samples_*"))
        write_outcome(many / name, step, source)
    for command, flags in {"compare": [], "report": ["--output", bench.folder / "page.html"]}.items():
        sizes = {f"{one.name} checkpoints": [*OURS, command, str(one), "--target=mmlu", *flags] for one in (few, many)}
        bench.compare(command, sizes, "40 checkpoints")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Bench(Path(scratch), repeats=3))
