"""A rerun redoes what is stale and nothing else, and findings stay with their rows."""

import json
import shlex
import shutil

import pytest
import torch
from support.cases import edit_tensors, read_json
from support.runs import answers, codes

from peft_materialize import MaterializeError, compare, materialize, sweep

FROM_TASK = 'echo $3 >> "$2"; echo "{\\"acc\\": $(cat "$1")}" > "$0/metrics.json"'


@pytest.fixture
def task(run):
    """The file that holds the command's score."""
    (path := run.case.root / "task.txt").write_text("0.5")
    run.save(1, 2).command = ["sh", "-c", FROM_TASK, "{results}", path, run.log, "{name}"]
    return path


def calls(run):
    return len(run.log.read_text().split())


def scores(run, metric="acc"):
    return {name: row.value for name, row in compare(run.results).metrics[metric].rows.items()}


def test_an_edit_is_announced_and_undoing_it_brings_the_old_scores_back(run, task, command):
    command(*run.arguments())
    task.write_text("0.9")
    assert f"{task} has changed, which redoes 2 rows" in command(*run.arguments())[2]
    assert scores(run) == {"checkpoint-1": 0.9, "checkpoint-2": 0.9}
    task.write_text("0.5")
    assert "redoes" not in command(*run.arguments())[2]
    assert (scores(run), calls(run)) == ({"checkpoint-1": 0.5, "checkpoint-2": 0.5}, 4)


def test_a_row_of_an_outdated_task_is_shown_so_and_does_not_compete(run, task, command):
    command(*run.arguments())
    task.write_text("0.1")
    command(*run.arguments("--last"))
    assert (run.statuses(), scores(run)) == ({"checkpoint-1": "outdated", "checkpoint-2": "ok"}, {"checkpoint-2": 0.1})


def test_keep_scores_keeps_every_row_and_redo_takes_the_chosen(run, task, command):
    command(*run.arguments())
    task.write_text("0.9")
    command(*run.arguments("--keep-scores", "--last"))
    command(*run.arguments("--redo", "--last"))
    assert scores(run) == {"checkpoint-1": 0.5, "checkpoint-2": 0.9}


def test_a_dry_run_says_which_rows_would_run_and_why(run, task, command):
    command(*run.arguments("--steps", "1"))
    task.write_text("0.9")
    command(*run.arguments("--steps", "2"))
    rows = json.loads(command(*run.save(3).arguments("--dry-run", "--json"))[1])["rows"]
    assert [row["reason"] for row in rows] == [f"{task} has changed", "it is done", "it has not been evaluated"]


def test_a_new_evaluation_runs_alone_and_an_unnamed_one_may_clear_the_row(run, task, command):
    for name in ("math", "code", "math"):
        command(*run.arguments("--evaluation", name))
    assert calls(run) == 4
    run.command = ["sh", "-c", 'rm -r "$0"; mkdir "$0"; echo \'{"f1": 1}\' > "$0/metrics.json"', "{results}"]
    for flags in ([], ["--redo"]):
        assert command(*run.arguments(*flags))[0] == 0
    assert list(compare(run.results).metrics) == ["code/acc", "f1", "math/acc"]


def test_a_recipes_evaluations_run_on_one_merge(run, command):
    show = [
        "sh",
        "-c",
        'stat -c \'{"inode": %i, "time": %.9Y}\' "$0/config.json" > "$1/metrics.json"',
        "{model}",
        "{results}",
    ]
    (recipe := run.case.root / "recipe.yaml").write_text(json.dumps({"evaluations": {"a": show, "b": show}}))
    run.command = []
    [row] = json.loads(command(*run.save(1).arguments("--config", recipe, "--json"))[1])["checkpoints"]
    assert (row["metrics"]["a/inode"], row["metrics"]["a/time"]) == (
        row["metrics"]["b/inode"],
        row["metrics"]["b/time"],
    )


def test_an_evaluation_does_not_get_the_model_that_the_one_before_has_edited(run):
    def patch(job):
        with open(f"{job.model}/config.json", "a") as file:  # noqa: PTH123
            return {"size": file.tell() + 0 * file.write(" ")}

    [row] = sweep(run.case.base, run.save(1).folder, run.results, {"a": patch, "b": patch}).rows
    assert row.metrics["a/size"] == row.metrics["b/size"]


def test_a_row_with_no_score_fails_and_is_done_once_its_file_appears(run, command):
    run.save(1, 2).leaving({"checkpoint-1": answers({1}), "checkpoint-2": {}})
    assert command(*run.arguments())[0] == 1
    assert codes(read_json(run.results / "checkpoint-2" / "outcome.json")["findings"]) == ["no-score"]
    shutil.copy(run.results / "checkpoint-1" / "samples.jsonl", run.results / "checkpoint-2")
    assert command(*run.arguments())[2].count("done earlier, acc") == 2


def test_a_wrong_merge_needs_accept_each_time_and_is_evaluated_once(run, task, command):
    run.case.base = materialize(run.case.base, run.folder / "checkpoint-1", run.case.root / "merged").path
    accept = ["--accept", "applied-twice"]
    assert [command(*run.arguments("--steps", "1", *flags))[0] for flags in ([], accept, [], accept)] == [1, 0, 1, 0]
    assert [command("compare", run.results, *flags)[0] for flags in ([], accept)] == [1, 0]
    assert calls(run) == 1


def test_an_untrained_step_0_is_a_note_and_its_losses_may_be_the_bases(run):
    edit_tensors(
        run.save(0).folder / "checkpoint-0" / "adapter_model.safetensors",
        lambda all: {k: 0 * v for k, v in all.items()},
    )
    losses = [{"id": number, "loss": 1 / (number + 3)} for number in range(40)]
    result = sweep(run.case.base, run.folder, run.results, lambda job: losses, include_base=True, strict=True)
    assert codes(result.findings) == ["untrained"]
    with pytest.raises(MaterializeError, match="cached-answers"):
        sweep(run.case.base, run.save(1).folder, run.results, lambda job: losses, include_base=True)


