"""`ship` with real llm-compressor, and with real vLLM."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support.cases import cli, lora, need, read_json
from support.serving import SIZES, beside_vllm, log_probabilities
from support.smol import SMOL, load, smol_folder
from support.tiny_models import save_adapter, save_base
from support.vllm_env import KEPT, ROOT, SMALL, as_flags, vllm_bin, vllm_environ

pytestmark = pytest.mark.slow


def test_the_w4a16_recipe_keeps_a_real_fine_tune_of_smollm2(tmp_path):
    compressor = KEPT / "quantizers-compressor"
    need((compressor / "stamp").exists(), "llm-compressor (run scripts/quantizers-env compressor)")
    smol_folder()
    folder = shutil.copytree(ROOT / "scripts" / "shipping" / "example", tmp_path / "example")
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(compressor)]), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "train.py"], cwd=folder, env=os.environ | env, check=True, capture_output=True)
    evaluation = ["--", sys.executable, "eval.py", "{model}", "{results}"]
    places = ["--base", SMOL, "--checkpoints", "run", "--results", "scores"]
    assert cli("sweep", *places, "--last", "--include-base", *evaluation, cwd=folder, env=env).returncode == 0

    recipe = [sys.executable, str(ROOT / "configs" / "w4a16.py"), "{model}", "{output}", "--data", "train.jsonl"]
    flags = ["--output", "small", "--json", "--convert", shlex.join([*recipe, "--samples", "64"])]
    done = cli("ship", "scores", *flags, *evaluation, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    shipped = json.loads(done.stdout)
    assert shipped["evaluation"]["smaller"]["gain_kept"]["low"] > 0.5
    assert shipped["evaluation"]["base"]["hub_id"] == SMOL
    [group] = read_json(folder / "small" / "config.json")["quantization_config"]["config_groups"].values()
    assert (group["weights"]["num_bits"], group["input_activations"]) == (4, None)
    assert sum(file["size"] for file in shipped["manifest"]["files"].values()) < 0.5 * 270e6
    assert not [path.name for path in (folder / "small").glob("*.json") if str(tmp_path) in path.read_text()]


# The loss is the distance of each token's log-probability from the trained model's own.
ASK = """
import json, sys, urllib.request
url, model, results, expected = sys.argv[1:]
body = dict(model=model, prompt=list(range(5, 45)), max_tokens=1, echo=True, logprobs=0)
request = urllib.request.Request(url + "/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
pairs = zip(answer["choices"][0]["logprobs"]["token_logprobs"][1:], json.loads(expected))
with open(results + "/samples.jsonl", "w") as file:
    for number, (ours, theirs) in enumerate(pairs):
        print(json.dumps({"id": number, "loss": abs(ours - theirs)}), file=file)
"""


def test_a_smaller_model_gets_a_server_of_its_own_if_the_evaluation_asks_one(tmp_path):
    vllm_bin()
    base = save_base("llama", tmp_path / "base", **SIZES)
    live = save_adapter(load(base), lora(target_modules=["v_proj", "down_proj"]), tmp_path / "run/checkpoint-1", 0.1)
    expected = json.dumps(log_probabilities(live, list(range(5, 45))).tolist())
    how = ["--vllm-args", shlex.join(as_flags(SMALL)), "--", sys.executable, "-c", ASK, "{url}", "{model}", "{results}"]
    to_half = "import sys, transformers as t; m = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='float16')"
    converter = shlex.join([sys.executable, "-c", f"{to_half}; m.save_pretrained(sys.argv[2])", "{model}", "{output}"])
    for words in (
        ["sweep", "--serve", "--include-base", "--base", base, "--checkpoints", "run", "--results", "scores"],
        ["ship", "scores", "--output", "small", "--convert", converter],
    ):
        command = beside_vllm(*words, *how, expected)
        done = subprocess.run(command, cwd=tmp_path, env=vllm_environ(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    kept = read_json(tmp_path / "small" / "evaluation.json")["smaller"]["gain_kept"]
    assert kept["value"] == pytest.approx(1, abs=0.1)
