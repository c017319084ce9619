"""`ship`, after real sweeps of a tiny model."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support.buckets import s3, s3_server  # noqa: F401
from support.cases import cli, edit_json, edit_tensors, read_json, snapshot, weights
from support.runs import Run, codes

from peft_materialize import MaterializeError, compare, materialize, ship, sweep, verify

SECRET = "hunter2hunter2"
# Arguments: the model, its row's name, its results, and a file with each row's counts of right answers.
EVALUATE = """
import hashlib, json, os, pathlib, sys
model, name, results, skills = sys.argv[1:5]
shards = pathlib.Path(model).glob("*.safetensors")
digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in shards}
with open(os.environ["SEEN"], "a") as seen:
    print(json.dumps([name, digests]), file=seen)
skill = json.loads(os.environ.get("SMALLER") or "null") or json.load(open(skills))[name]
with open(results + "/samples.jsonl", "w") as file:
    for n in range(200):
        line = {"id": n, "prompt": f"private question {n}", "output": "private answer"}
        print(json.dumps(line | {metric: n < count for metric, count in skill.items()}), file=file)
"""
SKILLS = {"base": (40, 180), "checkpoint-1": (138, 180), "checkpoint-2": (140, 180), "checkpoint-3": (180, 100)}
COPY = "cp -r {model} {output}"


class Swept(Run):
    """A finished sweep, whose pick is checkpoint-2. checkpoint-1 is tied with it, and checkpoint-3 fails the guard."""

    def __init__(self, case, monkeypatch):
        super().__init__(case)
        self.save(1, 2, 3)
        self.output, self.skills, self._monkeypatch = case.output, case.root / "skills.json", monkeypatch
        (case.base / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe base's card.\n")
        (case.base / "LICENSE").write_text("The licence.\n")
        self.skills.write_text(json.dumps({row: dict(new_acc=new, old_acc=old) for row, (new, old) in SKILLS.items()}))
        self.command = [
            sys.executable,
            "-Sc",
            EVALUATE,
            "{model}",
            "{name}",
            "{results}",
            self.skills,
            f"--key={SECRET}",
        ]
        monkeypatch.setenv("SEEN", str(self.log))

    def sweep(self, **flags):
        flags = dict(target="new_acc", guard="old_acc", base=self.case.base) | flags
        sweep(flags.pop("base"), self.folder, self.results, self.command, **flags)
        self.log.unlink()
        return self

    def smaller_scores(self, new, old=180):
        self._monkeypatch.setenv("SMALLER", json.dumps({"new_acc": new, "old_acc": old}))

    def ship(self, **flags):
        return ship(self.results, self.output, **flags)

    def refused(self, words, exit_code=1, **flags):
        with pytest.raises(MaterializeError, match=words) as refusal:
            self.ship(**flags)
        assert refusal.value.exit_code == exit_code
        assert not self.output.exists()


@pytest.fixture
def run(trained, monkeypatch):
    return Swept(trained, monkeypatch)


@pytest.fixture
def swept(run):
    return run.sweep()


def assert_same_weights(folder, other):
    ours, theirs = weights(folder), weights(other)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_the_command_that_compare_prints_ships_the_pick_and_a_rerun_is_a_hit(swept, command, cache, monkeypatch):
    monkeypatch.chdir(swept.case.root)
    words = shlex.split(command("compare", swept.results)[2].splitlines()[-1])
    assert words[:3] == ["next:", "materialize", "ship"]
    shipped = swept.case.root / "shipped"
    assert command(*words[2:])[:2] == (0, f"{shipped}\n")
    assert not list(cache.glob("merges-v1/*/config.json"))
    assert_same_weights(shipped, materialize(swept.case.base, swept.folder / "checkpoint-2").path)
    assert verify(shipped).manifest["files"].keys() >= {"README.md", "evaluation.json", "LICENSE"}
    before = snapshot(shipped)
    assert json.loads(command(*words[2:], "--json")[1])["cached"] and snapshot(shipped) == before


def test_it_merges_with_the_flags_that_were_scored(run):
    run.sweep(scale=0.5, dtype="float32", target_modules="q_proj").ship()
    flags = dict(scale=0.5, dtype="float32", target_modules="q_proj")
    assert_same_weights(run.output, materialize(run.case.base, run.folder / "checkpoint-2", **flags).path)


def test_the_card_and_the_evidence_say_why_and_nothing_private(run):
    for checkpoint in run.folder.iterdir():
        edit_json(checkpoint / "adapter_config.json", base_model_name_or_path="org/base")
    evaluation = run.sweep(tokenizer=run.case.base).ship().evaluation
    assert evaluation == read_json(run.output / "evaluation.json")
    assert evaluation["checkpoint"] == {"name": "checkpoint-2", "step": 2, "scale": None}
    new, _ = evaluation["scores"]
    assert (new["base"]["value"], new["shipped"]["value"], new["vs_base"]) == (0.2, 0.7, "better")
    assert new["shipped"]["stderr"] == pytest.approx((0.7 * 0.3 / 199) ** 0.5)
    assert [(guard["metric"], guard["result"]) for guard in evaluation["guards"]] == [("old_acc", "passed")]
    assert ([tie["name"] for tie in evaluation["ties"]], evaluation["excluded"]) == (["checkpoint-1"], ["checkpoint-3"])
    card = ModelCard.load(run.output / "README.md")
    assert (card.data.base_model, card.data.license) == ("org/base", "apache-2.0")
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == dict(
        new_acc=0.7, old_acc=0.9
    )
    assert "a little too high" in card.text
    for name in ("README.md", "evaluation.json", "merge_manifest.json"):
        text = (run.output / name).read_text()
        assert not [word for word in (str(run.case.root), "private", SECRET, sys.executable) if word in text], name


def test_a_findings_paths_stay_out_of_the_manifest(run):
    for checkpoint in run.folder.iterdir():
        torch.save({"weight": torch.ones(2)}, checkpoint / "probe.pt")
    manifest = run.sweep().ship().manifest
    assert any("probe.pt" in found["message"] for found in manifest["findings"])
    assert str(run.case.root) not in json.dumps(manifest)


def test_users_text_stays_text_in_the_card(run):
    name = "x` | <img src=x>\n---\n[a](http://b) *acc*"
    skills = {row: {name: new} for row, (new, _) in SKILLS.items()}
    run.skills.write_text(json.dumps(skills))
    run.sweep(target=name, guard=None, higher_is_better=name).ship()
    card = ModelCard.load(run.output / "README.md")
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert not [tag for tag in ("<img", "<a ", "<em>", "<hr") if tag in page]
    assert page.count("<td>") == 5 and len(card.data.eval_results) == 1


def test_the_report_is_added_only_on_request(swept):
    assert "report.html" not in swept.ship().manifest["files"]
    assert "report.html" in swept.ship(with_report=True).manifest["files"]
    assert "private question" in (page := (swept.output / "report.html").read_text()) and SECRET not in page
    assert swept.ship() and not (swept.output / "report.html").exists()


def test_it_refuses_wherever_pick_would(swept):
    swept.refused("A guard excluded every checkpoint", guard="new_acc=0", target="old_acc", lower_is_better="new_acc")
    swept.refused("not shown to beat the base", target="old_acc")
    swept.skills.write_text(swept.skills.read_text() + " ")
    swept.refused("task-changed")


def test_it_refuses_a_model_that_is_not_the_scored_one(swept):
    edit_json(swept.folder / "checkpoint-2" / "adapter_config.json", lora_alpha=3)
    swept.refused("checkpoint-changed")
    swept.refused("no longer gives the model that was scored: .*adapter_config.json", accept="checkpoint-changed")
    shutil.rmtree(swept.folder / "checkpoint-2")
    swept.refused("is gone")


def test_it_refuses_a_base_that_has_changed(swept):
    edit_json(swept.case.base / "config.json", rms_norm_eps=0.1)
    swept.refused("no longer gives the model that was scored: the base's config.json differs")


def test_a_base_that_has_moved_is_found_by_its_flag(swept):
    assert swept.ship(base=swept.case.base.rename(swept.case.root / "moved")).evaluation["base"]["name"] == "moved"


def test_another_checkpoint_ships_on_request_and_the_card_says_so(swept):
    swept.refused("chosen-by-hand", checkpoint="checkpoint-3", strict=True)
    swept.refused("there is no row", 2, checkpoint="checkpoint-9")
    swept.refused("no trained checkpoint", checkpoint="base")
    shipped = swept.ship(checkpoint="checkpoint-3")
    assert (codes(shipped.findings), shipped.evaluation["is_pick"]) == (["chosen-by-hand"], False)
    card = (swept.output / "README.md").read_text()
    assert "not the evaluation's pick, which was `checkpoint-2`" in card and "| failed |" in card
    with pytest.raises(MaterializeError, match="holds another"):
        swept.ship()
    assert swept.ship(overwrite=True).name == "checkpoint-2"


@pytest.mark.parametrize("place", ["base", "results/checkpoint-2", "run"])
def test_it_never_writes_over_an_input(swept, place):
    before = snapshot(swept.case.root / place)
    with pytest.raises(MaterializeError):
        ship(swept.results, swept.case.root / place, overwrite=True)
    assert snapshot(swept.case.root / place) == before


@pytest.mark.parametrize("flags, row", [({"quantize": "fp8"}, "fp8"), ({"convert": COPY}, "converted")])
def test_a_smaller_models_very_files_are_scored_once_and_never_compete(swept, flags, row):
    swept.smaller_scores(190)
    shipped = swept.ship(evaluate=swept.command, **flags)
    files = {name: file["sha256"] for name, file in verify(swept.output).manifest["files"].items()}
    assert swept.seen() == [[f"checkpoint-2-{row}", {"model.safetensors": files["model.safetensors"]}]]
    kept = shipped.evaluation["smaller"]["gain_kept"]
    assert kept["low"] < kept["value"] == pytest.approx(1.5) and kept["high"] > 1.5
    assert ModelCard.load(swept.output / "README.md").data.eval_results[0].metric_value == 0.95
    assert ("quantization_config" in read_json(swept.output / "config.json")) == (row == "fp8")
    assert swept.ship(evaluate=swept.command, **flags).cached and len(swept.seen()) == 1
    assert compare(swept.results).pick.name == "checkpoint-2"
    with pytest.raises(MaterializeError, match="holds another"):
        materialize(swept.case.base, swept.folder / "checkpoint-2", swept.output)


@pytest.mark.parametrize("new, old, code", [(42, 180, "gain-lost"), (140, 150, "guard-failed")])
def test_a_smaller_model_that_lost_its_gain_or_fails_a_guard_is_refused(swept, new, old, code):
    swept.smaller_scores(new, old)
    for _ in range(2):
        swept.refused(code, quantize="fp8", evaluate=swept.command)


def test_a_smaller_model_needs_the_sweeps_own_evaluation_or_the_users_word(swept):
    swept.refused("unscored", quantize="fp8")
    swept.refused("other-evaluation", quantize="fp8", evaluate=[*swept.command, "--easier"])
    evaluation = swept.ship(quantize="fp8", accept="unscored").evaluation
    card = ModelCard.load(swept.output / "README.md")
    assert "These files were not scored" in card.text and not card.data.eval_results
    assert evaluation["scores"][0]["shipped"] is None and not swept.seen()


def test_a_sweeps_recipe_gives_the_evaluations(run, command):
    recipe = run.case.root / "sweep.yaml"
    words = list(map(str, run.command))
    settings = dict(base=str(run.case.base), checkpoints=str(run.folder), results=str(run.results), jobs=2)
    goals = dict(target="first/new_acc", guard="second/old_acc", evaluations={"first": words, "second": words})
    recipe.write_text(json.dumps(settings | goals))
    assert command("sweep", "--config", recipe)[0] == 0
    run.smaller_scores(120)
    shipping = ["ship", run.results, "--output", run.output, "--quantize", "fp8", "--config", recipe]
    assert "second decides the pick" in command(*shipping, "--evaluation", "first")[2]
    code, _, err = command(*shipping)
    assert code == 0 and "It keeps 80% (95% interval: " in err


def test_a_function_scores_a_smaller_model_too(run):
    def evaluate(job):
        return [{"id": n, "acc": n < (20 if job.name == "base" else 80)} for n in range(100)]

    sweep(run.case.base, run.folder, run.results, evaluate, include_base=True)
    assert run.ship(quantize="fp8", evaluate=evaluate).evaluation["smaller"]["gain_kept"]["value"] == 1


def test_a_quantized_model_with_the_full_models_very_losses_was_answered_by_a_cache(run):
    def evaluate(job):
        shift = {"base": 2, "checkpoint-1": 1, "checkpoint-2": 0.5}.get(job.name, 0)
        return [{"id": n, "loss": shift + 1 / (n + 3)} for n in range(50)]

    sweep(run.case.base, run.folder, run.results, evaluate, include_base=True)
    run.refused("cached-answers", quantize="fp8", evaluate=evaluate)
    assert run.ship(convert=COPY, evaluate=evaluate).name == "checkpoint-3"


@pytest.mark.parametrize(
    "script, words",
    [
        ("cp {model}/* {output}; echo out of memory; exit 3", "exited with 3\n  out of memory"),
        ("echo {model} {output}", "wrote no config.json"),
        ("cp {model}/*.json {output}", "no model.safetensors"),
        ("cp {model}/* {output}; truncate -s -9 {output}/model.safetensors", "no loadable model"),
        ('cp {model}/*.json {output}; cp "$0" {output}/model.safetensors', "conversion-incomplete"),
    ],
)
def test_a_converter_that_fails_or_writes_no_whole_model_ships_nothing(swept, cache, script, words):
    partial = shutil.copy(swept.case.base / "model.safetensors", swept.case.root / "partial.safetensors")
    edit_tensors(partial, lambda tensors: {name: value for name, value in tensors.items() if "1.mlp.up" not in name})
    swept.refused(words, convert=["sh", "-c", script, partial], accept="unscored")
    assert not list(cache.rglob("*.safetensors"))


def test_a_converters_logs_stay_behind_and_a_change_to_its_data_converts_again(swept):
    (data := swept.case.root / "train.jsonl").write_text("1")
    script = 'cp {model}/config.json {model}/*.safetensors {output}; pwd > {output}/run.log; echo 1 >> "$SEEN"'
    flags = dict(convert=["sh", "-c", script, data], accept="unscored", overwrite=True)
    files = swept.ship(**flags).manifest["files"]
    assert "run.log" not in files and files.keys() >= {"tokenizer.json", "LICENSE"}
    assert swept.ship(**flags).cached and len(swept.seen()) == 1
    data.write_text("2")
    assert not swept.ship(**flags).cached


def test_an_evaluation_that_edits_the_files_ships_nothing(swept):
    swept.smaller_scores(140)
    edits = ["sh", "-c", 'echo >> "$4/config.json"; "$@"', "sh", *swept.command]
    with pytest.raises(MaterializeError):
        swept.ship(convert=COPY, evaluate=edits, keep_scores=True)
    assert len(swept.seen()) == 1 and not swept.output.exists()


@pytest.mark.slow
def test_it_ships_to_a_bucket(swept, s3):  # noqa: F811
    assert [ship(swept.results, f"{s3.url}/model").cached for _ in range(2)] == [False, True]
    copy = materialize(swept.case.base, model=f"{s3.url}/model")
    assert_same_weights(copy.path, swept.ship().path)


@pytest.mark.slow
def test_it_ships_to_the_hub_and_keeps_a_card_that_is_there(hub, warm, monkeypatch):
    run = Swept(warm, monkeypatch).sweep()
    (mine := run.case.root / "mine").mkdir()
    (mine / "README.md").write_text("Mine.")
    hub.add("org/tuned", mine)
    shipping = ["ship", run.results, "--push-to", "org/tuned", "--json"]
    assert "has a README.md already" in cli(*shipping, env=hub.env).stderr
    done = [cli(*shipping, "--overwrite", env=hub.env) for _ in range(2)]
    assert [json.loads(result.stdout)["cached"] for result in done] == [False, True], done[0].stderr
    files = hub.repos["org/tuned"].files
    assert json.loads(files["merge_manifest.json"])["files"].keys() == files.keys() - {"merge_manifest.json"}
    assert ModelCard(files["README.md"].decode()).data.base_model == "org/base"
