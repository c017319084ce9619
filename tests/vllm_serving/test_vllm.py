"""Real vLLM and real lm-eval, on the CPU."""

import http.client
import json
import shutil
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch
import transformers as tf
from support.cases import PROGRAM, edit_tensors, lora, read_json
from support.runs import until
from support.smol import load, smol_adapter, smol_folder
from support.tiny_models import HYBRID, QWEN_VIT, TEXT, save_adapter, save_base
from support.vllm_env import LIMITS, vllm_bin, vllm_environ

from peft_materialize import materialize

pytestmark = pytest.mark.slow
EXTENSION = {"worker_extension_cls": "peft_materialize.vllm.WorkerExtension"}


def in_vllm(folder, model, tokens, options=None, env=None, **job):
    job = json.dumps(dict(model=model, tokens=tokens, options=LIMITS | (options or {}), **job), default=str)
    script = Path(__file__).parents[1] / "support" / "in_vllm.py"
    arguments = [vllm_bin() / "python", script, job, folder / "scores.json"]
    done = subprocess.run(arguments, env=vllm_environ(**env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-16000:] + done.stderr[-4000:]
    return read_json(folder / "scores.json")


@torch.no_grad()
def log_probabilities(model, tokens):
    ids = torch.tensor(tokens)
    return model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def assert_follows(scores, live, base):
    served = torch.tensor(scores["prompt"])
    assert (served - live).norm() < 0.2 * (base - live).norm()  # vLLM computes in bf16


def test_a_merged_smollm2_and_swapping_between_adapters(tmp_path):
    vllm_bin()
    base = smol_folder()
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    tokens = tokenizer(
        "The quick brown fox jumps over the lazy dog, and then it runs far into the woods. " * 9
    ).input_ids
    smol_adapter(tmp_path / "first", ["k_proj", "up_proj"])
    live = smol_adapter(tmp_path / "second", ["q_proj", "down_proj"], std=0.15)
    tokenizer.save_pretrained(tmp_path / "second")  # as Trainer does: other bytes, and the same tokenizer
    [fresh] = in_vllm(tmp_path, materialize(base, tmp_path / "second").path, tokens)
    assert_follows(fresh, log_probabilities(live, tokens), log_probabilities(load(base), tokens))

    smol_adapter(tmp_path / "untied", ["lm_head"])
    (shutil.copytree(tmp_path / "first", tmp_path / "template") / "chat_template.jinja").write_text("other")
    last = "base_model.model.model.layers.9.mlp.up_proj.lora_B.weight"
    nan = shutil.copytree(tmp_path / "first", tmp_path / "nan")
    edit_tensors(nan / "adapter_model.safetensors", lambda tensors: tensors[last].fill_(torch.nan))
    refusals = {"untied": "tying", "template": "chat template", "nan": "NaN"}
    swaps = [tmp_path / name for name in ("first", "second", *refusals)]
    for options, env, count in (({}, {}, 5), (EXTENSION, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, 2)):
        _, first, *rest = in_vllm(tmp_path, base, tokens, options, env, base=base, swaps=swaps[:count])
        assert first["error"] is None and first["prompt"] != fresh["prompt"]
        assert rest[0]["error"] is None
        assert all(words in result["error"] for words, result in zip(refusals.values(), rest[1:], strict=False))
        assert all(result | {"error": None} == fresh | {"error": None} for result in rest)


def test_a_qwen3_5_container_with_an_adapter_of_its_text_tower(tmp_path):
    vllm_bin()
    # The CPU kernels need these head sizes.
    sizes = dict(
        hidden_size=128, intermediate_size=128, head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128
    )
    rope = dict(
        rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.25
    )
    text = TEXT | HYBRID | sizes | dict(rope_parameters=rope)
    base = save_base("qwen3_5", tmp_path / "base", text_config=text, vision_config=QWEN_VIT | dict(out_hidden_size=128))
    (base / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
    live = save_adapter(
        load(base), lora(target_modules=["q_proj", "in_proj_qkv", "down_proj"]), tmp_path / "adapter", 0.1
    )
    tokens = torch.randperm(96, generator=torch.Generator().manual_seed(0))[:40].tolist()
    options = dict(language_model_only=True, skip_tokenizer_init=True)
    output = materialize(base, tmp_path / "adapter").path
    workers = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    served, refused = in_vllm(tmp_path, output, tokens, options, workers, base=base, swaps=[tmp_path / "adapter"])
    assert_follows(served, log_probabilities(live, tokens), log_probabilities(load(base), tokens))
    assert "worker_extension_cls" in refused["error"]


def small_llama(tmp_path):
    """With a real tokenizer."""
    base = save_base("llama", tmp_path / "base", hidden_size=128, head_dim=32)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(smol_folder(), name), base)
    model = load(base)
    model.resize_token_embeddings(49152, mean_resizing=False)
    model.bfloat16().save_pretrained(base)
    return base


def test_run_serves_a_merge_until_it_is_told_to_stop(tmp_path):
    vllm, base = vllm_bin() / "vllm", small_llama(tmp_path)
    live = save_adapter(load(base), lora(target_modules=["v_proj", "down_proj"]), tmp_path / "adapter", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = [vllm, "serve", "{model}", "--served-model-name=tuned", "--host=127.0.0.1", f"--port={port}"]
    limits = [f"--{name}" + ("" if value is True else f"={value}") for name, value in LIMITS.items()]
    tokens = list(range(100, 140))
    question = json.dumps({"model": "tuned", "prompt": tokens, "max_tokens": 1, "echo": True, "logprobs": 0}).encode()

    def ask():
        assert server.poll() is None
        with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", question, {"Content-Type": "application/json"})
            return json.load(connection.getresponse())["choices"][0]["logprobs"]["token_logprobs"][1:40]

    arguments = [*PROGRAM, "run", "--base", base, "--adapter", tmp_path / "adapter", "--", *serve, *limits]
    with subprocess.Popen(arguments, env=vllm_environ()) as server:
        try:
            scores = until(ask, 600)
        finally:
            server.terminate()
    assert_follows({"prompt": scores}, log_probabilities(live, tokens), log_probabilities(load(base), tokens))


def test_sweep_drives_lm_eval_over_three_checkpoints(tmp_path):
    lm_eval, base = vllm_bin() / "lm_eval", small_llama(tmp_path)
    for step in (1, 2, 10):
        save_adapter(
            load(base),
            lora(target_modules=["v_proj", "down_proj"]),
            tmp_path / "run" / f"checkpoint-{step}",
            0.03 * step,
        )
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "data.jsonl").write_text(
        '{"q": "The sky is", "a": " blue"}\n{"q": "Grass is", "a": " green"}\n'
    )
    task = dict(
        task="colours",
        dataset_path="json",
        dataset_kwargs={"data_files": {"test": str(tmp_path / "tasks" / "data.jsonl")}},
        test_split="test",
        output_type="loglikelihood",
        doc_to_text="q",
        doc_to_target="a",
        metric_list=[{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    )
    (tmp_path / "tasks" / "colours.yaml").write_text(json.dumps(task))
    limits = ",".join(f"{name}={value}" for name, value in LIMITS.items())
    done = subprocess.run(
        [
            *PROGRAM,
            "sweep",
            "--json",
            "--base",
            base,
            "--checkpoints",
            tmp_path / "run",
            "--results",
            tmp_path / "results",
            "--",
            lm_eval,
            "--model",
            "vllm",
            "--model_args",
            f"pretrained={{model}},{limits}",
            "--include_path",
            tmp_path / "tasks",
            "--tasks",
            "colours",
            "--output_path",
            "{results}",
        ],
        env=vllm_environ(HF_DATASETS_CACHE=str(tmp_path / "datasets")),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (
        done.stderr + (tmp_path / "results" / "checkpoint-1" / "command.log").read_text()[-4000:]
    )
    rows = json.loads(done.stdout)["checkpoints"]
    assert [row["step"] for row in rows] == [1, 2, 10]
    assert len({row["metrics"]["colours/perplexity"] for row in rows}) == 3
    assert rows[0]["lower_is_better"] == list(rows[0]["metrics"]) == ["colours/perplexity"]
