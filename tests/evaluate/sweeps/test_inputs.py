"""What a command or a function depends on, and how it is told its items. None of this needs a model."""

import functools
import json
import os
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files import digests
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.evaluate.attempts.evaluators.dependencies import Dependencies
from peft_materialize.evaluate.attempts.evaluators.evaluation import Evaluation
from peft_materialize.evaluate.attempts.evaluators.function_inputs import function_inputs
from peft_materialize.evaluate.attempts.evaluators.items import Selection, with_selection
from peft_materialize.evaluate.results.memory import Latest, Memory, changed_inputs
from peft_materialize.evaluate.scheduling.executors.local_executor import gpu_slots

FILES = {
    "eval.py": "", "my tasks/a.txt": "", "data/test.jsonl": "", "data/other.jsonl": "", "shared.yaml": "", "test/x": "",
    "tasks/facts.yaml": "include: ../shared.yaml\ntest_split: test\ndataset_kwargs: {data_files: data/test.jsonl}",
    "one/task.yaml": "process_docs: !function utils.clean\noutput_path: data/other.jsonl", "one/utils.py": "",
    "tasks/__pycache__/a.pyc": "", "tasks/.git/index": "", "results/calls": "", "run/checkpoint-1/x": "",
}  # fmt: skip


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def dependencies(command, memory=None, depends=()):
    evaluation, ours = Evaluation(None, tuple(shlex.split(command))), [Path("results"), Path("run/checkpoint-1")]
    return Dependencies([evaluation], depends, ours, [Path("run")], memory or Memory())


def read(*arguments, **more):
    return dependencies(*arguments, **more).evaluations[0].inputs


@pytest.mark.parametrize(
    "command, edited, counts",
    [("true eval.py", "eval.py", True), ("true -m eval", "eval.py", True), ("true eval.py@task", "eval.py", True),
     ("true --args=a=1,data=data/test.jsonl", "data/test.jsonl", True), ("true 'my tasks'", "my tasks/a.txt", True),
     ("""sh -c 'true "my tasks"&&true'""", "my tasks/a.txt", True),
     ("sh -c 'cat data/*.jsonl'", "data/new.jsonl", True),
     ("true --include_path tasks", "tasks/new.yaml", True), ("true tasks", "data/test.jsonl", True),
     ("true tasks", "shared.yaml", True), ("true one/task.yaml", "one/utils.py", True),
     ("true one/task.yaml", "data/other.jsonl", False), ("true tasks", "test/x", False),
     ("true tasks", "tasks/__pycache__/a.pyc", False), ("true tasks", "tasks/.git/index", False),
     ("true .", "eval.py", False), ("true results/calls", "results/calls", False),
     ("true run", "run/checkpoint-1/x", False),
     ("true {results}/eval.py", "eval.py", False), ("sh -c 'true >> eval.py'", "eval.py", False)],
)  # fmt: skip
def test_an_edit_counts_if_the_command_names_the_file(command, edited, counts):
    before = read(command)
    with Path(edited).open("a") as file:
        file.write("\n# edited")
    assert (read(command) != before) == counts


def test_the_program_counts():
    (program := Path("eval.py")).chmod(0o755)
    before = read("./eval.py")
    program.write_text("edited")
    assert read("./eval.py") != before


def test_what_the_command_creates_is_no_input():
    first = dependencies("true log.txt tasks", memory := Memory())
    first.note_start(memory)
    Path("log.txt").touch(), Path("tasks/cache.db").touch()
    first.note_end(memory)
    assert read("true log.txt tasks", memory) == first.evaluations[0].inputs


def swept(command, memory, meanwhile):
    """A sweep that succeeds, and during which these files appear."""
    sweep = dependencies(command, memory)
    sweep.note_start(memory)
    for name, text in meanwhile.items():
        Path(name).write_text(text)
    memory.latest[""] = Latest(shlex.split(command), {})
    sweep.note_end(memory)
    return sweep.evaluations[0].inputs


