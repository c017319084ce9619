"""How a command is told which items to score."""

import json
import shlex
from pathlib import Path

import pytest

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.attempts.evaluators.items import Selection, with_selection


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


MANY = Selection({"mmlu": [f"question-{number}" for number in range(14_000)]}, needs_samples=True)


def test_inspect_gets_many_ids_in_a_file_unless_it_is_warm():
    words, _ = with_selection(["inspect", "eval", "mmlu.py"], MANY, Path())
    assert len(json.loads(Path(words[-1]).read_text())["eval_config"]["sample_id"]) == 14_000
    words, _ = with_selection(["inspect", "eval-set", "mmlu.py"], MANY, Path(), any_length=True)
    assert words[-1].count(",") == 13_999
    with pytest.raises(MaterializeError, match="eval-set"):
        with_selection(["inspect", "eval-set", "mmlu.py"], MANY, Path())
