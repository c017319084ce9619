"""`vllm serve` on a merged folder, with none of our routes."""

import socket
import subprocess

import pytest
import torch
import transformers as tf
from support.cases import PROGRAM, lora
from support.runs import until
from support.serving import SIZES
from support.smol import load
from support.tiny_models import TEXT, save_adapter, save_base
from support.vllm_env import SMALL, as_flags, vllm_bin, vllm_environ

from peft_materialize import materialize

pytestmark = pytest.mark.slow


def test_verify_fails_for_the_cohere_head_that_vllm_ignores(tmp_path, command):
    vllm, base, adapter = vllm_bin() / "vllm", save_base("llama", tmp_path / "base"), tmp_path / "adapter"
    torch.manual_seed(0)
    cohere = tf.CohereForCausalLM(tf.CohereConfig(**TEXT | SIZES, tie_word_embeddings=True))
    cohere.bfloat16().save_pretrained(base)  # over the Llama, whose tokenizer stays
    save_adapter(load(base), lora(target_modules=["down_proj", "lm_head"]), adapter, 0.1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    serve = [vllm, "serve", "{model}", "--served-model-name=tuned", "--host=127.0.0.1", f"--port={port}"]
    accept = ["--accept", "head-tied"]
    arguments = [*PROGRAM, "run", "--base", base, "--adapter", adapter, *accept, "--", *serve, *as_flags(SMALL)]

    def has_started():
        assert server.poll() is None
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(arguments, env=vllm_environ()) as server:
        try:
            whole = materialize(base, adapter, accept="head-tied")
            headless = materialize(base, adapter, target_modules="down_proj")
            until(has_started, 900)
            code, _, errors = command("verify", whole.path, "--logits", "--url", url, *accept)
            assert code == 1 and "does not serve the model" in errors and "untied head" in errors
            code, out, _ = command("verify", headless.path, "--url", url)  # which is what vLLM has made of it
            assert code == 0 and "ok: the server's KL" in out
            code, _, errors = command("swap", "--url", url, "--to-base")
            assert code == 2 and "lacks the routes" in errors
        finally:
            server.terminate()
