"""A real Ray cluster of two nodes on loopback."""

import json
import os
import subprocess
import sys
import tempfile

import psutil
import pytest
from support.cases import PROGRAM, read_json
from support.runs import Run, is_gone, until
from support.vllm_env import inspect_bin

pytestmark = pytest.mark.slow

CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for number, cache in enumerate(sys.argv[1:]):
    os.environ["MATERIALIZE_CACHE"] = cache
    head = {} if number else {"include_dashboard": False}
    cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, object_store_memory=80_000_000, **head)
print(cluster.address, flush=True)
for line in sys.stdin:  # stands in for an autoscaler
    cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=1, object_store_memory=80_000_000)
cluster.shutdown()
"""


@pytest.fixture
def cluster(tmp_path):
    """With these settings Ray looks up no address, no cloud metadata and no usage server."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    caches = [tmp_path / "node-a", tmp_path / "node-b"]
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a length limit
        env = os.environ | dict(
            HOME=str(tmp_path / "home"), RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_TMPDIR=short,
            RAY_worker_niceness="0",  # on a busy machine, a worker would otherwise hardly run
        )  # fmt: skip
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with subprocess.Popen([sys.executable, "-c", CLUSTER, *caches], env=env, **pipes) as process:
            yield process.stdout.readline().strip(), env, caches, lambda: print(file=process.stdin, flush=True)


def test_each_node_merges_for_itself_and_a_lost_worker_is_retried(trained, cluster, cache):
    address, env, caches, _ = cluster
    run = Run(trained).save(1, 2, 3, 4)
    holds = [run.hook("hold-checkpoint-1"), run.hook("hold-checkpoint-2")]
    failing = run.hook("fail-checkpoint-4")
    arguments = [*PROGRAM, *run.arguments("--executor", "ray", "--ray-address", address)]
    with subprocess.Popen(arguments, env=env) as sweep:
        try:
            until(lambda: len(run.seen()) == 2)
            assert {next(c for c in caches if entry["model"].startswith(str(c))) for entry in run.seen()} == set(caches)
            victim = run.seen()[0]
            psutil.Process(victim["keeper"]).parent().kill()
            until(lambda: is_gone(victim["pid"]))
            until(lambda: run.names().count(victim["name"]) == 2)
        finally:
            for hold in holds:
                hold.unlink()
    assert sweep.returncode == 1 and list(run.statuses().values()) == ["ok", "ok", "ok", "failed"]
    assert not [path for folder in (*caches, cache) for path in folder.rglob("*.safetensors")]
    failing.unlink(), run.log.unlink()
    assert subprocess.run(arguments, env=env).returncode == 0 and run.names() == ["checkpoint-4"]


def test_a_worker_that_keeps_dying_gets_four_tries_and_a_gpu_node_is_waited_for(warm, cluster):
    address, env, _, add_gpu_node = cluster
    kinds = {"head": {"resources": {}, "max_workers": 0}, "gpu": {"resources": {"GPU": 1}, "max_workers": 2}}
    (warm.root / "home" / "ray_bootstrap_config.yaml").write_text(json.dumps({"available_node_types": kinds}))
    run = Run(warm).save(1)
    hold = run.hook("hold-checkpoint-1")
    arguments = [*PROGRAM, *run.arguments("--executor", "ray", "--ray-address", address)]
    with subprocess.Popen(arguments, env=env, stderr=subprocess.PIPE, text=True) as sweep:
        try:
            assert any("waits for the autoscaler" in line for line in sweep.stderr) and not run.seen()
            add_gpu_node()
            for tries in range(4):
                psutil.Process(until(lambda tries=tries: run.seen()[tries:])[0]["keeper"]).parent().kill()
            sweep.communicate(timeout=120)
        finally:
            hold.unlink()
            sweep.terminate()
    assert sweep.returncode == 1 and [entry["gpu"] for entry in run.seen()] == ["0"] * 4
    assert "after try 4" in read_json(run.results / "checkpoint-1" / "outcome.json")["error"]


RACE = """
import sys, time
from peft_materialize import MaterializeError, sweep

def evaluate(job):
    step = int(job.name.partition("-")[2] or 0)
    time.sleep(60 * (step == 1))
    return [{"id": item, "acc": item < 20 + 20 * step} for item in job.items or range(100)]

try:
    sweep(*sys.argv[2:], evaluate, race=True, target="acc", timeout=5, executor="ray", ray_address=sys.argv[1])
except MaterializeError as error:
    print(error.result.pick.name, *(row.status for row in error.result.rows))
"""


def test_a_function_races_on_the_nodes_and_one_that_hangs_fails_its_row_alone(warm, cluster):
    address, env, _, _ = cluster
    run = Run(warm).save(1, 2, 3)
    arguments = [sys.executable, "-c", RACE, address, warm.base, run.folder, run.results]
    done = subprocess.run(arguments, env=env, capture_output=True, text=True)
    assert done.stdout == "checkpoint-3 ok failed dropped ok\n", done.stderr


PARENT = """
import os, pathlib, psutil
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def parent():
    forked_from = psutil.Process().parent().ppid()
    pathlib.Path(os.environ["MATERIALIZE_RESULTS"], "metrics.json").write_text(f'{{"pid": {forked_from}}}')
    return Task([Sample("a")], solver=[])
"""


def test_an_actor_keeps_its_harness_warm(warm, cluster):
    address, env, _, _ = cluster
    run = Run(warm).save(1, 2)
    (warm.root / "parent.py").write_text(PARENT)
    run.command = [inspect_bin() / "inspect", "eval", "parent.py", "--model", "mockllm/model", "--log-dir", "{results}"]
    arguments = [*PROGRAM, *run.arguments("--executor", "ray", "--ray-address", address, "--jobs", "1", "--json")]
    rows = json.loads(subprocess.check_output(arguments, env=env, cwd=warm.root))["checkpoints"]
    [warm_parent] = {row["metrics"]["pid"] for row in rows}
    assert len(rows) == 2 and all(row["timings"]["harness_start"] for row in rows)
    until(lambda: is_gone(warm_parent))
