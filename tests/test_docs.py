"""The manual is true: its commands run, its links resolve, and its tables name what the code has."""

import importlib
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cases import edit_json, lora
from support.smol import SMOL
from support.tiny_models import load_base, save_adapter

import peft_materialize
from peft_materialize.cli.main import COMMANDS, _parse
from peft_materialize.cli.parser import CommandParser
from peft_materialize.common.findings.catalogue import CATALOGUE
from peft_materialize.evaluate.results.outcome import Outcome
from peft_materialize.merge.manifest import BlendManifest, LogitReport, MergeManifest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
WALKTHROUGH = ROOT / "scripts" / "walkthrough" / "example"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")

# These pages' commands are run in order, except with --serve. The rest need vLLM, the Hub, llama.cpp or a quantizer.
RUNNABLE = [
    "README.md", "merging.md", "verifying.md", "rounding.md", "choosing.md", "checkpoints.md", "cache.md", "blend.md",
    "verdicts.md",
]  # fmt: skip

# Stands in for the reader's eval.py: a loss for each of a few samples, which depends on the merged weights.
EVALUATE = """
import json, pathlib, sys
model, results = map(pathlib.Path, sys.argv[1:])
digest = json.loads((model / "merge_manifest.json").read_text())["files"]["model.safetensors"]["sha256"]
samples = [json.dumps({"id": index, "loss": int(digit, 16)}) for index, digit in enumerate(digest)]
(results / "samples.jsonl").write_text("\\n".join(samples))
"""

# Stands in for the score.py of choosing.md. The later checkpoints know more letters, and the last has forgotten sums.
SCORE = """
import json, pathlib, sys
results = pathlib.Path(sys.argv[2])
right = {"base": (5, 90), "checkpoint-8": (68, 90), "checkpoint-16": (70, 90), "checkpoint-24": (71, 50)}[results.name]
for task, count in zip(("letters", "sums"), right):
    (results / task).mkdir()
    samples = [json.dumps({"id": index, "acc": index < count}) for index in range(100)]
    (results / task / "samples.jsonl").write_text("\\n".join(samples))
"""


@dataclass
class Example:
    words: list[str]  # after `materialize`
    shown: list[str]  # the lines of output that the page gives


def blocks(page, *languages):
    return [body for language, body in FENCED.findall(PAGES[page].read_text()) if language in languages]


def examples(page):
    """A `console` block gives a command's output after it. An `sh` block has only commands."""
    for block in blocks(page, "sh", "console", ""):
        block = block.replace("\\\n", " ")
        steps = re.split(r"^\$ ", block, flags=re.MULTILINE)[1:] if block.startswith("$ ") else block.splitlines()
        for line, *shown in (step.splitlines() for step in steps if step):
            if match := re.match(r"materialize (.*)", line) or re.search(r"\$\(materialize (.*?)\)", line):
                yield Example(shlex.split(match[1], comments=True), shown)


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def section(title):
    return (
        (prose(PAGES["reference.md"]) + prose(PAGES["sweep-reference.md"]))
        .split(f"\n## {title}\n")[1]
        .partition("\n## ")[0]
    )


def first_cells(text):
    return " ".join(re.findall(r"^\| (.*?) \| ", text, re.MULTILINE))


def flags_of(name):
    parser = CommandParser(name, "")
    importlib.import_module(f"peft_materialize.cli.commands.{name}").declare(parser)
    return {flag for action in parser._actions for flag in action.option_strings if flag.startswith("--")}


@pytest.fixture(scope="module")
def inputs(bases, tmp_path_factory):
    """The files that the manual's commands name, for a tiny model."""
    folder = tmp_path_factory.mktemp("manual")
    base = shutil.copytree(bases("llama"), folder / "BASE")
    for step in (8, 16, 24):
        save_adapter(load_base("llama", base), lora(), folder / f"run/checkpoint-{step}", std=step / 1000)
        edit_json(folder / f"run/checkpoint-{step}/adapter_config.json", base_model_name_or_path="BASE")
    for name, step in (("CHECKPOINT", 24), ("SFT", 8)):
        shutil.copytree(folder / f"run/checkpoint-{step}", folder / name)
    save_adapter(load_base("llama", base), lora(target_modules=["down_proj"]), folder / "DPO")
    shutil.copy(folder / "CHECKPOINT/adapter_model.safetensors", folder / "lora.safetensors")
    weights = load_file(base / "model.safetensors")
    for name, factor in (("FINE_TUNE", 1.5), ("OTHER_FINE_TUNE", 0.5)):
        shutil.copytree(base, folder / name)
        save_file({key: value * factor for key, value in weights.items()}, folder / name / "model.safetensors")
    shutil.copytree(folder / "CHECKPOINT", folder / "with-fisher")
    torch.save(
        {key: value.abs() for key, value in weights.items() if "o_proj" in key}, folder / "with-fisher/fisher.pt"
    )
    adapter = load_file(folder / "lora.safetensors")
    (verl := folder / "run-of-verl/global_step_500/actor").mkdir(parents=True)
    trained = {key.replace(".weight", ".default.weight"): value for key, value in adapter.items()}
    torch.save(trained, verl / "model_world_size_1_rank_0.pt")
    shutil.copy(folder / "CHECKPOINT/adapter_config.json", verl)
    shutil.copytree(ROOT / "configs", folder / "configs")
    (folder / "eval.py").write_text(EVALUATE)
    (folder / "score.py").write_text(SCORE)
    return folder


