"""Adapted embeddings and heads in real vLLM, and the families in which it ignores an untied head."""

import ast
import json
import re
import subprocess

import pytest
import torch
import transformers as tf
from support.cases import lora, read_json
from support.smol import load
from support.tiny_models import HYBRID, QWEN_VIT, TEXT, save_adapter
from support.vllm_env import ROOT, SMALL, vllm_bin, vllm_environ

from peft_materialize import materialize
from peft_materialize.formats.architecture.vllm_heads import ALWAYS_TIED

pytestmark = pytest.mark.slow
TOKENS = torch.randperm(96, generator=torch.Generator().manual_seed(0))[:40].tolist()
TIED = TEXT | dict(hidden_size=128, intermediate_size=128, head_dim=32, tie_word_embeddings=True)
AXES = dict(
    rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.25
)
WIDE_HEADS = dict(head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128, rope_parameters=AXES)  # for the CPU
FAMILIES = {
    "qwen3_5": dict(
        text_config=TIED | HYBRID | WIDE_HEADS,
        vision_config=QWEN_VIT | dict(out_hidden_size=128),
        tie_word_embeddings=True,
    ),
    "qwen3": TIED,
    "qwen2": TIED,
    "gemma3_text": TIED,
    "phi3": TIED,
    "granite": TIED,
    "cohere": TIED | dict(logit_scale=1.0),
}


def always_ties(source):
    """A vLLM module's classes that compute logits from the embedding, or tie their head whatever the config says.

    A container counts if its language model does.
    """
    lines = source.splitlines()
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    codes = {node.name: "\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in classes}
    for name, code in codes.items():
        uses_embedding = re.search(r"logits_processor\(\s*self\.[\w.]*embed|assert [\w.]*tie_word_embeddings", code)
        ties = "tie_weights(" in code and "tie_word_embeddings" not in code
        if "LogitsProcessor(" in code and (uses_embedding or ties):
            yield name
            yield from (outer for outer in codes if f"language_model = {name}(" in codes[outer])


def test_the_list_is_what_vllms_own_models_do():
    [package] = vllm_bin().parent.glob("lib/python3.??/site-packages/vllm")
    sources = [path.read_text() for path in package.glob("model_executor/models/*.py")]
    classes = {name for source in sources if "LogitsProcessor(" in source for name in always_ties(source)}
    registry = (package / "model_executor/models/registry.py").read_text()
    served = {name for name, own in re.findall(r'"(\w+)": \(\s*"\w+",\s*"(\w+)"', registry) if own in classes}
    types = {getattr(tf, name).config_class.model_type for name in served if hasattr(tf, name)}
    assert {name.removesuffix("_text") for name in types} == {name.removesuffix("_text") for name in ALWAYS_TIED}


@torch.no_grad()
def scores_of(model):
    ids = torch.tensor(TOKENS)
    return model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def test_vllm_serves_the_live_model_unless_we_warn(tmp_path):
    python, expected, jobs = vllm_bin() / "python", {}, []
    for family, settings in FAMILIES.items():
        base, adapter = tmp_path / family, tmp_path / f"{family} adapter"
        auto = tf.AutoModelForImageTextToText if "vision_config" in settings else tf.AutoModelForCausalLM
        torch.manual_seed(0)
        auto.from_config(
            tf.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
        ).bfloat16().save_pretrained(base)
        options = SMALL | dict(skip_tokenizer_init=True)
        if "vision_config" in settings:
            (base / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
            options |= dict(language_model_only=True)
        config = lora(target_modules=["down_proj", "embed_tokens"], modules_to_save=["lm_head"])
        plain, live = scores_of(load(base)), scores_of(save_adapter(load(base), config, adapter, 0.03))
        result = materialize(base, adapter, accept="head-tied")
        expected[family] = plain, live, any(one.code == "head-tied" for one in result.findings)
        jobs.append(dict(model=str(result.path), tokens=TOKENS, options=options))
    script = [python, ROOT / "tests/support/in_vllm.py", json.dumps(jobs), tmp_path / "scores.json"]
    done = subprocess.run(script, env=vllm_environ(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-4000:]
    for (family, (plain, live, warned)), [served] in zip(expected.items(), read_json(script[-1]), strict=True):
        error = float((torch.tensor(served["prompt"]) - live).norm() / (plain - live).norm())
        assert (warned, error > 0.1) == (family == "cohere",) * 2, (family, error)  # vLLM computes in bf16
