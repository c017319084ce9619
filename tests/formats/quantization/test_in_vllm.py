"""Real vLLM on quantized outputs. Its CPU build runs FP8_DYNAMIC alone, so of the others it only reads the config."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from support.cases import Case, lora
from support.quantizers import SAMPLE_SIZES, SIZES, compress, load_compressed, sample, to_block_fp8
from support.tiny_models import save_base
from support.vllm_env import LIMITS, vllm_bin, vllm_environ

from peft_materialize.common.progress import Progress
from peft_materialize.serve.merges import open_for_serving
from peft_materialize.serve.vllm.side_folder import files_for_vllm, write_side_files

pytestmark = pytest.mark.slow
TOKENS = list(range(3, 60))
QKV, OUT, ROUTER, EXPERTS = LAYERS = [
    f"model.layers.0.{name}" for name in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate", "mlp.experts")
]
ON_EXPERTS = lora(target_modules=[], target_parameters=["0.mlp.experts.down_proj"])
# name -> the family, whether the base is FP8, the adapter, the flag, and vLLM's FP8 layers in each block
RUN = {
    # A MoE comes first, since vLLM sets up its process groups once.
    "keep, experts": ("qwen3_moe", True, ON_EXPERTS, "keep", {"qkv_proj", "o_proj"}),
    "keep": ("llama", True, lora(), "keep", {"o_proj", "gate_up_proj", "down_proj"}),
    "fp8": ("llama", False, lora(), "fp8", {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
}
FORMATS = ["block fp8", "llmcompressor-nvfp4-moe", "modelopt-nvfp4-moe", "auto-round-awq-moe", "auto-round-gptq-moe"]
# the base, the adapter's targets, and the flag -> the layers that must be floats
ASK = {(name, "attention", "keep"): [QKV, ROUTER] for name in FORMATS}
ASK |= {(name, "experts", "keep"): [ROUTER, EXPERTS] for name in FORMATS if "gptq" not in name}
ASK |= {("auto-round-awq-moe", "experts", "fp8"): [ROUTER]}
SERVED = {(name, "served"): [QKV, ROUTER] for name in FORMATS}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """For each name: its case, and what vLLM made of the output. One process does all, as starting it is slow."""
    python, cases = vllm_bin() / "python", {}

    def new_case(name, family):
        one = cases[name] = Case(family, tmp_path_factory.mktemp("case"))
        save_base(family, one.base, **SAMPLE_SIZES.get(family, SIZES))
        return one

    for name, (family, is_fp8, config, quantize, _) in RUN.items():
        one = new_case(name, family)
        if is_fp8:
            compress(one.base, "FP8_DYNAMIC")
        one.train(config, load_compressed(family, one.base) if is_fp8 else None, std=0.15).merge(quantize=quantize)
    for base, targets, quantize in ASK:
        one = new_case((base, targets, quantize), "qwen3_moe").train(ON_EXPERTS if targets == "experts" else None)
        to_block_fp8(one, 32) if base == "block fp8" else sample(one, base)
        one.merge(quantize=quantize)
    # `serve` gives vLLM the same model in a folder without shards, whose headers vLLM would otherwise read.
    folders = {name: one.output for name, one in cases.items()}
    for base in FORMATS:
        one = cases[base, "served"] = cases[base, "attention", "keep"]
        plan = open_for_serving({"base": one.base, "adapter": one.adapter, "quantize": "keep"}, Progress()).plan
        write_side_files(files_for_vllm(plan), folders.setdefault((base, "served"), tmp_path_factory.mktemp("served")))
    job = {
        "run": [str(cases[name].output) for name in RUN],
        "ask": {str(folders[name]): LAYERS for name in ASK | SERVED},
        "tokens": TOKENS,
        "options": LIMITS | {"kv_cache_memory_bytes": 100_000_000},
    }
    file, script = (
        tmp_path_factory.mktemp("vllm") / "out.json",
        Path(__file__).parents[2] / "support/quantized_in_vllm.py",
    )
    subprocess.run([python, script, json.dumps(job), file], env=vllm_environ(), check=True)
    results = json.loads(file.read_text())
    return {name: (one, results[str(folders[name])]) for name, one in cases.items()}


@torch.no_grad()
def logprobs(model):
    ids = torch.tensor([TOKENS])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def test_vllm_serves_the_trained_model_and_takes_the_right_layers_for_floats(answers):
    """One test, so that several test processes do not each start a vLLM."""
    assert {name: answers[name][1] for name in ASK | SERVED} == ASK | SERVED
    for name, (*_, fp8_layers) in RUN.items():
        one, served = answers[name]
        assert {parameter.split(".")[-2] for parameter in served["fp8"]} == fp8_layers, name
        live = logprobs(one.live_model)
        plain = logprobs(one.live_model.unload())
        # vLLM also rounds the activations to FP8, which the live model does not.
        assert (torch.tensor(served["logprobs"]) - live).norm() < 0.15 * (plain - live).norm(), name
