"""What a command or a function depends on. None of this needs a model."""

import functools
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from peft_materialize.common.files import digests
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.evaluate.inputs.function_inputs import function_task
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.task import command_task, settings_change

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


def reader(command, **fields):
    task = replace(command_task(shlex.split(command)), runs=(os.path.realpath("run"),), **fields)
    return InputReader(task, Path("results"))


def read(command, **fields):
    return reader(command, **fields).read()


def function_inputs(function):
    return function_task(function).variables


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


@pytest.mark.parametrize(
    "name", [".a.yaml.swp", ".DS_Store", "._a", "a.yaml~", "#a#", ".#a", "Thumbs.db", ".~lock.a#", "env/pyvenv.cfg"]
)
def test_an_editors_files_and_a_virtual_environment_do_not_count(name):
    before = read("true tasks")
    Path("tasks", name).parent.mkdir(exist_ok=True)
    Path("tasks", name).touch()
    assert read("true tasks") == before


@pytest.mark.parametrize("command", ["inspect eval eval.py", "sh -c 'inspect eval eval.py'", "uv run inspect eval x"])
def test_inspects_subcommand_is_no_folder(command):
    Path("eval").mkdir()
    Path("eval/notes").touch()
    assert "eval/notes" not in read(command)


def test_depends_adds_a_path_and_ignore_changes_takes_one_away():
    assert "eval.py" in read("true", depends=(".",))
    assert "data/test.jsonl" in read("true data")
    assert "data/test.jsonl" not in read("true data tasks", ignored=("data/test.jsonl",))


@pytest.mark.parametrize(
    "command, untracked",
    [("true --include_path .", ["."]), ("true tasks/.git", ["tasks/.git"]), ("true results/calls", ["results/calls"]),
     ("true data/{name}.jsonl", ["data"]), ("true data data/{name}.jsonl", []), ("true {results}/x {url}/v1", []),
     ("true --stop=. /dev/null tasks", []), ("sh -c 'cd / && echo $((4 / 2))'", [])],
)  # fmt: skip
def test_a_named_path_that_is_not_tracked_is_listed(command, untracked):
    assert reader(command).untracked_paths() == untracked


@pytest.mark.parametrize(
    "old, new, reason",
    [("true tasks", "true ./tasks/", None), ("true --data=tasks", "true --data=HERE/tasks", None),
     ("true 'my tasks'", "true 'HERE/my tasks/'", None), ("sh -c 'ls tasks'", "sh -c 'ls ./tasks/'", None),
     ("true tasks", "true data", "tasks is now data"), ("true org/a", "true org/a/", "org/a is now org/a/"),
     ("true -b 64 x", "true -b 32 x", "-b 64 is now -b 32"), ("sh -c 'a b'", "sh -c 'a --x b'", "--x is new")],
)  # fmt: skip
def test_another_spelling_is_the_same_command_and_another_word_is_named(old, new, reason):
    tasks = [command_task(shlex.split(text.replace("HERE", str(Path.cwd())))) for text in (old, new)]
    assert settings_change(*tasks) == (reason and f"the command has changed: {reason}")


def test_a_function_depends_on_the_files_and_the_modules_that_it_names(monkeypatch):
    Path("grading.py").write_text("def grade(): return 1")
    monkeypatch.syspath_prepend(Path.cwd())
    score = defined("from grading import grade\ndef score(job): return grade(open('data/test.jsonl'))", 0)
    assert {"grading.py", "data/test.jsonl"} <= InputReader(function_task(score), Path("results")).read().keys()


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


def test_the_files_that_a_script_spells_out_or_imports_are_inputs():
    Path("eval.py").write_text("import json, scoring\nopen('data/test.jsonl')\nprint('data', 'gone.txt')")
    Path("scoring.py").write_text("import eval\nRULES = 'shared.yaml'")
    files = {key for key in read("python eval.py {model}") if not key.endswith("/")}
    assert files == {"eval.py", "scoring.py", "data/test.jsonl", "shared.yaml"}
