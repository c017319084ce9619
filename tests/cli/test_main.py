import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support.cases import PROGRAM, lora, read_json, snapshot

from peft_materialize.cli.main import _parse
from peft_materialize.evaluate.attempts.evaluators.command import unfilled
from peft_materialize.evaluate.settings import make_sweep

ROOT = Path(__file__).parents[2]


def test_stdout_is_the_absolute_path_alone(trained, command, monkeypatch):
    monkeypatch.chdir(trained.root)
    code, out, err = command(
        "--base_model", "base", "--adapter", "adapter", "--output", "output", "--engine=transformers"
    )
    assert (code, out) == (0, f"{trained.output}\n")
    assert err.startswith("merged 4 modules") and err.count("\n") == 1
    assert command(*trained.flags, "--output", "output", "--quiet") == (0, out, "")
    assert json.loads(command(*trained.flags, "--output", "output", "--json")[1]) == {
        "path": str(trained.output),
        "cached": True,
        "findings": [],
        "base": str(trained.base),
        "adapters": [str(trained.adapter)],
        "manifest": read_json(trained.output / "merge_manifest.json"),
    }


def test_a_terminal_gets_a_bar_with_bytes_rate_and_time_left(warm):
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 100))
    subprocess.run([*PROGRAM, *warm.flags], stderr=writer, check=True, env=os.environ | {"TQDM_MININTERVAL": "0"})
    shown = os.read(reader, 1 << 16).decode()
    assert all(part in shown for part in ("writing", "%|", "B/s", "<00:"))


def test_dry_run_prints_the_plan_and_writes_nothing(trained, command):
    before = snapshot(trained.root)
    code, out, err = command(*trained.flags, "--output", trained.output, "--dry-run")
    assert code == 0 and out.count(" merge\n") == 4 and "would merge 4 modules" in err
    plan = json.loads(command(*trained.flags, "--dry-run", "--json", "--max-shard-size", "9kB")[1])["plan"]
    assert snapshot(trained.root) == before and not trained.output.exists()
    files = trained.merge(max_shard_size="9kB").manifest["files"]
    assert plan["shards"] == {name: entry["size"] for name, entry in files.items() if name.endswith("safetensors")}


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--scael", "2"], "unrecognized"),
        (["--scale", "nan"], "finite"),
        (["--max-shard-size", "big"], "5GB"),
        (["--ignore-keys", "("], "regular expression"),
        (["--engine", "stream", "--device-map", "auto"], "transformers engine"),
        (["--public"], "--push-to"),
        (["--config", "/no/such.yaml"], "/no/such.yaml"),
        (["--output", ""], "not empty"),
    ],
)
def test_bad_usage_exits_2_with_a_hint(trained, command, flags, words):
    code, out, err = command(*trained.flags, *flags)
    assert (code, out) == (2, "") and words in err and "\nhint: " in err
    assert json.loads(command(*trained.flags, *flags, "--json")[1])["exit_code"] == 2


def test_the_command_line_wins_over_a_recipe_as_windows_saves_it(trained, command, monkeypatch):
    monkeypatch.chdir(trained.root)
    lines = [
        "base_model: base",
        "adapter: [adapter]",
        "output: 2026-01-31",
        "scale: 5e-1",
        "dtype: float32",
        "json: true",
    ]
    (trained.root / "recipe.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = json.loads(command("--config", "recipe.yaml", "--scale", "-1e-1")[1])
    assert result["path"] == str(trained.root / "2026-01-31")
    assert (result["manifest"]["options"]["scale"], result["manifest"]["dtype"]) == ([-0.1], "float32")


@pytest.mark.parametrize(
    "text, words", [("scael: 2", "use scale"), ("scale: 1\nscale: 2", "line 2"), ("a: [", "line 1"), ("", "no options")]
)
def test_a_bad_recipe_is_named(trained, command, text, words):
    (trained.root / "recipe.yaml").write_text(text)
    code, _, err = command(*trained.flags, "--config", trained.root / "recipe.yaml")
    assert code == 2 and "recipe.yaml" in err and words in err


RECIPES = sorted((ROOT / "configs").glob("*.yaml"))
OF_SWEEPS = [path for path in RECIPES if "evaluations:" in path.read_text()]


@pytest.mark.parametrize("recipe", OF_SWEEPS, ids=lambda path: path.name)
def test_a_harnesss_recipe_is_a_sweep_on_a_server(recipe):
    """scripts/harness_logs runs each one's command with the real harness."""
    _, options = _parse(["sweep", "--config", str(recipe), "--base=b", "--checkpoints=c", "--results=r"])
    sweep = make_sweep({name: options[name] for name in options.keys() - {"command", "json", "quiet"}}, None)
    [evaluation] = sweep.to_run
    assert sweep.serve and recipe.stem.startswith(evaluation.name)
    assert unfilled(evaluation.command, {"tokenizer": ""}) == ["{model}", "{results}", "{url}"]


@pytest.mark.parametrize("recipe", [path for path in RECIPES if path not in OF_SWEEPS], ids=lambda path: path.name)
def test_example_recipes(case, command, recipe):
    trained = case().train(lora(lora_alpha=32))
    if "bare" in recipe.name:
        trained.adapter_config.unlink()
    assert command("--config", recipe, *trained.flags, "--output", trained.output)[0] == 0
    assert trained.error() < 0.04


@pytest.mark.parametrize("arguments, extra", [(["gguf", ".", "--output", "x"], "gguf"), (["ui"], "web")])
def test_a_missing_extra_gets_one_line(command, monkeypatch, arguments, extra):
    for module in ("gguf", "gradio"):
        monkeypatch.setitem(sys.modules, module, None)
    code, _, err = command(*arguments)
    assert code == 2 and f'pip install ".[{extra}]"' in err and err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(warm, source):
    pip, site = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"], warm.root / "site"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", warm.root / "dist", ROOT], check=True, capture_output=True
        )
    subprocess.run(
        [*pip, site, next(warm.root.glob("dist/*.whl")) if source == "wheel" else f"git+file://{ROOT}"], check=True
    )

    def run(*words):
        return subprocess.check_output(words, cwd=warm.root, env=os.environ | {"PYTHONPATH": str(site)}, text=True)

    assert run(sys.executable, "-c", "import peft_materialize; print(peft_materialize.__file__)").startswith(str(site))
    assert (site / "peft_materialize" / "py.typed").exists()
    run(site / "bin" / "materialize", *warm.flags, "--output", "output")
    run(site / "bin" / "materialize", "report", "output", "--output", "report.html")
    assert warm.error() < 0.04
