"""Adapters that today's PEFT saved, merged beside the oldest supported PEFT: each is right, or refused."""

import json
import os
import subprocess

import peft
import pytest
from support.cases import EXACT, Case, lora, need
from support.tiny_models import save_base
from support.vllm_env import KEPT, ROOT

from peft_materialize.merge.inputs.adapters import methods

from .test_methods import VARIANTS, config_for

pytestmark = pytest.mark.slow

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TIED = dict(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)
# A plain LoRA must merge. Each has a family, the family's settings, and the adapter's config.
LORAS = {
    "experts": ("qwen3_moe", {}, lora(target_parameters=EXPERTS)),
    "square experts": ("qwen3_moe", dict(moe_intermediate_size=32), lora(target_parameters=EXPERTS[1:])),
    "transposed experts": ("gpt_oss", {}, lora(target_parameters=EXPERTS)),
    "tied": ("llama_tied", {}, lora(**TIED)),
    "dora": ("llama", {}, lora(use_dora=True)),
    "a new initialisation": ("llama", {}, lora(init_lora_weights="mica")),
    "pissa": ("llama", {}, lora(init_lora_weights="pissa")),
    "tokens": ("llama_tied", {}, lora(trainable_token_indices=[3, 5])),
}
OTHERS = {name: ("llama", {}, lora(**fields)) for name, fields in VARIANTS.items()}
OTHERS |= {name: ("llama", dict(attention_bias=True), config_for(name)) for name in methods.THROUGH_PEFT}
MERGE_ALL = """
import json, pathlib, sys
from peft_materialize import MaterializeError, materialize
for root in pathlib.Path(sys.argv[1]).iterdir():
    refusals = {}
    for engine in ("auto", "transformers"):
        try:
            materialize(root / "base", root / "adapter", root / engine, engine=engine, dtype="float32", verify=True)
        except MaterializeError as error:
            refusals[engine] = str(error)
    (root / "refusals.json").write_text(json.dumps(refusals))
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    need((KEPT / "oldest" / "stamp").exists(), "the floors' environment (run scripts/env oldest)")
    folder = tmp_path_factory.mktemp("adapters")
    trained = {}
    for name, (family, settings, config) in (LORAS | OTHERS).items():
        save_base(family, folder / name / "base", **settings)
        trained[name] = Case(family, folder / name).train(config, std=0.05 if name in LORAS else 0.2)
    env = os.environ | {"PYTHONPATH": str(ROOT / "src"), "MATERIALIZE_CACHE": str(tmp_path_factory.mktemp("cache"))}
    subprocess.run([KEPT / "oldest/bin/python", "-c", MERGE_ALL, folder], env=env, check=True)
    return trained


@pytest.mark.parametrize("name", LORAS | OTHERS)
def test_an_adapter_from_a_newer_peft_is_right_or_names_the_release_to_install(cases, name):
    case = cases[name]
    refusals = json.loads((case.root / "refusals.json").read_text())
    assert not (refusals and name in LORAS), refusals
    for engine in ("auto", "transformers"):
        if engine in refusals:
            assert f"peft>={peft.__version__.rpartition('.')[0]}" in refusals[engine]
        else:
            assert case.error(case.root / engine) < EXACT
