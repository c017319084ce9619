import json
import shutil
import subprocess

import pytest
from support.cases import PROGRAM, lora, read_json
from support.lm_eval_tasks import write_tasks
from support.runs import Run
from support.smol import load, smol_folder
from support.tiny_models import save_adapter
from support.vllm_env import vllm_environ


@pytest.mark.slow
def test_real_lm_evals_samples_are_paired_for_every_kind_of_task(case, command):
    one = case(vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{smol_folder()}/{name}", one.base)
    run = Run(one)
    save_adapter(load(one.base), lora(target_modules=["v_proj", "down_proj"]), run.folder / "checkpoint-1", 0.3)
    run.command = write_tasks(one.root / "tasks")
    env = vllm_environ(HF_DATASETS_CACHE=str(one.root / "datasets"))
    done = subprocess.run([*PROGRAM, *run.arguments("--include-base")], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    found = json.loads(command("compare", run.results, "--json")[1])["metrics"]
    assert len(found) == 9 and all(verdict["paired"] for verdict in found.values())
    assert [found[name]["rows"][0]["n"] for name in ("colours/acc", "say/exact_match,word")] == [48, 24]
    stated = read_json(next(run.results.glob("base/*/results_*.json")))["results"]
    assert found["plain/acc"]["rows"][0]["stderr"] == stated["plain"]["acc_stderr,none"]
    assert command("report", run.results, "--output", page := one.root / "page.html")[0] == 0
    assert "Please: Question" in page.read_text()
