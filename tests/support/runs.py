"""A training run's folder, and an evaluation command that tells what it saw."""

import json
import shutil
import sys
import time

from support.cases import edit_tensors

# Arguments: the model, its name, its result folder, and a log that all evaluations append to.
EVALUATE = """
import json, os, pathlib, sys, time
model, name, results, log = sys.argv[1:5]
model, hooks = pathlib.Path(model), pathlib.Path(log).parent
manifest = json.loads((model / "merge_manifest.json").read_text())
on_disk = lambda: len([path for path in model.parent.iterdir() if path.name[0] != "." or (path / "new").exists()])
seen = dict(name=name, model=str(model), gpu=os.environ.get("CUDA_VISIBLE_DEVICES"), worker=os.getppid(),
            pid=os.getpid(), scale=manifest["options"]["scale"], files=sorted(manifest["files"]), on_disk=on_disk())
with open(log, "a") as file:
    print(json.dumps(seen), file=file)
while (hooks / f"hold-{name}").exists():
    time.sleep(0.02)
print("evaluated", name)
step = int(name.replace("_", "-").rpartition("-")[2]) if name != "base" else 0
pathlib.Path(results, "metrics.json").write_text(json.dumps({"score": step / 100, "eval": {"loss": 5 - step / 100}}))
sys.exit(3 if (hooks / f"fail-{name}").exists() else 0)
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Run:
    def __init__(self, one):
        self.case, self.folder, self.results, self.log = one, one.root / "run", one.root / "results", one.root / "log"
        self.command = [sys.executable, "-c", EVALUATE, "{model}", "{name}", "{results}", self.log]

    def save(self, *steps, prefix="checkpoint-"):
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
