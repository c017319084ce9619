"""Write tests/support/harness_logs/ again, by running each recipe of configs/ on a small task and a loopback mock.

    unshare --net sh -c 'ip link set lo up && python scripts/harness_logs lm-eval=ENV inspect=ENV ...'

Each ENV is an environment that holds that harness. Without a network, no harness can upload or download anything.
lighteval fetches tasks/tasks/tinyBenchmarks.pkl on import unless it has that file, so create an empty one there.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MODELS = {"base": 3, "tuned": 6}  # each adds rightly up to this number
OFFLINE = dict(
    HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", VLLM_API_KEY="EMPTY",
    LITELLM_LOCAL_MODEL_COST_MAP="True", COLUMNS="120", PYTHONPATH=".",
)  # fmt: skip
SUBSETS = json.dumps({"general_mcq": {"local_path": "choices", "subset_list": ["small", "large"]}})
# What replaces words of the recipe, which of the files are kept, and the lines of output that hold the figures.
HARNESSES = {
    "lm-eval": (
        {
            "gsm8k": "sums --include_path .",
            "tokenizer={tokenizer},tokenizer_backend=huggingface": "tokenizer_backend=none,tokenized_requests=false",
        },
        r"(results|samples)_",
        r"^\|",
    ),
    "inspect": ({"inspect_evals/gsm8k": "inspect_sums.py --epochs 2"}, r"\.eval$", r"^(accuracy|stderr|mean)"),
    "lighteval": (
        {"gsm8k": "sums:small,sums:large --custom-tasks lighteval_sums.py", "EMPTY": "EMPTY,max_model_length=512"},
        r"(results|details)_",
        r"^\|",
    ),
    "evalscope": (
        {"gsm8k": f"general_mcq --repeats 2 --dataset-args '{SUBSETS}'"},
        r"(reviews|reports)/.*\.jsonl?$",
        r"│.*%",
    ),
    "verifiers": (
        {"gsm8k": "verifiers_sums -r 2", "harness.id null": "harness.id verifiers_sums"},
        r"traces\.jsonl$",
        r"^rewards",
    ),
}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = json.dumps(request.get("messages") or request["prompt"])
        number = int(re.findall(r"What is (\d+) \+ 1", prompt)[-1])
        is_right = number <= MODELS[request["model"]]
        text = f"答案：{'A' if is_right else 'B'}" if "A)" in prompt else str(number + 1 if is_right else 0)
        choice = dict(index=0, text=text, message=dict(role="assistant", content=text), finish_reason="stop")
        usage = dict(prompt_tokens=9, completion_tokens=1, total_tokens=10)
        self.reply(dict(id="1", object="chat.completion", created=0, model="mock", choices=[choice], usage=usage))

    def do_GET(self):
        self.reply(dict(object="list", data=[dict(id=name, object="model") for name in MODELS]))

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


def write_data(folder):
    (folder / "choices").mkdir()
    for name, numbers in {"small": range(1, 6), "large": range(6, 9)}.items():
        sums = [dict(question=f"What is {n} + 1?", answer=str(n + 1)) for n in numbers]
        choices = [dict(one, A=one["answer"], B="0", answer="A") for one in sums]
        for path, lines in ((f"{name}.jsonl", sums), (f"choices/{name}_val.jsonl", choices)):
            (folder / path).write_text("".join(json.dumps(line) + "\n" for line in lines))


def without_this_machine(path, work):
    data = path.read_bytes()
    if path.suffix in (".json", ".jsonl"):
        data = re.sub(rb'("pretty_env_info": )".*"', rb'\1""', data).replace(bytes(work.parent), b"~")
    return data


def record(harness, environment, model, url):
    changes, kept, figures = HARNESSES[harness]
    command = yaml.safe_load((ROOT / "configs" / f"{harness}.yaml").read_text())["evaluations"][harness]
    for old, new in (changes | {"{url}": url, "{model}": model, "{results}": "out"}).items():
        command = command.replace(old, new)
    with tempfile.TemporaryDirectory() as scratch:
        write_data(work := shutil.copytree(HERE / "tasks", Path(scratch, "work")))
        env = OFFLINE | dict(HOME=scratch, PATH=f"{environment}/bin:{os.defpath}")
        done = subprocess.run(shlex.split(command), cwd=work, env=env, capture_output=True, text=True, timeout=300)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        shutil.rmtree(folder := ROOT / "tests" / "support" / "harness_logs" / harness / model, ignore_errors=True)
        for path in (work / "out").rglob("*"):
            if path.is_file() and re.search(kept, str(name := path.relative_to(work / "out"))):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(without_this_machine(path, work))
        printed = [line.rstrip() for line in (done.stdout + done.stderr).splitlines() if re.search(figures, line)]
        (folder / "printed.txt").write_text("\n".join(printed) + "\n")


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for harness, environment in (word.split("=") for word in sys.argv[1:]):
        for model in MODELS:
            record(harness, environment, model, f"http://127.0.0.1:{server.server_port}/v1")
