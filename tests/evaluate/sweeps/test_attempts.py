"""No stale score competes, and no finished evaluation runs again without need."""

import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.cases import PROGRAM, edit_json, read_json
from support.runs import codes, until

from peft_materialize import MaterializeError, compare, sweep

# $0 is the row's folder, $1 its name and $2 the task's folder. No sweep sees what $MEANWHILE does.
SCRIPT = (
    'echo $1 >> "$(printenv CALLS)"; eval "$MEANWHILE"; echo "{\\"acc\\": $(cat "$2/data.txt")}" > "$0/metrics.json"'
)


class Project:
    def __init__(self, run, command, monkeypatch):
        self.run, self._command, self._monkeypatch = run, command, monkeypatch
        self.tasks = run.case.root / "tasks"
        self.tasks.mkdir()
        self.data = self.tasks / "data.txt"
        self.data.write_text("0.5")
        run.command = ["sh", "-c", SCRIPT, "{results}", "{name}", self.tasks]
        monkeypatch.setenv("CALLS", str(run.log))
        self.meanwhile("")

    def meanwhile(self, script):
        self._monkeypatch.setenv("MEANWHILE", script)

    def sweep(self, *flags):
        """Returns the exit code and the steps that were evaluated."""
        self.run.log.write_text("")
        code, _, self.said = self._command(*self.run.arguments(*flags))
        return code, [int(name.rpartition("-")[2]) for name in self.run.log.read_text().split()]

    def scores(self):
        rows = compare(self.run.results).metrics["acc"].rows
        return {int(name.rpartition("-")[2]): row.value for name, row in rows.items()}


@pytest.fixture
def project(run, command, monkeypatch):
    return Project(run.save(1, 2, 3), command, monkeypatch)


def test_an_edit_during_a_sweep_outdates_the_rows_before_it(project):
    project.meanwhile('[ $1 = checkpoint-2 ] && echo 0.9 > "$2/data.txt"')
    assert project.sweep() == (1, [1, 2, 3, 2])
    assert "[task-changed]" in project.said and "data.txt" in project.said
    assert project.scores() == {2: 0.9, 3: 0.9}
    assert project.sweep() == (0, [1])


def test_an_edit_that_two_jobs_both_see_is_no_output(project):
    wait = 'touch "$0/../$1.on"; until [ -e "$0/../checkpoint-1.on" -a -e "$0/../checkpoint-2.on" ]; do sleep .1; done'
    project.meanwhile(f'{wait}; [ $1 = checkpoint-1 ] && echo 0.9 > "$2/data.txt"; sleep .5')
    code, steps = project.sweep("--steps", "1,2", "--jobs", "2")
    assert (code, sorted(steps), project.scores()) == (0, [1, 1, 2, 2], {1: 0.9, 2: 0.9})


def test_a_script_that_is_edited_during_every_row_is_no_output(project):
    (project.tasks / "grade.py").touch()
    project.meanwhile('echo "# $1" >> "$2/grade.py"')
    assert project.sweep() == (1, [1, 2, 3])


@pytest.mark.parametrize(
    "logging",
    ['date +%N >> "$2/run.log"', 'date +%N >> "$2/history"', 'date +%N > "$2/$1.txt"', 'touch "$2/$(date +%N).json"',
     'mkdir -p "$2/runs/$(date +%N)/a" && date > "$(ls -d "$2"/runs/*/a | tail -1)/$(date +%N).csv"'],
)  # fmt: skip
def test_the_commands_own_logs_redo_nothing_and_hide_no_edit(project, logging):
    if "history" in logging:
        (project.tasks / "history").write_text("of other sweeps")
    project.meanwhile(logging)
    assert project.sweep("--strict") == (0, [1, 2, 3])
    assert project.sweep("--strict") == (0, [])
    for path in set(project.tasks.rglob("*")) - {project.data}:
        if path.is_file():
            path.unlink()
    assert project.sweep() == (0, [])
    project.data.write_text("0.9")
    assert project.sweep() == (0, [1, 2, 3])


def test_output_that_is_edited_between_sweeps_was_an_input(project):
    project.meanwhile('echo 0.$(date +%N) > "$2/data.txt"')
    assert project.sweep("--steps", "1,2") == (0, [1, 2])
    project.data.write_text("0.9")
    assert project.sweep("--steps", "1,2") == (0, [1, 2])


