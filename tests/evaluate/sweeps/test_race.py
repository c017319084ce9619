"""`--race`, with a function and with a command."""

import json
import sys
import time
from collections import Counter

import pytest
from support.cases import read_json
from support.runs import codes, write_scores

from peft_materialize import MaterializeError, compare, sweep

pytestmark = pytest.mark.slow
COUNT = 200
# Arguments: the file of items, the row's name and its folder. Each step answers 15 more of 200 questions rightly.
COMMAND = """
import json, pathlib, sys
items, step = json.loads(open(sys.argv[1]).read()), int(sys.argv[2].partition("-")[2] or 0)
lines = [json.dumps({"id": item, "acc": item % 200 < 50 + 15 * step}) for item in IDS]
pathlib.Path(sys.argv[3], "samples.jsonl").write_text("\\n".join(lines))
"""


class Harness:
    """Later steps are better on the target, and those from `harmful` on are worse on the guard."""

    def __init__(self, run, harmful=99):
        self.run, self.harmful, self.scored = run.save(*range(1, 9)), harmful, Counter()

    def failure(self, row, folder):
        """While this file exists, that evaluation fails. A variable would be one of its inputs."""
        return self.run.case.root / f"fail {row} {folder}"

    def _samples(self, job, task, right):
        if self.failure(job.name, job.results.name).exists():
            raise RuntimeError("out of memory")
        items = range(COUNT) if job.items is None else job.items
        self.scored.update((job.name, task, item) for item in items)
        return [{"id": item, "acc": item < right} for item in items]

    def sweep(self, **flags):
        def step(job):
            return int(job.name.partition("-")[2] or 0)

        evaluations = {
            "new": lambda job: self._samples(job, "new", 50 + 15 * step(job)),
            "old": lambda job: self._samples(job, "old", 100 if step(job) >= self.harmful else 150),
        }
        return sweep(self.run.case.base, self.run.folder, self.run.results, evaluations, target="new", **flags)


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_race_finds_the_best_on_few_items_and_a_later_sweep_completes_the_rest(run, jobs):
    harness = Harness(run)
    result = harness.sweep(race=True, jobs=jobs)
    assert (result.pick.name, result.pick.beats_base) == ("checkpoint-8", True)
    assert sum(task == "new" for _, task, _ in harness.scored) < 0.4 * 9 * COUNT
    assert [(row.status, row.metrics) for row in result.rows[1:8]] == [("dropped", {})] * 7
    assert list(result.metrics["new/acc"].rows) == ["base", "checkpoint-8"]
    whole = harness.sweep(include_base=True)
    assert [row.metrics["new/acc"] for row in whole.rows] == [(50 + 15 * step) / COUNT for step in range(9)]
    assert set(harness.scored.values()) == {1}


@pytest.mark.parametrize("jobs", [1, 2])
def test_clear_violators_are_dropped_in_the_first_round(run, jobs):
    harness = Harness(run, harmful=5)
    assert harness.sweep(race=True, guard="old", jobs=jobs).pick.name == "checkpoint-4"
    assert sum(name == "checkpoint-8" for name, _, _ in harness.scored) < 0.4 * COUNT
    assert set(harness.scored.values()) == {1}


def test_a_guard_that_is_no_mean_of_samples_is_scored_whole_for_the_finalists(run):
    def translate(job):
        step, items = int(job.name.partition("-")[2] or 0), job.items or range(COUNT)
        samples = [{"id": item, "acc": item < 50 + 15 * step} for item in items]
        write_scores(job.results, {"samples.jsonl": samples, "metrics.json": {"bleu": 10 if step == 4 else 30}})

    result = sweep(
        run.case.base, run.save(1, 2, 3, 4).folder, run.results, translate, race=True, target="acc", guard="bleu=1"
    )
    assert (result.pick.name, [guard.name for guard in result.pick.excluded]) == ("checkpoint-3", ["checkpoint-4"])


def slow(start, item):
    def evaluate(job):
        step, items = int(job.name.partition("-")[2] or 0), job.items or range(COUNT)
        time.sleep(start + item * len(items))
        return [{"id": item, "acc": item < 50 + 15 * step} for item in items]

    return evaluate


@pytest.mark.parametrize("start, item, races", [(0.3, 0, False), (0, 0.02, True)])
def test_race_auto_races_only_if_that_saves_time(run, caplog, start, item, races):
    caplog.set_level("INFO", "peft_materialize")
    result = sweep(
        run.case.base, run.save(*range(1, 9)).folder, run.results, slow(start, item), race="auto", target="acc"
    )
    assert result.pick.name == "checkpoint-8"
    assert any(row.status == "dropped" for row in result.rows) == races
    assert ("scores every row in full" in caplog.text) != races
    assert len(read_json(run.results / ".memory.json")["race_plans"]) == 1


def test_race_auto_scores_everything_if_there_are_no_samples(run):
    result = sweep(run.case.base, run.save(1, 2).folder, run.results, lambda job: {"acc": 1}, race="auto", target="acc")
    assert [row.status for row in result.rows] == ["ok"] * 3


def test_a_race_resumes_and_scores_no_item_twice(run):
    harness = Harness(run)
    harness.failure("checkpoint-8", "round-2").touch()
    with pytest.raises(MaterializeError, match="out of memory"):
        harness.sweep(race=True)
    harness.failure("checkpoint-8", "round-2").unlink()
    assert harness.sweep(race=True).pick.name == "checkpoint-8"
    assert set(harness.scored.values()) == {1}


@pytest.mark.parametrize(
    "ids, exit_code, found",
    [
        ("items or range(200)", 0, []),
        ("range(200)", 0, ["items-ignored"]),
        ("range(len(items or [0] * 200))", 1, ["wrong-items"]),
    ],
)
def test_a_command_that_does_not_score_its_items_is_noticed(run, command, ids, exit_code, found):
    run.save(1, 2, 3).command = [
        sys.executable,
        "-S",
        "-c",
        COMMAND.replace("IDS", ids),
        "{items}",
        "{name}",
        "{results}",
    ]
    code, out, _ = command(*run.arguments("--race", "--target", "acc", "--json"))
    assert (code, codes(json.loads(out)["findings"])) == (exit_code, found)
    assert exit_code or compare(run.results).pick.name == "checkpoint-3"


def test_a_race_without_samples_is_refused_after_the_base(run):
    with pytest.raises(MaterializeError, match="needs the samples of acc"):
        sweep(run.case.base, run.save(1, 2).folder, run.results, lambda job: {"acc": 1}, race=True, target="acc")


def test_a_race_stops_if_one_of_the_bases_evaluations_fails(run):
    harness = Harness(run)
    harness.failure("base", "new").touch()
    with pytest.raises(MaterializeError, match="the base lacks scores"):
        harness.sweep(race=True)
    assert {name for name, _, _ in harness.scored} == {"base"}
