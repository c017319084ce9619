"""Real vLLM for the tests: in a script, and as a server that `materialize serve` starts."""

import http.client
import json
import subprocess
import sys
import tempfile
import urllib.parse
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import torch

from support.cases import read_json
from support.runs import until
from support.vllm_env import SMALL, as_flags, vllm_bin, vllm_environ

TOKENS = torch.randperm(96, generator=torch.Generator().manual_seed(0)).tolist() * 2  # more than a block of the cache
SIZES = dict(hidden_size=128, head_dim=32)  # the smallest that vLLM's CPU kernels generate with
FAULTS = {"worker_extension_cls": "support.vllm_faults.Extension"}


def job(model, options=None, tokens=TOKENS, **more):
    return dict(model=model, tokens=tokens, options=SMALL | (options or {}), **more)


def in_vllm(folder, *jobs, **env):
    """For each job, the scores at its start and after each of its swaps."""
    script = Path(__file__).with_name("in_vllm.py")
    arguments = [vllm_bin() / "python", "-P", script, json.dumps(jobs, default=str), folder / "scores.json"]
    done = subprocess.run(arguments, env=vllm_environ(VLLM_FAULTS=folder, **env), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-16000:] + done.stderr[-4000:]
    return read_json(folder / "scores.json")


@torch.no_grad()
def log_probabilities(model, tokens=TOKENS):
    ids = torch.tensor(tokens)
    return model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def assert_follows(scores, live, base):
    served = torch.tensor(scores["prompt"])
    assert (served - live).norm() < 0.2 * (base - live).norm()  # vLLM computes in bf16


def beside_vllm(*arguments):
    return [vllm_bin() / "python", "-m", "peft_materialize", *map(str, arguments)]


def have_ended(processes):
    def is_over(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_over, processes))


class Served:
    def __init__(self, process, folder, api_key):
        self.process, self.folder, self.api_key = process, folder, api_key
        self.log = folder / "server.log"
        line = process.stdout.readline()
        assert line, self.log.read_text()[-16000:]
        self.started = json.loads(line)
        assert "url" in self.started, self.log.read_text()[-16000:]
        self.url = self.started["url"]

    def send(self, path, body=None, **headers):
        """The status, the JSON and the headers of the answer."""
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"} | headers
        data = body if body is None or isinstance(body, bytes) else json.dumps(body, default=str)
        with closing(http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            answer = connection.getresponse()
            text = answer.read()
            return answer.status, json.loads(text) if text.startswith(b"{") else text.decode(), answer.headers

    def ok(self, path, body=None):
        status, answer, _ = self.send(path, body)
        assert status == 200, (answer, self.log.read_text()[-8000:])
        return answer

    def status(self):
        return self.ok("/v1/materialize")

    def swap(self, **body):
        return self.ok("/v1/materialize/swap", body)

    def complete(self, **body):
        return self.ok("/v1/completions", {"logprobs": 0, "temperature": 0, "ignore_eos": True} | body)["choices"]

    def scores(self, tokens=TOKENS):
        """As support/in_vllm.py gives them."""
        [scored], [generated] = (
            self.complete(prompt=tokens, max_tokens=1, echo=True),
            self.complete(prompt=tokens, max_tokens=3),
        )
        return {
            "prompt": scored["logprobs"]["token_logprobs"][1:-1],
            "following": generated["logprobs"]["token_logprobs"],
        }

    def plan_faults(self, count, rank=0, kind="read"):
        for number in range(count):
            (self.folder / f"{kind}-{rank}-{number}").touch()

    def take_loaded(self):
        """The tensors that the first worker has loaded since the last call."""
        names = (self.folder / "loaded-0").read_text().split()
        (self.folder / "loaded-0").write_text("")
        return names


@contextmanager
def serving(folder, *flags, options=None, api_key=""):
    """However the block ends, it checks that no process of the server and no temporary file is left."""
    (temporary := folder / "temporary").mkdir()
    env = vllm_environ(
        VLLM_FAULTS=folder, VLLM_API_KEY=api_key, MATERIALIZE_CACHE=folder / "cache", TMPDIR=temporary,
        VLLM_RPC_BASE_PATH=tempfile.gettempdir(),  # a socket's path must be short
    )  # fmt: skip
    command = beside_vllm("serve", "--json", "--port=0", *flags, "--", *as_flags(SMALL | FAULTS | (options or {})))
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            server = Served(process, folder, api_key)
            processes = psutil.Process(process.pid).children(recursive=True)
            yield server
        finally:
            process.terminate()
    until(lambda: have_ended(processes), 120)
    assert not list(temporary.glob("materialize-*"))


# An evaluation for `sweep --serve`. It is told what to do by files in the folder of its first argument.
ASK = """
import json, os, pathlib, sys, time, urllib.request
hooks, url, model, name, results = pathlib.Path(sys.argv[1]).parent, *sys.argv[2:]
def call(path, body=None):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ.get("VLLM_API_KEY", "")}
    request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
if not (hooks / f"lazy-{name}").exists():
    answer = call("/completions", dict(model=model, prompt=list(range(5, 45)), max_tokens=1, echo=True, logprobs=0))
    score = sum(answer["choices"][0]["logprobs"]["token_logprobs"][1:-1])
    pathlib.Path(results, "metrics.json").write_text(json.dumps({"score": score}))
seen = dict(name=name, url=url, model=model, files=os.listdir(model), served=call("/materialize"), pid=os.getpid())
with open(hooks / "log", "a") as log:
    print(json.dumps(seen), file=log)
if (hooks / f"swap-{name}").exists():
    call("/materialize/swap", {"to_base": True}), call("/materialize/swap", {"adapter": seen["served"]["adapters"]})
while (hooks / f"hold-{name}").exists():
    time.sleep(0.02)
"""


def asking(hooks):
    """It names the log and not its folder, whose every change would make the scores stale."""
    return [sys.executable, "-c", ASK, hooks / "log", "{url}", "{model}", "{name}", "{results}"]


def seen(hooks):
    """What each evaluation so far has seen, by its row's name."""
    lines = (hooks / "log").read_text().splitlines() if (hooks / "log").exists() else []
    return {entry["name"]: entry for entry in map(json.loads, lines)}