def test_a_cache_that_is_written_once_is_a_doubt_until_another_row_competes(project):
    project.meanwhile('[ -e "$2/cache.db" ] || echo x > "$2/cache.db"')
    assert project.sweep("--steps", "1") == (0, [1])
    assert "[input-unexplained]" in project.said and "--ignore-changes" in project.said
    assert project.sweep("--steps", "1") == (0, [])
    assert project.sweep("--strict") == (0, [2, 3, 1])


def test_ignore_changes_is_remembered(project):
    project.meanwhile('[ -e "$2/cache.db" ] || echo x > "$2/cache.db"')
    assert project.sweep("--strict", "--ignore-changes", project.tasks / "cache.db") == (0, [1, 2, 3])
    (project.tasks / "cache.db").write_text("y")
    assert project.sweep("--strict") == (0, [])


def test_depends_is_remembered(project):
    (grader := project.run.case.root / "grader.txt").touch()
    project.sweep("--depends", grader)
    grader.write_text("edited")
    assert project.sweep() == (0, [1, 2, 3]) and "grader.txt has changed" in project.said


def test_the_same_files_from_another_folder_or_after_a_move_redo_nothing(project, monkeypatch):
    monkeypatch.chdir(project.tasks.parent)
    project.run.command[-1] = "tasks"
    project.sweep()
    moved = shutil.copytree(project.tasks, project.tasks.parent / "moved" / "tasks")
    monkeypatch.chdir(moved.parent)
    assert project.sweep() == (0, [])
    monkeypatch.chdir(project.tasks.parent)
    project.run.command[-1] = "./moved/tasks/"
    assert project.sweep() == (0, [])


def test_keep_scores_covers_another_command_and_no_other_model(project):
    project.run.command += ["--batch_size", "64"]
    project.meanwhile("[ $1 = checkpoint-3 -a $4 = 64 ] && exit 1")
    assert project.sweep()[0] == 1
    project.run.command[-1] = "32"
    edit_json(project.run.folder / "checkpoint-1" / "adapter_config.json", lora_alpha=3)
    assert project.sweep("--keep-scores") == (0, [1, 3])
    assert "--batch_size 64 is now --batch_size 32" in project.said and "adapter_config.json" in project.said
    assert project.sweep() == (0, [])


def test_a_changed_file_of_the_base_is_named(project):
    project.sweep("--last")
    edit_json(project.run.case.base / "generation_config.json", top_k=7)
    assert project.sweep("--last") == (0, [3]) and "the base's generation_config.json" in project.said


def test_the_pick_checks_the_inputs(project, command):
    project.sweep("--target", "acc")
    project.data.write_text("0.9")
    code, out, said = command("compare", project.run.results, "--pick")
    assert (code, out) == (1, "") and "[task-changed]" in said and "data.txt" in said
    assert command("compare", project.run.results, "--target", "none")[0] == 0
    shutil.rmtree(project.tasks)
    code, _, said = command("compare", project.run.results, "--pick")
    assert code == 0 and "[inputs-elsewhere]" in said


def test_an_attempt_is_never_written_again(project):
    project.sweep()
    records = {path: path.stat().st_mtime_ns for path in project.run.results.glob(".attempts/*/*.json")}
    project.sweep()
    assert len(list(project.run.results.glob(".attempts/*/*.json"))) == 3
    for score in ("0.9", "0.5"):
        project.data.write_text(score)
        project.sweep()
    assert {path: path.stat().st_mtime_ns for path in records} == records
    assert read_json(project.run.results / "checkpoint-1" / "metrics.json") == {"acc": 0.5}


def test_a_row_whose_folder_is_deleted_leaves_the_table_and_is_evaluated_again(project):
    project.sweep()
    shutil.rmtree(project.run.results / "checkpoint-2")
    assert list(project.scores()) == [1, 3]
    assert project.sweep() == (0, [2])


def test_results_that_were_copied_without_their_attempts_stay_done(project):
    project.sweep()
    shutil.rmtree(project.run.results / ".attempts")
    assert list(project.scores()) == [1, 2, 3]
    assert project.sweep() == (0, [])