@pytest.fixture
def workspace(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


@pytest.mark.parametrize("page", RUNNABLE)
def test_a_pages_commands_run_and_end_as_shown(workspace, command, page):
    found = [example for example in examples(page) if "--serve" not in example.words]
    assert found
    for example in found:
        words = [{SMOL: "BASE", "python": sys.executable}.get(word, word) for word in example.words]
        code, out, err = command(*words)
        assert bool(code) == any(line.startswith("error: ") for line in example.shown), (words, err)
        assert {line for line in example.shown if line.startswith("hint: ")} <= set(err.splitlines()), words
        # The figures are another model's, so only the first word of each line is compared.
        starts = {line.split()[0] for line in example.shown if re.match(r"[a-z]+:? ", line)}
        assert starts <= set((out + err).split()), (words, out, err)


def test_the_python_example_runs(workspace):
    [code] = blocks("merging.md", "python")
    exec(code, {})
    assert peft_materialize.verify("from-python").manifest["layers_merged"] == 4


def test_the_walkthrough_shows_its_own_recipe():
    [shown] = blocks("walkthrough.md", "yaml")
    assert shown in (WALKTHROUGH / "sweep.yaml").read_text()


def test_the_python_sweep_runs(workspace, capsys):
    [code] = blocks("evaluating.md", "python")
    exec(code, {"loss_of": lambda model, item: Path(model, "model.safetensors").read_bytes()[-item]})
    assert "/run/checkpoint-" in capsys.readouterr().out


def test_the_changelog_names_every_finding_that_stops_an_old_command():
    named = set(re.findall(r"`([a-z-]+)`", (ROOT / "CHANGELOG.md").read_text()))
    assert {code for code, kind in CATALOGUE.items() if kind.severity == "wrong"} - named == {"wrong-items"}


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_parser_accepts_every_command(page, monkeypatch):
    monkeypatch.chdir(WALKTHROUGH if any("sweep.yaml" in example.words for example in examples(page)) else ROOT)
    for example in examples(page):
        module, _ = _parse(example.words)
        name = example.words[0] if example.words[0] in COMMANDS else "merge"
        assert module.__name__.endswith(f".{name}")


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(PAGES[page])):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", prose(PAGES["README.md"]))) == PAGES.keys() - {"README.md"}


@pytest.mark.parametrize("name", ["merge", *COMMANDS])
def test_the_reference_lists_a_commands_flags_and_no_others(name):
    own = section("Merge flags" if name == "merge" else name)
    listed = set(FLAG.findall(first_cells(own)))
    shared = section("Every command") + (section("Merge flags") if "#merge-flags)" in own else "")
    assert listed <= flags_of(name) <= listed | set(FLAG.findall(first_cells(shared)))


@pytest.mark.parametrize(
    "title, kinds",
    [
        ("The manifest", [MergeManifest, BlendManifest]),
        ("A sweep's outcome", [Outcome]),
        ("JSON output", [LogitReport]),
    ],
)
def test_the_reference_lists_every_stored_key(title, kinds):
    listed = set(re.findall(r"`(\w+)`", first_cells(section(title))))
    assert {name for kind in kinds for name in kind.__struct_encode_fields__} <= listed


@pytest.mark.parametrize("module", ["peft_materialize", "peft_materialize.trainer", "peft_materialize.vllm"])
def test_the_reference_lists_every_public_name(module):
    assert set(importlib.import_module(module).__all__) <= set(re.findall(r"`(\w+)", section("Python")))


def test_the_page_of_findings_is_the_catalogue(capsys):
    runpy.run_path(str(ROOT / "scripts" / "findings_table.py"))
    assert PAGES["findings.md"].read_text().endswith(capsys.readouterr().out)