@pytest.mark.parametrize(
    "command, edited, counts",
    [("true tasks new", "tasks/new.yaml", True), ("true tasks new", "tasks/new.jsonl", True),
     ("true tasks/new.jsonl", "tasks/new.jsonl", True), ("true tasks new", "tasks/cache.db", False),
     ("true tasks", "tasks/new.yaml", False)],
)  # fmt: skip
def test_a_task_that_was_added_during_a_sweep_counts_for_the_next_command(command, edited, counts):
    added = {"tasks/new.yaml": "data_files: new.jsonl", "tasks/new.jsonl": "", "tasks/cache.db": ""}
    swept("true tasks", memory := Memory(), added)
    swept("true tasks", memory, {})
    before = swept(command, memory, {})
    with Path(edited).open("a") as file:
        file.write("\n# edited")
    assert bool(changed_inputs(SimpleNamespace(inputs=before, some_inputs=False), read(command, memory))) == counts


def test_depends_is_remembered():
    dependencies("true", memory := Memory(), depends=["eval.py"]).note_start(memory)
    assert "eval.py" in read("true", memory)


def test_a_large_folder_is_hashed_once(monkeypatch):
    monkeypatch.setattr(digests, "_SETTLE_NS", 0)
    for number in range(200):
        Path(f"data/{number}").touch()
    before = read("no-such-program data")
    monkeypatch.setattr(LocalFile, "hash", None)
    assert read("no-such-program data") == before


def scorer(questions, limit=1):
    def helper():
        return questions

    def score(job, limit=limit):
        return helper()

    return score


@pytest.mark.parametrize(
    "first, second, same",
    [(scorer(["a"]), scorer(["a"]), True), (scorer(["a"]), scorer(["b"]), False), (scorer([]), scorer([], 2), False),
     (lambda job: 1, lambda job: 2, False), (functools.partial(scorer, 1), functools.partial(scorer, 2), False),
     (scorer(object()), scorer(object()), True)],
)  # fmt: skip
def test_a_function_depends_on_its_code_and_its_plain_data(first, second, same):
    assert (function_inputs(first) == function_inputs(second)) == same


def defined(source, value):
    """The function `score` of a notebook's cell, with `value` in the place of VALUE."""
    variables = {"__name__": "notebook"}
    exec(f"import argparse, dataclasses, functools, re, numpy\n{source.replace('VALUE', str(value))}", variables)
    return variables["score"]


USES = "\ndef score(job): return data"
DECORATOR = "def plain(inner):\n    def outer(job): return inner(job)\n    return outer\n"


@pytest.mark.parametrize(
    "source",
    [
        "import torch\n@torch.no_grad()\ndef score(job): return VALUE",
        f"{DECORATOR}@plain\ndef score(job): return VALUE",
        "@functools.cache\ndef data(): return VALUE" + USES,
        "data = lambda: VALUE\nscore = lambda job: data()",
        "data = {'a': lambda: VALUE}" + USES,
        "class data:\n    def grade(self): return VALUE" + USES,
        "class data:\n    @staticmethod\n    def grade(): return VALUE" + USES,
        "class Old:\n    LIMIT = VALUE\nclass data(Old): pass" + USES,
        "class Judge:\n    def __init__(self, n): self.n = n\ndata = Judge(VALUE)" + USES,
        "class Judge:\n    def grade(self): return VALUE\n    def __call__(self, job): self.grade()\nscore = Judge()",
        "class Judge:\n    def grade(self): return VALUE\n    def run(self, job): self.grade()\nscore = Judge().run",
        "args = argparse.Namespace(shots=VALUE)\ndef score(job): return args.shots",
        "data = argparse.Namespace(shots=VALUE)" + USES,
        "@dataclasses.dataclass\nclass Config:\n    def shots(self): return VALUE\ndata = Config()" + USES,
        "Item = dataclasses.make_dataclass('Item', ['answer'])\ndata = [Item(VALUE)]" + USES,
        "import msgspec\ndata = msgspec.defstruct('Sampling', ['temperature'])(VALUE)" + USES,
        "data = re.compile('a' * 300 + 'VALUE')" + USES,
        "data = numpy.arange(5000)\ndata[2500] = VALUE" + USES,
        "import torch\ndata = torch.full((3, 3), VALUE, dtype=torch.bfloat16).T" + USES,
        "import pandas\ndata = pandas.DataFrame({'answer': [[VALUE]]})" + USES,
        "import datasets\ndata = datasets.Dataset.from_dict({'q': list('abc')}).select(range(VALUE))" + USES,
    ],
)
def test_a_function_depends_on_what_it_wraps_calls_and_reads(source):
    first, again, edited = (function_inputs(defined(source, value)) for value in (1, 1, 2))
    assert first == again != edited