def test_a_hung_evaluation_fails_its_row_alone(run, command):
    run.save(1, 2).command = [
        "sh",
        "-c",
        "[ $1 = checkpoint-2 ] || sleep 60; echo '{\"acc\": 1}' > $0/metrics.json",
        "{results}",
        "{name}",
    ]
    assert command(*run.arguments("--timeout", "1s"))[0] == 1
    assert run.statuses() == {"checkpoint-1": "failed", "checkpoint-2": "ok"}


def test_the_time_left_is_told(run, task, command):
    assert " s left\n" in command(*run.arguments())[2]


def test_steps_that_came_and_went_between_two_sweeps_are_named(run, task, command):
    command(*run.arguments())
    shutil.rmtree(run.folder)
    findings = json.loads(command(*run.save(5, 6).arguments("--json"))[1])["findings"]
    assert codes(findings) == ["checkpoint-missed"]
    assert "step 3 and 4" in findings[0]["message"]


def test_a_function_runs_once_for_each_row_even_if_it_keeps_notes(run):
    seen = []

    def score(job):
        seen.append(job.name)
        return {"acc": torch.tensor(len(seen) / 4)}

    for _ in range(2):
        result = sweep(run.case.base, run.save(1, 2).folder, run.results, score)
    assert (result.metrics["acc"].best, seen) == ("checkpoint-2", ["checkpoint-1", "checkpoint-2"])


def test_a_function_that_raises_fails_its_row_and_the_error_has_the_rest(run):
    with pytest.raises(MaterializeError, match="ZeroDivisionError") as failure:
        sweep(run.case.base, run.save(1, 2).folder, run.results, lambda job: {"acc": 1 / (int(job.name[-1]) - 1)})
    assert [row.status for row in failure.value.result.rows] == ["failed", "ok"]


def test_the_folder_remembers_its_target_and_directions_and_ties_can_be_averaged(run, command):
    files = {
        f"checkpoint-{step}": {"samples.jsonl": [{"id": n, "wins": n < 10 + step} for n in range(30)]}
        for step in (1, 2)
    }
    flags = ["--target", "wins", "--higher-is-better", "wins", "--target-modules", "v_proj"]
    command(*run.save(1, 2).leaving(files).arguments(*flags))
    words = compare(run.results).pick.average.split()
    assert command(*words[1:-1], run.case.root / "averaged")[0] == 0
    assert words.count("--adapter") == 2
    assert read_json(run.case.root / "averaged" / "merge_manifest.json")["options"]["target_modules"] == ["v_proj"]


def test_a_dry_run_in_python_takes_plain_numbers_and_shows_its_rows(run):
    flags = dict(steps=range(2, 9), timeout=60, dry_run=True)
    plan = sweep(run.case.base, run.save(1, 2).folder, run.results, ["true"], **flags)
    assert plan.table()[1:] == [["checkpoint-2", "", "True", "it has not been evaluated"]]


def best_at(scale):
    return lambda job: {"acc": float(job.name.endswith(f"@{scale}"))}


def test_a_picks_path_alone_is_refused_if_it_won_at_another_scale(run, command):
    result = sweep(run.case.base, run.save(1).folder, run.results, best_at(0.5), scales=[0.5, 1], target="acc")
    assert (result.pick.scale, result.findings) == (0.5, [])
    code, printed, said = command("compare", run.results, "--pick")
    assert (code, printed) == (1, "") and "[pick-needs-flags]" in said and result.pick.command in said
    accepted = command("compare", run.results, "--pick", "--accept", "pick-needs-flags")
    assert accepted[:2] == (0, f"{result.pick.checkpoint}\n")


@pytest.mark.parametrize(("scales", "best"), [([0.5, 1], 1), ([0.5], 0.5)])
def test_a_picks_path_is_enough_at_scale_one_or_if_all_rows_had_its_flags(run, command, scales, best):
    sweep(run.case.base, run.save(1).folder, run.results, best_at(best), scales=scales, target="acc")
    assert command("compare", run.results, "--pick")[:2] == (0, f"{run.folder / 'checkpoint-1'}\n")


def test_a_picks_path_alone_is_refused_if_it_won_in_a_folder_with_other_merge_flags(run, command):
    plain, partial = run.case.root / "plain", run.case.root / "partial"
    sweep(run.case.base, run.save(1).folder, plain, lambda job: {"acc": 0.1})
    sweep(run.case.base, run.folder, partial, lambda job: {"acc": 0.9}, target_modules="v_proj")
    assert command("compare", partial, "--pick")[0] == 0
    code, _, said = command("compare", plain, partial, "--pick")
    assert code == 1 and "--target-modules=v_proj" in said


@pytest.mark.parametrize("flags", [{}, {"rounding": "stochastic", "dtype": "bfloat16", "ignore_keys": r"layers\.0\."}])
def test_the_picks_command_builds_the_model_that_was_scored(run, command, flags):
    flags = flags | {"scales": [0.5, 1], "target": "acc", "adapter": run.save(1, 2).folder / "checkpoint-1"}
    result = sweep(run.case.base, run.folder, run.results, best_at(0.5), steps=[2], accept="applied-twice", **flags)
    words = shlex.split(result.pick.command)[1:]
    built = json.loads(command(*words, "--accept", "applied-twice", "--json")[1])
    assert built["manifest"]["key"] == next(row.key for row in result.rows if row.name == result.pick.name)
