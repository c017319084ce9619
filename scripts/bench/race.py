"""The race's figures of docs/verdicts.md.

    race.py simulated guarded   how often the race picks well, without a guard and with one
    race.py vllm                the wall time of a sweep and of a race, beside vLLM's --enable-lora and a loop

The second trains the walkthrough's 12 checkpoints, and needs scripts/vllm-env and scripts/inspect-env.
"""

import argparse
import itertools
import json
import random
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import yaml
from scipy.stats import norm

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from support.races import simulate_race  # noqa: E402

CHECKPOINTS, ITEMS, FLIPPING = 20, 1319, 0.07
PROGRESS = np.arange(CHECKPOINTS + 1) / CHECKPOINTS
# The expected accuracy of the base, and of each checkpoint.
CURVES = {
    "levels off": 0.35 + 0.15 * (1 - np.exp(-5 * PROGRESS)),
    "peaks, and falls": 0.35 + 0.15 * np.sin(2.4 * PROGRESS),
    "is flat": np.full(CHECKPOINTS + 1, 0.35),
}
RISING = 0.35 + 0.15 * PROGRESS
GUARD_ITEMS = 500
FORGETTING = {
    "steady": 0.7 - 0.15 * PROGRESS,
    "late": 0.7 - 0.2 * np.clip(2 * PROGRESS - 1, 0, 1),
    "none": np.full(CHECKPOINTS + 1, 0.7),
}


def by_difficulty(curve, draw, items=ITEMS):
    """Each item has a lasting difficulty. Each checkpoint adds its own noise, which flips about 7% of the answers."""
    noise = 0.16
    lasting = draw.normal(0, np.sqrt(1 - noise**2), items)
    return np.array([lasting + draw.normal(0, noise, items) < norm.ppf(share) for share in curve], float)


def by_random_walk(curve, draw):
    """Each checkpoint flips 7% of the answers of the one before, so the luck of the items adds up over the run."""
    rows = [draw.random(ITEMS) < curve[0]]
    for before, after in itertools.pairwise(curve):
        fixed, broken = (FLIPPING + after - before) / 2 / (1 - before), (FLIPPING - after + before) / 2 / before
        rows.append(rows[-1] ^ (draw.random(ITEMS) < np.where(rows[-1], broken, fixed)))
    return np.array(rows, float)


def is_near_the_best(right, raced):
    if not raced.qualifying or raced.winner is None:
        return not raced.qualifying
    return right[raced.qualifying].mean(axis=1).max() - right[raced.winner].mean() <= 0.01


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def simulated(flags):
    print_head("Rounds", "Answers", "Accuracy", "Pick within a point of the best", "Items", "Said to beat the base")
    for rounds, answers, (name, curve) in itertools.product([4, 3], [by_difficulty, by_random_walk], CURVES.items()):
        draw, runs = np.random.default_rng(0), []
        for _ in range(flags.runs):
            right = answers(curve, draw)
            raced = simulate_race(right, most_rounds=rounds)
            runs.append([is_near_the_best(right, raced), raced.share, raced.beats_base])
        print_row(rounds, answers.__name__, name, *(f"{share:.1%}" for share in np.mean(runs, axis=0)))


def guarded(flags):
    print_head("Guard", "Accuracy", "Forgetting", "Pick within a point of the best that qualifies", "Items", "Starts")
    targets = {"rises": RISING, "levels off": CURVES["levels off"]}
    for guard, target, forgetting in itertools.product(["old", "old=0.05"], targets, FORGETTING):
        draw, runs = np.random.default_rng(0), []
        for _ in range(flags.runs):
            right = by_difficulty(targets[target], draw)
            raced = simulate_race(right, guarded=by_difficulty(FORGETTING[forgetting], draw, GUARD_ITEMS), guard=guard)
            runs.append([is_near_the_best(right, raced), raced.share, raced.runs])
        near, share, starts = np.mean(runs, axis=0)
        print_row(guard, target, forgetting, f"{near:.1%}", f"{share:.1%}", f"{starts:.0f}")


INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import match

@task
def initials():
    words = json_dataset("more/words.jsonl", FieldSpec(input="question", target="answer"), auto_id=True)
    return Task(words, scorer=match("any"))
