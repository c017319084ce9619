"""Sweeps that start vLLM, with real lm-eval and real Ray."""

import json
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import transformers as tf
from support.buckets import s3, s3_server  # noqa: F401
from support.cases import PROGRAM, edit_tensors, lora
from support.lm_eval_tasks import write_tasks
from support.runs import until
from support.serving import SIZES, asking, beside_vllm, have_ended, log_probabilities, seen
from support.smol import load, smol_folder
from support.tiny_models import save_adapter, save_base
from support.vllm_env import SMALL, as_flags, inspect_bin, vllm_bin, vllm_environ

pytestmark = pytest.mark.slow
SERVE = ["--serve", "--vllm-args", shlex.join(as_flags(SMALL))]


def save_run(root, steps):
    """Returns each checkpoint's live model."""
    vllm_bin()
    base, config = root / "base", lora(target_modules=["v_proj", "down_proj"])
    if not base.exists():
        save_base("llama", base, **SIZES)
    return {n: save_adapter(load(base), config, root / "run" / f"checkpoint-{n}", 0.03 * n) for n in steps}


def sweep_flags(root, results="results"):
    return ["sweep", "--json", "--base", root / "base", "--checkpoints", root / "run", "--results", root / results]


@contextmanager
def sweeping(root, *flags, **env):
    command = beside_vllm(*sweep_flags(root), *SERVE, *flags, "--", *asking(root))
    with (
        (root / "errors").open("w") as errors,
        subprocess.Popen(command, env=vllm_environ(**env), stdout=subprocess.PIPE, stderr=errors) as sweep,
    ):
        try:
            yield sweep
        finally:
            sweep.terminate()


def wait_for(root, sweep, *names):
    until(lambda: sweep.poll() is not None or seen(root).keys() >= set(names), 900)
    assert sweep.poll() is None, (root / "errors").read_text() + (root / "results" / "vllm.log").read_text()[-8000:]


def servers_of(parent):
    """The API servers below a process, by their URL."""
    found = {}
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if (words := process.cmdline())[2:4] == ["-m", "vllm.entrypoints.cli.main"]:
                found[f"http://127.0.0.1:{words[words.index('--port') + 1]}/v1"] = process
    return found


def with_children(servers):
    return [process for server in servers.values() for process in (server, *server.children(recursive=True))]


