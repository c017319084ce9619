"""Other models than Llama: Qwen3.5 with images, and a MoE on two workers."""

import base64
import contextlib
import json
import shutil

import pytest
import torch
import transformers as tf
from PIL import Image
from support.cases import edit_json, lora
from support.serving import SIZES, assert_follows, in_vllm, job, log_probabilities, serving
from support.smol import load
from support.tiny_models import HYBRID, QWEN_VIT, TEXT, load_base, save_adapter, save_base
from support.vllm_env import vllm_bin

from peft_materialize import materialize

pytestmark = pytest.mark.slow
MARKS = {"vision_start": 96, "vision_end": 97, "image_pad": 98, "video_pad": 99}
CAPTION = "See <|vision_start|><|image_pad|><|vision_end|> it"


def qwen3_5(folder):
    # The CPU kernels need these head sizes.
    sizes = dict(
        hidden_size=128, intermediate_size=128, head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128
    )
    rope = dict(
        rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5], mrope_interleaved=True, partial_rotary_factor=0.25
    )
    save_base(
        "qwen3_5",
        folder,
        text_config=TEXT | HYBRID | sizes | dict(rope_parameters=rope, vocab_size=100),
        vision_config=QWEN_VIT | dict(out_hidden_size=128, hidden_size=64),
        **{f"{name.removesuffix('_pad')}_token_id": index for name, index in MARKS.items()},
    )
    letters = {chr(33 + index): index for index in range(94)} | {"Ġ": 94, "<|endoftext|>": 95}
    tokenizer = tf.Qwen2Tokenizer(vocab=letters, merges=[], chat_template=CAPTION)
    tokenizer.add_tokens([f"<|{name}|>" for name in MARKS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    patches = dict(patch_size=16, size=dict(shortest_edge=1024, longest_edge=4096))
    for name, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / name).write_text(json.dumps(patches | kind | {"processor_class": "Qwen3VLProcessor"}))
    return folder


def test_qwen3_5_sees_a_repeated_image_with_the_new_weights(tmp_path):
    vllm_bin()
    base, text, vision = qwen3_5(tmp_path / "base"), tmp_path / "run" / "text", tmp_path / "run" / "vision"
    live = save_adapter(load(base), lora(target_modules=["q_proj", "in_proj_qkv", "down_proj"]), text, 0.1)
    save_adapter(load_base("qwen3_5", base), lora(target_modules=["qkv", "linear_fc2"]), vision, 0.3)
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).convert("RGB").save(image := tmp_path / "image.png")
    options, pictured = {"limit_mm_per_prompt": {"image": 1, "video": 0}}, dict(image=image, caption=CAPTION)
    [fresh_text], [fresh_vision], [plain, *swapped] = in_vllm(
        tmp_path,
        job(materialize(base, text).path, options, **pictured),
        job(materialize(base, vision).path, options, **pictured),
        job(base, options, base=base, swaps=[vision, text], **pictured),
    )
    assert_follows(fresh_text, log_probabilities(live), log_probabilities(load(base)))
    assert fresh_vision["image"] != plain["image"]
    assert swapped == [fresh_vision | {"error": None}, fresh_text | {"error": None}]

    url = "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    question = dict(messages=messages, max_tokens=3, temperature=0, logprobs=True, ignore_eos=True)
    with serving(tmp_path, "--base", base, "--allow-adapters", tmp_path / "run", options=options) as server:

        def scores():
            [choice] = server.ok("/v1/chat/completions", question)["choices"]
            return server.scores() | {"image": [token["logprob"] for token in choice["logprobs"]["content"]]}

        assert scores() == plain
        for adapter, fresh in ((vision, fresh_vision), (text, fresh_text)):
            server.swap(adapter=adapter)
            assert scores() == fresh
        shutil.copy(base / "preprocessor_config.json", vision)
        edit_json(vision / "preprocessor_config.json", processor_class=None)
        server.swap(adapter=vision)
        edit_json(vision / "preprocessor_config.json", image_mean=[0, 0, 0])
        status, answer, _ = server.send("/v1/materialize/swap", {"adapter": vision})
        assert status == 400 and "processor" in answer["error"] and "image_mean" in answer["error"]


def test_a_moe_on_two_workers_never_serves_a_mixture(tmp_path):
    vllm_bin()
    base = save_base("qwen3_moe", tmp_path / "base", moe_intermediate_size=64, num_experts=4, **SIZES)
    experts, attention = tmp_path / "run" / "experts", tmp_path / "run" / "attention"
    fused = lora(target_modules=["v_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    live = {
        experts: save_adapter(load(base), fused, experts, 0.1),
        attention: save_adapter(load(base), lora(), attention, 0.1),
    }
    [fresh], [_, swapped] = in_vllm(
        tmp_path, job(materialize(base, experts).path), job(base, base=base, swaps=[experts])
    )
    assert swapped == fresh | {"error": None}

    flags = ["--base", base, "--adapter", experts, "--allow-adapters", tmp_path / "run"]
    with serving(tmp_path, *flags, options={"tensor_parallel_size": 2}) as server:
        started = server.scores()
        assert_follows(started, torch.tensor(fresh["prompt"]), log_probabilities(load(base)))
        server.swap(adapter=attention)
        assert_follows(server.scores(), log_probabilities(live[attention]), log_probabilities(load(base)))
        server.swap(adapter=experts)
        assert server.scores() == started
        for rank in (0, 1):
            server.plan_faults(1, rank)
            status, answer, _ = server.send("/v1/materialize/swap", {"adapter": attention})
            assert status == 500 and "holds the last model again" in answer["error"]
            assert server.scores() == started

        server.plan_faults(2, rank=1)
        status, answer, _ = server.send("/v1/materialize/swap", {"adapter": attention})
        assert status == 500 and "holds no usable model" in answer["error"]
        with contextlib.suppress(ConnectionError):
            assert server.send("/v1/completions", {"prompt": [1, 2]})[0] == 503
        assert server.process.wait(120) == 3