"""


def write_more_tasks(folder, count):
    """Tasks on the walkthrough's first words, on which nothing was tuned."""
    words = [json.loads(line) for line in (folder / "tasks" / "letters.jsonl").read_text().splitlines()[:count]]
    draw = random.Random(0)
    for word in words:
        word["choices"] = sorted([word["answer"], *draw.sample(sorted(set("ABCDEFGHILMNOPRST") - {word["answer"]}), 3)])
        word["label"] = word["choices"].index(word["answer"])
    (folder / "more").mkdir(exist_ok=True)
    (folder / "more" / "words.jsonl").write_text("".join(json.dumps(word) + "\n" for word in words))
    letters = yaml.safe_load((folder / "tasks" / "letters.yaml").read_text())
    letters["dataset_kwargs"] = {"data_files": {"test": "more/words.jsonl"}}
    first_word = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
    longer = letters | {
        "task": "longer",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["<never>"], "max_gen_toks": 16, "min_tokens": 16},
        "filter_list": [{"name": "first", "filter": first_word}],
    }
    choices = {name: value for name, value in letters.items() if name != "generation_kwargs"} | {
        "task": "choices",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    for task in (longer, choices):
        (folder / "more" / f"{task['task']}.yaml").write_text(yaml.safe_dump(task))
    (folder / "initials.py").write_text(INSPECT_TASK)


def command_of(task, recipe):
    lm_eval = recipe["evaluations"]["new"]
    if task == "initials":
        return (
            recipe["evaluations"]["old"].replace("sums.py", "initials.py").replace("--max-tokens 16", "--max-tokens 4")
        )
    return lm_eval if task == "letters" else lm_eval.replace("tasks --tasks letters", f"more --tasks {task}")


def wait_for(url, server):
    while server.poll() is None:
        try:
            urllib.request.urlopen(f"{url}/models", timeout=1).close()
            return
        except OSError:
            time.sleep(0.2)
    raise SystemExit("vLLM did not start: see loop.log")


def lora_loop(folder, env, recipe, command):
    """What users do in our place: one vLLM with every adapter, and the harness once for each."""
    from support.smol import smol_folder
    from support.vllm_env import vllm_bin

    checkpoints = sorted((folder / "run").glob("checkpoint-*"))
    shutil.rmtree(folder / "loop", ignore_errors=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    serve = [vllm_bin() / "vllm", "serve", smol_folder(), "--served-model-name", "base", "--host", "127.0.0.1"]
    serve += ["--port", str(port), *shlex.split(recipe["vllm-args"]), "--enable-lora", "--max-lora-rank", "8"]
    serve += ["--lora-modules", *(f"{path.name}={path}" for path in checkpoints)]
    command = command.replace("model={model}", f"model={{model}},tokenizer={smol_folder()}")
    with (folder / "loop.log").open("w") as log, subprocess.Popen(serve, env=env, stdout=log, stderr=log) as server:
        try:
            wait_for(url, server)
            for name in ["base", *(path.name for path in checkpoints)]:
                words = shlex.split(command.format(url=url, model=name, results=f"loop/{name}"))
                subprocess.run(words, cwd=folder, env=env, stdout=log, stderr=log, check=True)
        finally:
            server.terminate()


def our_sweep(folder, env, recipe, command, task, way):
    """Each starts with an empty cache. Returns the pick, and the sweep's own line on where its time went."""
    results = folder / f"{task}-{way}"
    for stale in (results, folder / ".cache"):
        shutil.rmtree(stale, ignore_errors=True)
    words = ["materialize", "sweep", "--serve", "--base", recipe["base"], "--vllm-args", recipe["vllm-args"], "--json"]
    words += ["--checkpoints", "run", "--results", results, "--include-base", "--target", task]
    words += {"full": [], "race": ["--race"], "auto": ["--race", "auto"]}[way]
    log = folder / f"{task}-{way}.log"
    with log.open("w") as said:
        printed = subprocess.check_output([*words, "--", *shlex.split(command)], cwd=folder, env=env, stderr=said)
    took = next(line for line in log.read_text().splitlines() if line.startswith("took "))
    return json.loads(printed)["pick"]["name"], took.partition(": ")[2]


def in_vllm(flags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = (flags.folder or Path(scratch)).resolve()
        env = runpy.run_path(str(ROOT / "scripts" / "walkthrough" / "__main__.py"))["set_up"](folder)
        if not (folder / "run").exists():
            subprocess.run(["python", "train.py"], cwd=folder, env=env, check=True, stdout=sys.stderr)
        write_more_tasks(folder, flags.items)
        recipe = yaml.safe_load((folder / "sweep.yaml").read_text())
        print_head("Task", "Way", "Seconds", "Faster than the first by", "Pick", "Where the time went")
        for task in flags.tasks.split(","):
            command, first = command_of(task, recipe), None
            for way in filter(None, flags.ways.split(",")):
                began = time.monotonic()
                if way == "loop":
                    pick, parts = lora_loop(folder, env, recipe, command) or ("", "")
                else:
                    pick, parts = our_sweep(folder, env, recipe, command, task, way)
                seconds = time.monotonic() - began
                first = first or seconds
                print_row(task, way, f"{seconds:.0f}", f"{first / seconds:.2f}", pick, parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["simulated", "guarded"], help="simulated, guarded or vllm")
    parser.add_argument("--runs", type=int, default=400, help="of each simulation")
    parser.add_argument("--tasks", default="letters,longer,choices,initials", help="the last is Inspect's")
    parser.add_argument("--ways", default="loop,full,race,auto")
    parser.add_argument("--items", type=int, default=200, help="of each task but letters, which has 800")
    parser.add_argument("--folder", type=Path, help="keeps the run and the results")
    flags = parser.parse_args()
    for suite in flags.suites:
        {"simulated": simulated, "guarded": guarded, "vllm": in_vllm}[suite](flags)