@pytest.mark.parametrize(
    "source",
    [
        "args = argparse.Namespace(shots=5, run_id=VALUE)\ndef score(job): return args.shots",
        "@dataclasses.dataclass\nclass Config:\n    shots: int\n    run_id: int\n"
        "args = Config(5, VALUE)\ndef score(job): return args.shots",
        "import torch\ndata = torch.nn.Linear(VALUE, 1)" + USES,
        "import logging\nlog = logging.getLogger('VALUE')\ndef score(job): log.info(job.name)",
        "def unused(): return VALUE\ndata = 1" + USES,
    ],
)
def test_a_function_does_not_depend_on_what_it_leaves_alone(source):
    assert function_inputs(defined(source, 1)) == function_inputs(defined(source, 2))


def test_a_library_function_that_is_imported_nearby_is_not_followed():
    from tempfile import gettempprefix

    assert not [name for name in function_inputs(lambda job: gettempprefix()) if "<lambda>" not in name]


def test_a_mapped_array_counts_by_its_files_time():
    data = np.memmap("tokens.bin", np.uint8, "w+", shape=4)
    before = function_inputs(score := lambda job: data)
    os.utime("tokens.bin", ns=(1, 1))
    assert function_inputs(score) != before


EVERYTHING = {"a": [0, 1, 2], "b": [0, 1], "in_group": [0, 1]}
SOME = Selection({"a": [0, 2]}, {"in_group": [1]}, EVERYTHING, needs_samples=True)


@pytest.mark.parametrize(
    "command, expected",
    [("lm_eval --tasks a b,group --limit 5", "lm_eval --tasks a,group --log_samples --samples ./samples.json"),
     ("python -m lm_eval -s {items} --tasks=a,b", "python -m lm_eval -s --tasks a --samples ./samples.json"),
     ("sh -c 'cd x && lm_eval -s -t a,b 2>log'", "sh -c 'cd x && lm_eval -s --tasks a --samples ./samples.json 2>log'"),
     ("inspect eval t.py --limit 5", "inspect eval t.py --sample-id a:0,a:2"), ("mine {items}", "mine {items}")],
)  # fmt: skip
def test_a_harness_gets_its_own_flags(command, expected):
    assert with_selection(shlex.split(command), SOME, Path())[0] == shlex.split(expected.replace("./", ""))


def test_lm_eval_is_never_given_an_empty_list_which_would_mean_all():
    with_selection(["lm_eval", "--tasks", "a,b,group"], SOME, Path())
    assert json.loads(Path("samples.json").read_text()) == {"a": [0, 2], "in_group": [1]}


@pytest.mark.parametrize(
    "jobs, each, expected",
    [(2, 4, ["0,1,2,3", "4,5,6,7"]), (1, 2, ["0,1"]), (3, 0.5, ["0", "0", "1"]), (2, None, ["0", "1"]), (1, 0, [""])],
)
def test_each_job_gets_its_gpus(monkeypatch, jobs, each, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in gpu_slots(jobs, each=each)] == expected
    with pytest.raises(MaterializeError, match="needs 12"):
        gpu_slots(3, each=4)
