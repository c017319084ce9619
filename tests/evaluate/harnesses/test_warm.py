"""Real lm-eval and Inspect, each in an environment of its own, forked from one warm start."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.cases import PROGRAM, lora, read_json
from support.lm_eval_tasks import write_tasks
from support.runs import Run, is_gone, until
from support.smol import load, smol_folder
from support.tiny_models import save_adapter
from support.vllm_env import inspect_bin, vllm_bin, vllm_environ

from peft_materialize.common.errors import Cancelled
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.evaluators.evaluation import CommandFailed, Evaluation, TimedOut, run_evaluation
from peft_materialize.evaluate.attempts.evaluators.items import Selection
from peft_materialize.evaluate.harnesses.command_lines import direct_call, installed_versions
from peft_materialize.evaluate.harnesses.warm.pool import WarmHarnesses
from peft_materialize.evaluate.results.store import read_scores

pytestmark = pytest.mark.slow

# It reports on its own process, and does what the file `mischief` says.
TASK = """
import builtins, json, os, subprocess, time
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import includes
from inspect_ai.solver import solver

@solver
def agree():
    async def solve(state, generate):
        state.output = ModelOutput.from_content("mockllm/model", "yes")
        return state
    return solve

@task
def quiz():
    builtins.runs = getattr(builtins, "runs", 0) + 1
    mischief = open("mischief").read() if os.path.exists("mischief") else ""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    seen = dict(runs=builtins.runs, pids=[os.getpid(), child.pid], gpu=os.environ.get("CUDA_VISIBLE_DEVICES"))
    global left_open
    left_open = open(os.environ["MATERIALIZE_RESULTS"] + "/seen", "w")
    json.dump(seen, left_open)
    if mischief:
        left_open.flush()
        os.abort() if mischief == "crash" else time.sleep(600)
    questions = json.load(open("questions.json"))
    samples = [Sample(name, id=name, target=target) for name, target in questions.items()]
    return Task(samples, solver=agree(), scorer=includes())
