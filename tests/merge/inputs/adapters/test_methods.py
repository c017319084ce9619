import re
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from support.cases import edit_json, edit_tensors, lora, weights

from peft_materialize import materialize
from peft_materialize.merge.inputs.adapters import methods

TARGETS = dict(target_modules=["q_proj", "v_proj"])
ARGUMENTS = {
    "ADALORA": dict(total_step=10), "ADAMSS": dict(r=8, num_subspaces=2), "BOFT": dict(boft_block_size=4),
    "C3A": dict(block_size=4), "FOURIERFT": dict(n_frequency=20), "IA3": dict(feedforward_modules=[]),
    "LN_TUNING": dict(target_modules=["input_layernorm"]), "OFT": dict(oft_block_size=4), "ROAD": dict(group_size=4),
    "VBLORA": dict(vector_length=8, num_vectors=8), "WAVEFT": dict(n_frequency=20), "PSOFT": dict(r=4),
    "SHIRA": dict(r=4), "RANDLORA": dict(r=4), "MISS": dict(r=4), "VERA": dict(r=8), "PVERA": dict(r=8),
    "GRALORA": dict(r=4), "PEANUT": dict(r=4), "OSF": dict(effective_rank=4),
}  # fmt: skip
VARIANTS = {
    "velora_config": dict(velora_config=peft.VeloraConfig(num_groups=4)),
    "monteclora_config": dict(monteclora_config=peft.MontecloraConfig()),
    "kasa_config": dict(kasa_config=peft.KasaConfig()),
    "use_bdlora": dict(use_bdlora=peft.BdLoraConfig(["q_proj"], ["v_proj"], nblocks=2)),
}


def config_for(method, **more):
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)](**TARGETS | ARGUMENTS.get(method, {}) | more)


def assert_engines_agree(one):
    by_module, whole = (weights(one.root / f"exact-{engine}") for engine in ("stream", "transformers"))
    torch.testing.assert_close(by_module, whole, rtol=0, atol=0)


def test_every_peft_method_has_a_verdict_and_the_docs_give_it():
    verdicts = dict.fromkeys(methods.STREAMED, "streamed") | dict.fromkeys(methods.REFUSED, "refused")
    verdicts |= dict.fromkeys(methods.THROUGH_PEFT, "by module") | dict.fromkeys(methods.WHOLE_MODEL, "whole model")
    assert verdicts.keys() == {method.value for method in peft.PeftType}
    page = (Path(__file__).parents[4] / "docs" / "support.md").read_text()
    rows = [line.split("|") for line in page.partition("## PEFT methods")[2].partition("\n## ")[0].splitlines()]
    documented = {name: row[2].strip() for row in rows if len(row) > 3 for name in re.findall(r"`(\w+)`", row[1])}
    assert documented == verdicts


@pytest.mark.parametrize("method", methods.THROUGH_PEFT)
def test_other_method_is_the_live_model(case, method):
    one = case(attention_bias=True).train(config_for(method), std=0.2)
    if method in methods.WHOLE_MODEL:
        one.check(engines=["transformers"])
        one.refused(method, "depends on the others", engine="stream", output=one.root / "streamed")
    else:
        one.check()
        assert_engines_agree(one)


@pytest.mark.parametrize("variant", methods.VARIANT_FIELDS)
def test_lora_variant_is_the_live_model(case, variant):
    one = case().train(lora(**VARIANTS[variant]))
    one.check()
    assert_engines_agree(one)


@pytest.mark.parametrize("init", ["gaussian", "orthogonal", "mica", "nora", False])
def test_initialisations_that_leave_the_base_stream(case, init):
    case().train(lora(init_lora_weights=init)).check()


@pytest.mark.parametrize(
    "method, more",
    [("IA3", dict(target_modules=["q_proj", "down_proj"], feedforward_modules=["down_proj"])), ("VERA", {}),
     ("LOHA", dict(alpha_pattern={"^model.layers.1.self_attn.v_proj": 32}, modules_to_save=["lm_head"]))],
)  # fmt: skip
def test_other_method_trained_on_a_text_tower(case, method, more):
    one = case("qwen3_5")
    tower = tf.AutoModelForCausalLM.from_pretrained(one.base, dtype=torch.float32)
    one.train(config_for(method, **more), tower, std=0.2).check()


def test_other_method_on_a_tied_head(case):
    case("llama_tied").train(config_for("LOHA", target_modules=["lm_head"]), std=0.2).check()


def test_other_method_with_a_missing_or_an_unused_tensor(case):
    one = case().train(config_for("LOHA"))
    key = "base_model.model.model.layers.0.self_attn.q_proj.hada_w1_a"
    edit_tensors(one.adapter_file, lambda tensors: tensors | {key.replace("w1_a", "w9_a"): tensors[key]})
    one.refused("does not apply", "hada_w9_a")
    edit_tensors(
        one.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(key[:-4]) or "2" in k}
    )
    one.refused("hada_w1_a", "missing")


def test_a_layer_that_peft_merges_into_something_else_is_refused(case):
    case().train(config_for("PVERA", sample_at_inference=True), std=0.5).refused("does not compute what the live")


@pytest.mark.parametrize("method", [*methods.REFUSED, "FUTURE_METHOD"])
def test_unmergeable_method_is_refused_by_name(trained, method):
    edit_json(trained.adapter_config, peft_type=method)
    trained.refused(method, "unmerged")


def test_real_prompt_tuning_is_refused(case):
    one = case()
    peft.get_peft_model(
        one.load(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ).save_pretrained(one.adapter)
    one.refused("PROMPT_TUNING", "changes no weight")


@pytest.mark.parametrize(
    "fields, named",
    [
        (dict(alora_invocation_tokens=[5]), "aLoRA"),
        (dict(init_lora_weights="pissa_niter_4"), "pissa_niter_4"),
        (dict(init_lora_weights="lora_ga"), "LoRA-GA"),
        (dict(init_lora_weights="corda"), "CorDA"),
        (dict(init_lora_weights="future"), "future"),
        (dict(layer_replication=[[0, 2], [0, 2]]), "layer_replication"),
        (dict(arrow_config={"top_k": 2}), "Arrow"),
        (dict(use_future=True, peft_version="0.99.0"), "use_future"),
    ],
)
def test_inexact_lora_is_refused_by_name(trained, fields, named):
    edit_json(trained.adapter_config, **fields)
    trained.refused(named, "cannot be merged exactly")


def test_other_methods_in_turn_and_scaled_never_load_the_model(case, monkeypatch):
    one = case("gpt2")
    first = one.train(lora(target_modules=["c_attn"])).adapter.rename(one.root / "first")
    one.train(config_for("IA3", target_modules=["c_attn", "c_fc"], feedforward_modules=["c_fc"]), std=0.2)
    options = dict(adapter=[first, one.adapter], scale=[1, 0.5], dtype="float32")
    whole = materialize(one.base, output=one.output, engine="transformers", **options)
    monkeypatch.delattr(tf.PreTrainedModel, "from_pretrained")
    torch.testing.assert_close(weights(materialize(one.base, **options).path), weights(whole.path))
