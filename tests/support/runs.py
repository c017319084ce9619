"""A training run's folder, and an evaluation command that tells what it saw."""

import json
import shutil
import sys
import time

import psutil

# Arguments: the model, its name, its result folder, and a log that all evaluations append to.
EVALUATE = """
import json, os, pathlib, re, sys, time
model, name, results, log = sys.argv[1:5]
model, hooks = pathlib.Path(model), pathlib.Path(log).parent
manifest = json.loads((model / "merge_manifest.json").read_text())
on_disk = lambda: len([path for path in model.parent.iterdir() if path.name[0] != "." or (path / "new").exists()])
seen = dict(name=name, model=str(model), gpu=os.environ.get("CUDA_VISIBLE_DEVICES"), keeper=os.getppid(),
            pid=os.getpid(), scale=manifest["options"]["scale"], files=sorted(manifest["files"]), on_disk=on_disk())
with open(log, "a") as file:
    print(json.dumps(seen), file=file)
while (hooks / f"hold-{name}").exists():
    time.sleep(0.02)
print("evaluated", name)
step = int(re.findall("[0-9]+", name.partition("@")[0])[-1]) if name != "base" else 0
pathlib.Path(results, "metrics.json").write_text(json.dumps({"score": step / 100, "eval": {"loss": 5 - step / 100}}))
sys.exit(3 if (hooks / f"fail-{name}").exists() else 0)
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_scores(folder, files):
    for name, content in files.items():
        lines = content if name.endswith(".jsonl") else [content]
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def answers(right, count=1000, **more):
    """A samples.jsonl in which the ids in `right` are answered rightly."""
    return {"samples.jsonl": [{"id": number, "acc": int(number in right), **more} for number in range(count)]}


class Run:
    def __init__(self, one):
        self.case, self.folder, self.results, self.log = one, one.root / "run", one.root / "results", one.root / "log"
        self.command = [sys.executable, "-c", EVALUATE, "{model}", "{name}", "{results}", self.log]

    def save(self, *steps, prefix="checkpoint-"):
        from support.cases import edit_tensors  # it imports torch, which tests of scores do without

        for step in steps:
            folder = shutil.copytree(self.case.adapter, self.folder / f"{prefix}{step}", dirs_exist_ok=True)
            edit_tensors(
                folder / "adapter_model.safetensors",
                lambda t, step=step: {k: v * (1 + step / 100) for k, v in t.items()},
            )
        return self

    def arguments(self, *flags):
        places = ["--base", self.case.base, "--checkpoints", self.folder, "--results", self.results]
        return list(map(str, ["sweep", *places, *flags, "--", *self.command]))

    def finish(self, *steps, **state):
        """Save them as Trainer does, which writes its state last."""
        for step in steps:
            self.save(step)
            (self.folder / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps(state))
        return self

    def leaving(self, files):
        """Have the command leave these files, given by row and then by name."""
        for row, contents in files.items():
            (folder := self.case.root / "scores" / row).mkdir(parents=True, exist_ok=True)
            write_scores(folder, contents)
        self.command = ["cp", "-R", f"{self.case.root}/scores/{{name}}/.", "{results}"]
        return self

    def seen(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()] if self.log.exists() else []

    def names(self):
        return [entry["name"] for entry in self.seen()]

    def hook(self, name):
        (self.case.root / name).touch()
        return self.case.root / name

    def statuses(self):
        return {
            row["name"]: row["status"] for row in json.loads((self.results / "sweep.json").read_text())["checkpoints"]
        }


def store_rows(results, rows, evaluation=None, **fields):
    """A results folder with these files, given by row and then by name, as if a sweep had left them. Needs no model."""
    for step, (name, files) in enumerate(rows.items()):
        (folder := results / name / (evaluation or "")).mkdir(parents=True, exist_ok=True)
        (checkpoint := results.parent / "run" / name).mkdir(parents=True, exist_ok=True)
        if isinstance(files, dict):
            write_scores(folder, files)
        else:
            shutil.copytree(files, folder, dirs_exist_ok=True)
        outcome = dict(
            schema="materialize_sweep_v1", name=name, step=step, checkpoint=str(checkpoint), command=["evaluate"],
            status="ok", host="host", started="2026-01-01T00:00:00+00:00", findings=[], weights_id=name,
        )  # fmt: skip
        outcome |= {"evaluation": evaluation} if evaluation else {}
        (folder / "outcome.json").write_text(json.dumps(outcome | fields))
    return results


def codes(findings):
    return [one["code"] if isinstance(one, dict) else one.code for one in findings]
