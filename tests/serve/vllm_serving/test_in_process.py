"""`vllm.LLM` with the load format, and `swap`."""

import json
import shutil

import pytest
import transformers as tf
from peft import PeftModel
from support.cases import edit_json, edit_tensors, lora, read_json
from support.serving import FAULTS, SIZES, assert_follows, in_vllm, job, log_probabilities
from support.smol import SMOL, load, smol_adapter, smol_folder
from support.tiny_models import save_adapter, save_base
from support.vllm_env import vllm_bin

from peft_materialize import materialize

pytestmark = pytest.mark.slow
EXTENSION = {"worker_extension_cls": "peft_materialize.vllm.WorkerExtension"}


def merging(**options):
    return {"load_format": "materialize", "model_loader_extra_config": options}


def without_error(result):
    return {name: value for name, value in result.items() if name != "error"}


def test_a_real_model_with_the_load_format_and_with_swap(tmp_path):
    vllm_bin()
    base = smol_folder()
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    tokens = tokenizer(
        "The quick brown fox jumps over the lazy dog, and then it runs far into the woods. " * 7
    ).input_ids
    smol_adapter(tmp_path / "first", ["k_proj", "up_proj"])
    live = smol_adapter(tmp_path / "second", ["q_proj", "down_proj"], std=0.15)
    tokenizer.save_pretrained(tmp_path / "second")  # as Trainer does: other bytes, and the same tokenizer
    [fresh], [loaded, first, second] = in_vllm(
        tmp_path,
        job(materialize(base, tmp_path / "second").path, tokens=tokens),
        job(
            SMOL,
            merging(adapter=tmp_path / "second"),
            tokens,
            base=base,
            swaps=[tmp_path / "first", tmp_path / "second"],
        ),
    )
    assert_follows(fresh, log_probabilities(live, tokens), log_probabilities(load(base), tokens))
    assert first["error"] is None and first["prompt"] != fresh["prompt"]
    assert loaded == fresh and second == fresh | {"error": None}


@pytest.fixture
def tied(tmp_path):
    vllm_bin()
    base = save_base("llama_tied", tmp_path / "base", **SIZES)
    # As some published models are: the end token is the default of the config's class.
    (base / "generation_config.json").unlink()
    config = read_json(base / "config.json")
    (base / "config.json").write_text(json.dumps({key: config[key] for key in config if key != "eos_token_id"}))
    for name, targets in {"first": ["k_proj", "up_proj"], "second": ["v_proj"], "untied": ["lm_head"]}.items():
        save_adapter(load(base), lora(target_modules=targets), tmp_path / name, 0.1)
    return base


def test_refusals_failures_and_connectors(tied, tmp_path):
    first, second, untied = (tmp_path / name for name in ("first", "second", "untied"))
    template, nan = (shutil.copytree(first, tmp_path / name) for name in ("template", "nan"))
    (template / "chat_template.jinja").write_text("other")
    edit_tensors(nan / "adapter_model.safetensors", lambda tensors: tensors[max(tensors)].fill_(float("nan")))
    stretched = shutil.copytree(tied, tmp_path / "stretched")
    edit_json(stretched / "config.json", rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2.0))

    def connector(name, **more):
        extra = {"shared_storage_path": tmp_path / name}
        config = dict(kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra, **more)
        return job(tied, {"kv_transfer_config": config}, base=tied, swaps=[second])

    swaps = [
        {"adapter": first, "faults": ["memory", 1]},
        first,
        second,
        untied,
        template,
        nan,
        {"adapter": first, "faults": ["read", 1]},
        {"adapter": first, "faults": ["drop", 1]},
        {"to_base": True},
    ]
    refusals = {
        "tying": job(tied, merging(adapter=untied)),
        "its chat template": job(tied, merging(adapter=template)),
        "rope_parameters": job(tied, merging(base=stretched, adapter=first)),
        "below --min-delta-kept": job(tied, merging(adapter=first, scale=1e-5, rounding="nearest", min_delta_kept=0.9)),
        "[serving-cast]": job(tied, merging(adapter=first, scale=1e-4, dtype="float32")),
        "use adapter": job(tied, merging(adaptor=first)),
    }
    [fresh], [base, failed, _, *held, back], forgetting, keeping, *refused = in_vllm(
        tmp_path,
        job(materialize(tied, second).path),
        job(tied, FAULTS, base=tied, swaps=swaps),
        connector("ForgettingConnector", kv_connector_module_path="support.vllm_connector"),
        connector("ExampleConnector"),
        *refusals.values(),
        VLLM_RELOAD_MODE="layerwise",  # newer releases have a second way, which these faults do not reach
    )
    assert "holds the last model again" in failed["error"] and without_error(failed) == base != fresh
    assert held[0]["error"] is None and all(without_error(result) == fresh for result in held)
    causes = ["tying", "chat template", "NaN", "holds the last model again", "did not arrive"]
    for words, result in zip(causes, held[1:], strict=True):
        assert words in result["error"]
    assert back == base | {"error": None}
    assert list((tmp_path / "ExampleConnector").iterdir()), "the connectors have stored nothing"
    assert forgetting[1] == fresh | {"error": None}
    assert "KV connector ExampleConnector cannot forget" in keeping[1]["error"]
    for words, [result] in zip(refusals, refused, strict=True):
        assert words in result["error"]


def test_worker_processes_need_the_extension(tied, tmp_path):
    swap, workers = dict(base=tied, swaps=[tmp_path / "first"]), dict(VLLM_ENABLE_V1_MULTIPROCESSING=1)
    [_, extended], [_, refused] = in_vllm(tmp_path, job(tied, EXTENSION, **swap), job(tied, **swap), **workers)
    live = PeftModel.from_pretrained(load(tied), tmp_path / "first")
    assert_follows(extended, log_probabilities(live), log_probabilities(load(tied)))
    assert extended["error"] is None and "worker_extension_cls" in refused["error"]