@pytest.mark.slow
def test_a_kill_after_the_command_cleared_its_folder_loses_nothing(project):
    project.sweep("--evaluation", "math", "--steps", "1")
    begun = project.run.case.root / "begun"
    project.meanwhile(f'rm -rf "$0"; mkdir "$0"; touch "$0/part.jsonl" {begun}; sleep 100')
    with subprocess.Popen(
        [*PROGRAM, *project.run.arguments("--steps", "1", "--target", "acc", "--guard", "none")]
    ) as process:
        until(begun.exists)
        process.send_signal(signal.SIGKILL)
    assert read_json(project.run.results / ".memory.json")["target"] == ["acc"]
    project.meanwhile("")
    assert project.sweep("--steps", "1") == (0, [1])
    assert list(compare(project.run.results).metrics) == ["acc", "math/acc"]
    assert (project.run.results / "checkpoint-1" / "math" / "metrics.json").exists()


def test_a_mistyped_goal_is_not_remembered(project):
    assert project.sweep("--target", "acc")[0] == 0
    assert project.sweep("--target", "acx")[0] == 2
    assert compare(project.run.results).pick


def test_three_rows_that_fail_alike_stop_the_sweep_and_show_the_log_once(project):
    project.run.save(4, 5, 6)
    project.meanwhile('echo "$(date +%T.%N) no task named quizz"; exit 1')
    assert project.sweep() == (1, [1, 2, 3])
    assert "the sweep stopped" in project.said and project.said.count("no task named quizz") == 2
    assert "quizz" not in (project.run.results / "sweep.json").read_text()


@pytest.mark.parametrize("failure, flags", [("exit ${1#checkpoint-}", []), ("sleep 9", ["--timeout", "0.2s"])])
def test_timeouts_and_different_failures_do_not_stop_it(project, failure, flags):
    project.run.save(4)
    project.meanwhile(failure)
    assert project.sweep(*flags) == (1, [1, 2, 3, 4])


def test_a_finding_that_all_rows_share_is_said_once(project):
    project.meanwhile("exit 0")
    project.sweep()
    assert project.said.count("[nothing-scored]") == 1 and "3 rows have the finding nothing-scored" in project.said


def test_an_untracked_path_is_named_once(project, monkeypatch):
    monkeypatch.chdir(project.tasks)
    project.run.command[-1] = "."
    project.sweep()
    assert project.said.count("[path-untracked]") == 1 and "--depends" in project.said


def test_each_outcome_has_its_timings_and_the_sweep_says_where_the_time_went(project):
    project.meanwhile("sleep 0.2")
    project.sweep("--last")
    timings = read_json(project.run.results / "checkpoint-3" / "outcome.json")["timings"]
    assert timings["command"] >= 0.2 and timings["model"] > 0 and "\ntook " in project.said


def test_a_cache_that_cannot_be_written_is_refused_before_any_row(project, monkeypatch):
    monkeypatch.setenv("MATERIALIZE_CACHE", str(project.data / "cache"))
    assert project.sweep() == (2, []) and "MATERIALIZE_CACHE" in project.said


def test_rows_that_were_asked_other_questions_do_not_compete(run, monkeypatch):
    def quiz(job):
        return [{"id": item, "acc": item % 2, "prompt": f"{os.environ['WORDING']} {item}"} for item in range(20)]

    monkeypatch.setenv("WORDING", "What is")
    sweep(run.case.base, run.save(1, 2).folder, run.results, quiz, steps=1)
    monkeypatch.setenv("WORDING", "Name")
    with pytest.raises(MaterializeError, match="other-questions") as refusal:
        sweep(run.case.base, run.folder, run.results, quiz)
    assert list(refusal.value.result.metrics["acc"].rows) == ["checkpoint-2"]
    assert len(sweep(run.case.base, run.folder, run.results, quiz).metrics["acc"].rows) == 2


def shuffling(count):
    data = list(range(count))

    def evaluate(job):
        random.shuffle(data)
        return {"acc": len(data), "drawn": random.random()}

    return evaluate


def test_a_function_that_shuffles_its_data_is_redone_only_for_other_data(run):
    def swept(count):
        return [row.metrics for row in sweep(run.case.base, run.folder, run.results, shuffling(count)).rows]

    run.save(1, 2)
    assert swept(10) == swept(10)
    assert [metrics["acc"] for metrics in swept(500)] == [500, 500]


def test_a_function_is_redone_when_a_file_that_it_names_changes(run):
    (path := run.case.root / "score.json").write_text("0.5")

    def evaluate(job):
        return {"acc": json.loads(Path(path).read_text())}

    sweep(run.case.base, run.save(1).folder, run.results, evaluate)
    path.write_text("0.9")
    assert codes(compare(run.results).findings) == ["task-changed"]
    assert sweep(run.case.base, run.folder, run.results, evaluate).rows[0].metrics == {"acc": 0.9}
