"""Sweeps that 755396f left in support/release-755396f, but for the folder and the host that they name."""

import json
import shutil
from pathlib import Path

import pytest
from support.cases import read_json

from peft_materialize import MaterializeError, compare, sweep

EVALUATE = ["sh", "eval.sh", "{name}", "{results}"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "support" / "release-755396f", tmp_path / "stored"))


def test_the_rows_are_compared_in_pairs_with_no_new_sweep():
    verdict = compare("results", strict=True).metrics["acc"]
    assert (verdict.best, verdict.beats_base, verdict.paired) == ("checkpoint-2", True, True)


def test_the_rows_stay_done_and_keep_their_scores():
    old = read_json("results/sweep.json")["checkpoints"]
    rows = sweep("base", "run", "results", EVALUATE, include_base=True, strict=True).rows
    assert [(row.started, row.metrics, row.stderr) for row in rows] == [
        (row["started"], row["metrics"], pytest.approx(row["stderr"], rel=1e-12)) for row in old
    ]
    assert list(Path("results").glob("sweep-edited-*")) == []


def test_an_edit_to_the_script_that_they_recorded_redoes_them():
    Path("eval.sh").write_text(Path("eval.sh").read_text().replace("5 + 15", "6 + 15"))
    rows = sweep("base", "run", "results", EVALUATE, include_base=True).rows
    assert [row.metrics["acc"] for row in rows] == [6 / 40, 21 / 40, 36 / 40]


def test_a_row_whose_merge_lost_its_change_is_refused_and_then_evaluated_again():
    with pytest.raises(MaterializeError, match="change-lost"):
        compare("faint-results")
    [row] = sweep("base", "run", "faint-results", EVALUATE, scale=0.002, last=1).rows
    assert row.delta_kept > 0.9
    [old] = Path("faint-results/.attempts").glob("*/*/outcome.json")
    assert json.loads(old.read_text())["delta_kept"] < 0.8