"""


class Notes(Progress):
    def __init__(self):
        super().__init__()
        self.notes = []

    def on_note(self, message):
        self.notes.append(message)


class Quiz:
    def __init__(self, folder):
        self.folder, self.count = folder, 0
        (folder / "quiz.py").write_text(TASK)
        self.command = (
            str(inspect_bin() / "inspect"),
            "eval",
            "quiz.py",
            "--model",
            "mockllm/model",
            "--log-dir",
            "{results}",
        )
        self.harnesses = WarmHarnesses([{}], folder)

    def ask(self, questions):
        (self.folder / "questions.json").write_text(json.dumps(questions))

    def run(self, warm=True, slot=None, timeout=None, selection=None, progress=None):
        self.count += 1
        self.results = self.folder / f"row-{self.count}"
        self.results.mkdir()
        evaluation, values = Evaluation(None, self.command, None, timeout), {"results": str(self.results)}
        with (self.results / "log").open("wb") as log:
            places = selection or Selection(), slot or {}, self.folder, log
            return run_evaluation(evaluation, values, *places, progress or Progress(), self.harnesses if warm else None)

    def seen(self):
        return read_json(self.results / "seen")

    def samples(self):
        [score] = read_scores(self.results).metrics.values()
        return dict(zip(score.samples.ids, score.samples.values.tolist(), strict=True))


@pytest.fixture(scope="module")
def shared_quiz(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("inspect-data")))
        quiz = Quiz(tmp_path_factory.mktemp("quiz"))
        yield quiz
        quiz.harnesses.close()


@pytest.fixture
def quiz(shared_quiz):
    (shared_quiz.folder / "mischief").unlink(missing_ok=True)
    shared_quiz.ask({"right": "yes", "wrong": "no"})
    return shared_quiz


def test_a_fork_scores_as_a_cold_start_does_and_keeps_no_state(quiz):
    quiz.run(warm=False)
    cold = quiz.samples()
    assert cold == {"right": 1, "wrong": 0}
    for _ in range(2):
        finished = quiz.run()
        assert (quiz.samples(), quiz.seen()["runs"]) == (cold, 1)
        assert all(map(is_gone, quiz.seen()["pids"]))
    assert finished.harness_start > 0
    assert {str(quiz.folder / name) for name in ("quiz.py", "questions.json")} <= finished.files_read.keys()


def test_a_fork_reads_the_task_anew(quiz):
    quiz.run()
    quiz.ask({"right": "no", "more": "yes"})
    quiz.run()
    assert quiz.samples() == {"right": 0, "more": 1}


def test_each_job_has_its_own_gpus(quiz):
    quiz.run(slot={"CUDA_VISIBLE_DEVICES": "3"})
    assert quiz.seen()["gpu"] == "3"
    quiz.run()
    assert quiz.seen()["gpu"] == os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("mischief, error", [("crash", CommandFailed), ("timeout", TimedOut), ("ctrl-c", Cancelled)])
def test_a_fork_that_ends_badly_leaves_no_process_and_harms_no_other(quiz, mischief, error):
    quiz.run()
    (quiz.folder / "mischief").write_text(mischief)
    progress, seen = Progress(), quiz.folder / f"row-{quiz.count + 1}" / "seen"
    if mischief == "ctrl-c":
        threading.Thread(
            target=lambda: until(lambda: seen.exists() and seen.read_text()) and progress.cancelled.set()
        ).start()
    with pytest.raises(error) as raised:
        quiz.run(timeout=15 if mischief == "timeout" else None, progress=progress)
    assert all(map(is_gone, quiz.seen()["pids"]))
    assert mischief != "crash" or raised.value.code == 128 + signal.SIGABRT
    (quiz.folder / "mischief").unlink()
    quiz.run()
    assert quiz.samples() == {"right": 1, "wrong": 0}


@pytest.mark.parametrize("warm", [True, False])
def test_more_ids_than_fit_into_an_argument(quiz, warm):
    ids = [f"{'long' * 1000}-{number}" for number in range(41)]
    quiz.ask(dict.fromkeys(ids, "yes"))
    quiz.run(warm, selection=Selection({"quiz": ids[:40]}, needs_samples=True))
    assert quiz.samples().keys() == set(ids[:40])


def test_a_launcher_and_a_module_are_recognised_and_a_wrapper_is_not(tmp_path):
    python, launcher = str(vllm_bin() / "python"), str(vllm_bin() / "lm_eval")
    assert direct_call([launcher, "--tasks", "a"]).python == direct_call([python, "-m", "lm_eval"]).python == python
    assert installed_versions([launcher])["lm-eval"].startswith("0.4")
    (wrapper := tmp_path / "lm_eval").write_text(f'#!/bin/sh\nexec {launcher} "$@"\n')
    wrapper.chmod(0o755)
    assert direct_call([str(wrapper)]) is None


def test_a_release_that_is_not_known_runs_cold_and_that_is_said_once(tmp_path):
    (tmp_path / "lm_eval").mkdir()
    (tmp_path / "lm_eval" / "__main__.py").write_text("print('cold')")
    (tmp_path / "lm_eval-9.0.dist-info").mkdir()
    (tmp_path / "lm_eval-9.0.dist-info" / "METADATA").write_text("Name: lm_eval\nVersion: 9.0\n")
    harnesses, progress = WarmHarnesses([{}], tmp_path), Notes()
    evaluation = Evaluation(None, (sys.executable, "-m", "lm_eval"))
    with (tmp_path / "log").open("wb") as log:
        for _ in range(2):
            run_evaluation(evaluation, {}, Selection(), {}, tmp_path, log, progress, harnesses)
    harnesses.close()
    assert (tmp_path / "log").read_text() == "cold\ncold\n"
    assert len(progress.notes) == 1 and "lm_eval 9.0" in progress.notes[0]


def logged_samples(folder):
    return {path.name.rpartition("_")[0]: path.read_text() for path in Path(folder).rglob("samples_*.jsonl")}


def test_a_sweep_with_warm_lm_eval_gives_the_cold_samples_and_knows_its_tasks_files(case):
    one = case(vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{smol_folder()}/{name}", one.base)
    run, tasks = Run(one), one.root / "tasks"
    for step in (1, 2):
        adapter = run.folder / f"checkpoint-{step}"
        save_adapter(load(one.base), lora(target_modules=["v_proj", "down_proj"]), adapter, 0.3 * step)
    run.command = [str(word).replace("colours,likely,text,say", "colours,say") for word in write_tasks(tasks, 6)]
    env = vllm_environ(HF_DATASETS_CACHE=str(one.root / "datasets"))

    def sweep(*flags):
        done = subprocess.run([*PROGRAM, *run.arguments(*flags)], env=env, cwd=one.root, capture_output=True, text=True)
        assert done.returncode == 0 and "warning" not in done.stderr and "anew" not in done.stderr, done.stderr
        return done.stderr

    assert "the items" in sweep()
    warm = logged_samples(run.results / "checkpoint-2")
    assert len(warm) == 3 and warm != logged_samples(run.results / "checkpoint-1")

    (tasks / "unrelated.yaml").write_text("task: unrelated\ndataset_kwargs: {data_files: tasks/more.jsonl}")
    (tasks / "more.jsonl").touch()
    (tasks / "likely.yaml").write_text((tasks / "likely.yaml").read_text() + "\n# edited")
    assert sweep().count("done earlier") == 2
    (tasks / "polite.yaml").write_text((tasks / "polite.yaml").read_text() + "\n# edited")
    assert "since tasks/polite.yaml has changed" in sweep("--dry-run")

    assert "the items" not in sweep("--last", "--cold-harness")
    assert logged_samples(run.results / "checkpoint-2") == warm