def test_lm_eval_scores_a_served_sweep_as_it_scores_folders(tmp_path):
    lm_eval, base = vllm_bin() / "lm_eval", save_base("llama", tmp_path / "base", vocab_size=49152, **SIZES)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(smol_folder(), name), base)
    save_run(tmp_path, (2, 10))
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "data.jsonl").write_text('{"q": "The sky is", "a": " blue"}\n{"q": "Grass is", "a": " green"}\n')
    task = dict(
        task="colours",
        dataset_path="json",
        dataset_kwargs={"data_files": {"test": str(tasks / "data.jsonl")}},
        test_split="test",
        output_type="loglikelihood",
        doc_to_text="q",
        doc_to_target="a",
        metric_list=[{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    )
    (tasks / "colours.yaml").write_text(json.dumps(task))

    def rows(command, *model):
        arguments = [
            *command,
            "--",
            lm_eval,
            *model,
            "--include_path",
            tasks,
            "--tasks=colours",
            "--output_path={results}",
        ]
        env = vllm_environ(HF_DATASETS_CACHE=tmp_path / "datasets")
        done = subprocess.run(arguments, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + "".join(log.read_text()[-4000:] for log in tmp_path.rglob("*.log"))
        assert "warning" not in done.stderr
        return json.loads(done.stdout)["checkpoints"]

    served = rows(
        beside_vllm(*sweep_flags(tmp_path, "served"), *SERVE),
        *("--model=local-completions", "--model_args=base_url={url}/completions,model={model}"),
        "--use_cache={results}/cache",
    )
    limits = ",".join(f"{name}={value}" for name, value in SMALL.items())
    folders = rows([*PROGRAM, *sweep_flags(tmp_path)], "--model=vllm", f"--model_args=pretrained={{model}},{limits}")
    assert [row["step"] for row in folders] == [2, 10] and folders[0]["metrics"] != folders[1]["metrics"]
    assert folders[0]["lower_is_better"] == list(folders[0]["metrics"]) == ["colours/perplexity"]
    for name in ("key", "delta_kept", "metrics"):
        assert [row[name] for row in served] == [row[name] for row in folders]


INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer, stderr

@scorer(metrics=[mean(), stderr()])
def score():
    async def of_reply(state, target):
        return Score(value=sum(state.output.completion.encode()) % 97)
    return of_reply

@task
def talk():
    return Task([Sample(f"Question {number}", id=number + 1) for number in range(24)], scorer=score())
"""


def test_lm_eval_and_inspect_race_on_one_server_and_inspects_cache_mixes_no_rows(tmp_path):
    base = save_base("llama", tmp_path / "base", vocab_size=49152, **SIZES)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(smol_folder(), name), base)
    save_run(tmp_path, (4, 10))
    (tmp_path / "talk.py").write_text(INSPECT_TASK)
    write_tasks(tmp_path / "tasks")
    evaluations = {
        "lm": f"{vllm_bin()}/lm_eval --model local-completions --include_path tasks --tasks plain --batch_size 4"
        " --model_args base_url={url}/completions,model={model} --output_path {results}",
        "chat": f"{inspect_bin()}/inspect eval talk.py --model vllm/{{model}} --model-base-url {{url}} --cache 1D"
        " --temperature 0 --max-tokens 2 --log-dir {results}",
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps({"evaluations": evaluations}))
    flags = [*sweep_flags(tmp_path), *SERVE, "--config=recipe.yaml", "--race", "--target=plain", "--target=talk"]
    flags += ["--higher-is-better=talk"]
    env = vllm_environ(HF_DATASETS_CACHE=tmp_path / "datasets", INSPECT_CACHE_DIR=tmp_path / "answers")
    done = subprocess.run(beside_vllm(*flags), cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + "".join(log.read_text()[-4000:] for log in tmp_path.rglob("*.log"))
    assert "warning" not in done.stderr
    result = json.loads(done.stdout)
    base_row, *rows = result["checkpoints"]
    dropped, winner = sorted(rows, key=lambda row: row["status"])
    assert (dropped["status"], winner["status"], winner["name"]) == ("dropped", "ok", result["pick"]["name"])
    assert winner["n"] == base_row["n"] == {"lm/plain/acc": 24, "chat/talk/score/mean": 24}
    assert winner["metrics"]["chat/talk/score/mean"] != base_row["metrics"]["chat/talk/score/mean"]
    assert result["target"]["paired"]
    logs = (tmp_path / "results" / winner["name"]).rglob("samples_plain_*")
    assert sum(len(log.read_text().splitlines()) for log in logs) == 24  # no item twice


def test_the_server_restarts_only_for_a_new_vocabulary_and_after_its_death(tmp_path):
    live = save_run(tmp_path, (1, 2, 3))
    edit_tensors(
        tmp_path / "run" / "checkpoint-2" / "adapter_model.safetensors", lambda all: all[max(all)].fill_(float("nan"))
    )
    for step in (4, 5):
        model, tokenizer = load(tmp_path / "base"), tf.AutoTokenizer.from_pretrained(tmp_path / "base")
        tokenizer.add_tokens(["<tool>"])
        tokenizer.chat_template = "<tool>"
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        folder = tmp_path / "run" / f"checkpoint-{step}"
        live[step] = save_adapter(model, lora(modules_to_save=["embed_tokens", "lm_head"]), folder, 0.01 * step)
        tokenizer.save_pretrained(folder)
    (first := tmp_path / "hold-checkpoint-4").touch()
    (last := tmp_path / "hold-checkpoint-5").touch()
    with sweeping(tmp_path) as sweep:
        wait_for(tmp_path, sweep, "checkpoint-4")
        [server] = servers_of(sweep.pid).values()
        killed = [server, *server.children(recursive=True)]
        server.kill()
        until(lambda: have_ended(killed))
        first.unlink()
        wait_for(tmp_path, sweep, "checkpoint-5")
        processes = with_children(servers_of(sweep.pid))
        last.unlink()
        rows = json.load(sweep.stdout)["checkpoints"]
        assert sweep.wait() == 1 and processes and have_ended(processes)
    errors, evaluations = (tmp_path / "errors").read_text(), seen(tmp_path)
    assert [row["status"] for row in rows] == ["ok", "failed", "ok", "failed", "ok"]
    assert "NaN" in rows[1]["error"] and "stopped answering" in rows[3]["error"]
    assert errors.count("restarting vLLM") == 2 and "vocab_size is 96" in errors and "it has died" in errors
    assert evaluations["checkpoint-1"]["url"] == evaluations["checkpoint-3"]["url"]
    assert "chat_template.jinja" in evaluations["checkpoint-5"]["files"]
    assert not any(Path(entry["model"]).exists() for entry in evaluations.values())
    for row in rows[::2]:
        expected = log_probabilities(live[row["step"]], list(range(5, 45))).sum()
        assert row["metrics"]["score"] == pytest.approx(float(expected), abs=0.1)

    with sweeping(tmp_path, "--steps=1,3,5") as sweep:
        sweep.communicate()
    assert sweep.returncode == 0 and "starting vLLM" not in (tmp_path / "errors").read_text()


def test_a_run_in_a_bucket_is_swapped_into_one_server(tmp_path, s3):  # noqa: F811
    live = save_run(tmp_path, (1, 5))
    base, run = (s3.put(tmp_path / name, f"{s3.url}/{name}") for name in ("base", "run"))
    flags = ["--base", base, "--checkpoints", run, "--results", tmp_path / "results", *SERVE]
    command = beside_vllm("sweep", "--json", *flags, "--", *asking(tmp_path))
    done = subprocess.run(command, env=vllm_environ(), capture_output=True, text=True)
    assert done.returncode == 0 and "restarting" not in done.stderr, done.stderr
    expected = [float(log_probabilities(model, list(range(5, 45))).sum()) for model in live.values()]
    assert abs(expected[0] - expected[1]) > 0.2
    scores = [row["metrics"]["score"] for row in json.loads(done.stdout)["checkpoints"]]
    assert scores == pytest.approx(expected, abs=0.1)


def test_each_job_has_a_server_and_a_gpu_and_none_outlives_a_killed_sweep(tmp_path):
    save_run(tmp_path, (1, 2, 3))
    for step in (1, 3):
        (tmp_path / f"hold-checkpoint-{step}").touch()
    with sweeping(tmp_path, "--jobs=2", CUDA_VISIBLE_DEVICES="4,6", TMPDIR=tempfile.mkdtemp()) as sweep:
        wait_for(tmp_path, sweep, "checkpoint-1", "checkpoint-3")
        servers = servers_of(sweep.pid)
        urls = [seen(tmp_path)[f"checkpoint-{step}"]["url"] for step in (1, 2, 3)]
        assert [servers[url].environ()["CUDA_VISIBLE_DEVICES"] for url in urls] == ["4", "6", "6"]
        processes, temporary = with_children(servers), servers[urls[0]].environ()["TMPDIR"]
        sweep.kill()
    until(lambda: have_ended(processes))
    shutil.rmtree(temporary)


# One CPU, and so room for one actor.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
sizes = dict(num_cpus=1, num_gpus=0, object_store_memory=80_000_000)
cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **sizes)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def test_on_ray_the_server_lives_in_an_actor(tmp_path):
    save_run(tmp_path, (1, 2, 3))
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    (hold := tmp_path / "hold-checkpoint-1").touch()
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a length limit
        # With these settings Ray looks up no address, no cloud metadata and no usage server.
        env = dict(
            HOME=tmp_path / "home", RAY_USAGE_STATS_ENABLED=0, RAY_USAGE_STATS_REPORT_URL="",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, RAY_TMPDIR=short, VLLM_CACHE_ROOT=Path.home() / ".cache" / "vllm",
            RAY_worker_niceness=0,  # on a busy machine, an actor would otherwise hardly run
        )  # fmt: skip
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with (
            subprocess.Popen([vllm_bin() / "python", "-c", CLUSTER], env=vllm_environ(**env), **pipes) as cluster,
            sweeping(
                tmp_path, "--executor=ray", "--jobs=2", "--ray-address", cluster.stdout.readline().strip(), **env
            ) as sweep,
        ):
            wait_for(tmp_path, sweep, "checkpoint-1")
            [server] = (servers := servers_of(cluster.pid)).values()
            assert any("EvaluationActor" in " ".join(parent.cmdline()) for parent in server.parents())
            processes = with_children(servers)
            hold.unlink()
            rows = json.load(sweep.stdout)["checkpoints"]
            assert sweep.wait() == 0 and have_ended(processes)
    assert {entry["url"] for entry in seen(tmp_path).values()} == set(servers)
    assert len({row["metrics"]["score"] for row in rows}) == 3
