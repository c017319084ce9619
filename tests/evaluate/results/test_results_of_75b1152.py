"""Sweeps that 75b1152 left in support/release-75b1152-sweeps.

race/          a race of four checkpoints
named/         two rows while tasks/easy.txt held 2. Then it held 5, and checkpoint-2 got that and the evaluation `math`
by-function/   what by_function.py wrote
"""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support.cases import read_json, snapshot

from peft_materialize import compare, sweep

EVALUATE = ["./score.sh", "{name}", "{results}", "tasks", "{items}"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    fixture = Path(__file__).parents[2] / "support" / "release-75b1152-sweeps"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "stored"))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    (tmp_path / "calls").touch()


def calls():
    return Path("../calls").read_text().split()


def shown(rows):
    return [(row.name, row.status, row.metrics) for row in rows]


@pytest.mark.parametrize("results", ["race", "named", "by-function"])
def test_the_table_is_read_as_it_was_left_and_nothing_is_written(results):
    before = snapshot(Path(results))
    old = read_json(f"{results}/sweep.json")["checkpoints"]
    assert shown(compare(results).rows) == [(row["name"], row["status"], row["metrics"]) for row in old]
    assert not Path(results, ".attempts").exists() and before.keys() == snapshot(Path(results)).keys()


def test_a_race_stays_done_and_a_full_sweep_only_completes_it():
    assert not any(row.would_run for row in sweep("base", "run", "race", EVALUATE, last=1, dry_run=True).plan.rows)
    assert sweep("base", "run", "race", EVALUATE, race=True).pick.name == "checkpoint-4"
    assert calls() == []
    rows = sweep("base", "run", "race", EVALUATE, include_base=True).rows
    assert [row.metrics["acc"] for row in rows] == [(5 + 8 * step) / 40 for step in range(5)]
    assert calls() == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert Path("race/checkpoint-1/round-2").is_dir()


def test_named_evaluations_stay_done_beside_a_new_one():
    for name in (None, "math", "code"):
        result = sweep("base", "run", "named", EVALUATE, steps=2, evaluation=name)
    assert (calls(), list(result.metrics)) == (["checkpoint-2"], ["acc", "code/acc", "math/acc"])


def test_undoing_a_change_brings_the_earlier_scores_back_also_after_the_migration():
    sweep("base", "run", "named", EVALUATE, steps=2)
    Path("tasks/easy.txt").write_text("2\n")
    rows = sweep("base", "run", "named", EVALUATE, steps="1,2").rows
    assert ([row.metrics["acc"] for row in rows], calls()) == ([10 / 40, 18 / 40], [])
    assert not Path("named/.previous").exists()


def test_an_edit_since_redoes_them_and_is_named(command):
    Path("tasks/easy.txt").write_text("6\n")
    places = ["--base", "base", "--checkpoints", "run", "--results", "named", "--steps", "2"]
    assert "\ntasks has changed, which redoes 1 row" in command("sweep", *places, "--", *EVALUATE)[2]
    assert calls() == ["checkpoint-2"]


def test_evaluations_that_a_kill_left_parked_come_back():
    Path("named/.parked/checkpoint-2").mkdir(parents=True)
    Path("named/checkpoint-2/math").rename("named/.parked/checkpoint-2/math")
    assert "math/acc" in compare("named").metrics
    sweep("base", "run", "named", EVALUATE, steps=2, evaluation="math")
    assert calls() == [] and Path("named/checkpoint-2/math/samples.jsonl").exists()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a function's code is that of one Python")
@pytest.mark.parametrize("items, evaluated", [("10", []), ("12", ["checkpoint-1"])])
def test_a_functions_rows_stay_done_for_the_same_data(monkeypatch, items, evaluated):
    monkeypatch.setenv("ITEMS", items)
    runpy.run_path("by_function.py", run_name="__main__")
    assert calls() == evaluated
