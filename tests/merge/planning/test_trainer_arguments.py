"""Each saved argument that changes the model or its input is applied, or refused by name.

The files have the layout and the keys that each trainer's source gives them. TRL's are written by TRL itself.
"""

import json
import shutil

import pytest
import torch
import transformers as tf
import yaml
from PIL import Image
from support.cases import EXACT, codes, edit_json, lora, need, read_json
from support.tiny_models import save_adapter

from peft_materialize import materialize

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
THINKING = CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
ALWAYS_THINKING = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"
OWN_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nI am Smol.<|im_end|>\n{% endif %}"
BRACKETS = "{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}"
PLAIN_PROMPT = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


def in_run(one, template=None):
    """Make the case's adapter a checkpoint of a run, and return the run's folder."""
    run = one.root / "saves" / "run"
    run.mkdir(parents=True)
    one.adapter = shutil.move(one.adapter, run / "checkpoint-1")
    (one.adapter / "trainer_state.json").write_text("{}")
    if template:
        (one.base / "chat_template.jinja").write_text(template)
    return run


def llama_factory(run, **stated):
    usual = {"finetuning_type": "lora", "template": "llama3", "cutoff_len": 2048, "output_dir": "saves/run"}
    (run / "training_args.yaml").write_text(yaml.safe_dump(usual | stated))


def swift(run, **stated):
    (run / "checkpoint-1/args.json").write_text(json.dumps({"swift_version": "4"} | stated))


def axolotl_card(run, **recipe):
    (run / "README.md").write_text(f"axolotl version: `0.21.0`\n```yaml\n{yaml.safe_dump(recipe)}\n```\n")


def axolotl_log(run, **recipe):
    start = "[2026-12-30 10:00:00,000] [INFO] [axolotl.cli.config.load_cfg:339] [PID:7] config:"
    (run / "debug.log").write_text(f"{start}\n{json.dumps(recipe, indent=2)}\n[more]\n")


def nemo_rl(run, **settings):
    (run / "checkpoint-1/training_info.json").write_text("{}")
    (run / "checkpoint-1/config.yaml").write_text(yaml.safe_dump(settings))


def trl(run, **stated):
    try:
        from trl import GRPOConfig
    except ImportError:
        need(None, "TRL")
    arguments = GRPOConfig(str(run), use_cpu=True, bf16=False, report_to=[], **stated)
    torch.save(arguments, run / "checkpoint-1/training_args.bin")


def served_prompt(folder, *messages, **variables):
    chat = [{"role": role, "content": text} for role, text in messages or [("user", "hi")]]
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)


OFF = {"enable_thinking": False}


@pytest.mark.parametrize(
    "write, stated",
    [
        (llama_factory, OFF | {"template": "qwen3"}),
        (swift, OFF),
        (swift, {"response_prefix": EMPTY_THOUGHT}),
        (axolotl_card, {"chat_template_kwargs": OFF}),
        (axolotl_log, {"chat_template_kwargs": OFF}),
        (nemo_rl, {"policy": {"tokenizer": {"chat_template_kwargs": OFF}}}),
        (trl, {"chat_template_kwargs": OFF}),
    ],
)
def test_thinking_stays_off_unless_a_request_turns_it_on(trained, write, stated):
    run = in_run(trained, THINKING)
    assert served_prompt(trained.merge(strict=True).path) == PLAIN_PROMPT
    write(run, **stated)
    output = trained.merge(strict=True).path
    assert served_prompt(output) == PLAIN_PROMPT + EMPTY_THOUGHT
    assert served_prompt(output, enable_thinking=True) == PLAIN_PROMPT


@pytest.mark.parametrize("name, template", [("llama3", CHATML), ("qwen3_nothink", THINKING)])
def test_thinking_off_changes_nothing_where_the_trainer_did_not_act_on_it(trained, name, template):
    llama_factory(in_run(trained, template), template=name, **OFF)
    assert (trained.merge(strict=True).path / "chat_template.jinja").read_text() == template


def test_a_template_that_cannot_turn_thinking_off_is_refused(trained):
    run = in_run(trained, ALWAYS_THINKING)
    llama_factory(run, template="deepseekr1", enable_thinking=True)
    trained.merge(strict=True)
    llama_factory(run, template="deepseekr1", **OFF)
    trained.found("prompt-lost", "thinking off")


def test_a_response_prefix_is_refused_unless_the_template_renders_it(trained):
    run = in_run(trained, ALWAYS_THINKING)
    swift(run, response_prefix="<think>\n")
    trained.merge(strict=True)
    swift(run, response_prefix="Answer:")
    trained.found("prompt-differs", "Answer:")
    assert codes(trained.merge(tokenizer=trained.base)) == []


@pytest.mark.parametrize(
    "write, stated", [(llama_factory, {"default_system": "Sort."}), (nemo_rl, {"data": {"system_prompt": "Sort."}})]
)
def test_a_system_prompt_is_the_default(trained, write, stated):
    write(in_run(trained, CHATML), **stated)
    assert served_prompt(trained.merge(strict=True).path) == f"<|im_start|>system\nSort.<|im_end|>\n{PLAIN_PROMPT}"


def test_a_system_prompt_in_a_file_needs_a_copy_in_the_checkpoint(trained):
    nemo_rl(in_run(trained, CHATML), data={"default": {"system_prompt_file": "examples/prompts/sort.txt"}})
    trained.found("prompt-differs", "sort.txt")
    (trained.adapter / "sort.txt").write_text("Sort.")
    assert "system\nSort." in served_prompt(trained.merge().path)


def test_chatml_is_no_finding_where_the_models_template_renders_the_same(trained):
    swift(in_run(trained, CHATML), template="chatml", model_meta="ModelMeta(template='dummy')")
    assert (trained.merge(strict=True).path / "chat_template.jinja").read_text() == CHATML
    (trained.base / "chat_template.jinja").write_text(BRACKETS)
    trained.found("prompt-differs", "chatml")


@pytest.mark.parametrize("stated", [{"template": "chatml"}, {"system": ""}])
def test_a_run_without_a_system_prompt_is_served_without_the_templates_own(trained, stated):
    swift(in_run(trained, OWN_SYSTEM + CHATML + "\n"), **stated)
    output = trained.merge(strict=True).path
    assert served_prompt(output) == PLAIN_PROMPT
    with_system = [("system", "Other."), ("user", "hi")]
    assert served_prompt(output, *with_system) == served_prompt(trained.base, *with_system)


def test_another_template_that_adds_a_system_prompt_is_refused(trained):
    swift(in_run(trained, BRACKETS), system="")
    trained.merge(strict=True)
    (trained.base / "chat_template.jinja").write_text(OWN_SYSTEM + BRACKETS)
    trained.found("prompt-differs", "no system prompt")


def test_a_template_in_the_trainers_code_is_refused_until_the_checkpoint_has_it(trained):
    run = in_run(trained, BRACKETS)
    swift(run, template="llama3", model_meta="ModelMeta(template='llama3')")
    trained.merge(strict=True)
    swift(run, template="qwen", model_meta="ModelMeta(template='llama3')")
    trained.found("prompt-differs", "qwen")
    (trained.adapter / "chat_template.jinja").write_text(CHATML)
    assert served_prompt(trained.merge(strict=True).path) == PLAIN_PROMPT


def test_a_model_with_no_template_at_all_is_a_doubt(trained):
    swift(in_run(trained), template="default")
    trained.found("no-chat-template", "args.json")


def test_llama_factory_stretches_rope_only_for_samples_beyond_the_context(case):
    one = case(max_position_embeddings=8)
    rope = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 8, "rope_theta": 10000.0}
    stretched = tf.AutoModelForCausalLM.from_pretrained(
        one.base, dtype=torch.float32, rope_parameters=rope, max_position_embeddings=24
    )
    run = in_run(one.train(model=stretched))
    llama_factory(run, rope_scaling="yarn", cutoff_len=8)
    assert read_json(one.merge(strict=True).path / "config.json") == read_json(one.base / "config.json")
    llama_factory(run, rope_scaling="yarn", cutoff_len=20)
    assert read_json(one.merge(strict=True, dtype="float32").path / "config.json")["rope_parameters"] == rope
    assert one.error() < EXACT


NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")


@pytest.mark.parametrize(
    "write, stated, kind",
    [
        (llama_factory, {"quantization_bit": 4, "quantization_method": "bnb"}, "nf4-double"),
        (llama_factory, {"quantization_bit": 4, "double_quantization": False, "quantization_type": "fp4"}, "fp4"),
        (llama_factory, {"quantization_bit": 8}, "int8"),
        (trl, {"model_init_kwargs": {"quantization_config": tf.BitsAndBytesConfig(**NF4)}}, "nf4"),
    ],
)
def test_stated_quantization_is_that_of_the_flag(trained, write, stated, kind):
    run = in_run(trained)
    by_flag = materialize(trained.base, trained.adapter, base_quantization=kind)
    write(run, **stated)
    assert trained.merge(strict=True).manifest["files"] == by_flag.manifest["files"]


@pytest.mark.parametrize(
    "write, stated, code, word",
    [
        (llama_factory, {"quantization_bit": 4, "quantization_method": "hqq"}, "quantization-differs", "hqq"),
        (llama_factory, {"quantization_bit": 4, "use_unsloth": True}, "quantization-unknown", "use_unsloth"),
        (llama_factory, {"mixture_of_depths": "convert"}, "arguments-lost", "mixture_of_depths"),
        (axolotl_card, {"nonexpert_quantization": "nvfp4"}, "quantization-differs", "nonexpert_quantization"),
    ],
)
def test_what_cannot_be_repeated_is_refused_by_name(trained, write, stated, code, word):
    run = in_run(trained)
    write(run, **dict.fromkeys(stated))
    trained.merge(strict=True)
    write(run, **stated)
    trained.found(code, word)


def test_damaged_arguments_are_refused(trained):
    (in_run(trained) / "training_args.yaml").write_text("finetuning_type: [lora")
    trained.found("arguments-lost", "training_args.yaml")
    assert codes(trained.merge(ignore_file="training_args.yaml")) == []


def test_another_scripts_arguments_are_not_llama_factorys(trained):
    (in_run(trained) / "training_args.yaml").write_text("quantization_bit: 4\noptim: !!python/name:torch.optim.SGD")
    assert "base_quantization" not in trained.merge(strict=True).manifest["contents"]["options"]


def test_swift_leaves_the_vision_tower_unquantized(case):
    one = case("llava").train()
    meta = "ModelMeta(model_arch=Keys(aligner=['model.multi_modal_projector'], vision_tower=['model.vision_tower']))"
    swift(in_run(one), quant_method="bnb", quant_bits=4, bnb_4bit_quant_type="nf4", model_meta=meta)
    before = one.load().state_dict()
    after = one.load(one.merge(scale=0).path).state_dict()
    rounded = [name for name in before if not torch.equal(before[name], after[name])]
    assert rounded and all("language_model.layers" in name for name in rounded)


@pytest.fixture
def second_stage(case):
    """A run of LLaMA-Factory that made a new adapter on the merge of `saves/sft`."""
    one = case()
    first = save_adapter(one.load(), lora(), one.root / "saves" / "sft")
    one.train(lora(target_modules=["o_proj"]), first.merge_and_unload())
    one.run = in_run(one)
    return one


def test_an_adapter_that_was_merged_before_training_is_applied_first(second_stage):
    llama_factory(second_stage.run, adapter_name_or_path="saves/sft", create_new_adapter=True)
    second_stage.found("stage-added", "saves/sft", dtype="float32")
    assert second_stage.error() < EXACT


def test_an_adapter_whose_training_went_on_is_not_applied_again(second_stage):
    llama_factory(second_stage.run, adapter_name_or_path="saves/sft", create_new_adapter=False)
    assert len(second_stage.merge(strict=True).manifest["adapters"]) == 1


def test_an_earlier_adapter_that_is_gone_is_asked_for(second_stage):
    one = second_stage
    llama_factory(one.run, adapter_name_or_path="saves/sft", create_new_adapter=True)
    moved = shutil.move(one.root / "saves/sft", one.root / "elsewhere")
    one.found("stage-missing", "saves/sft", "--adapter")
    materialize(one.base, [moved, one.adapter], one.output, dtype="float32", overwrite=True, strict=True)
    assert one.error() < EXACT
    merged = materialize(one.base, moved, one.root / "stage", dtype="float32").path
    materialize(merged, one.adapter, one.output, overwrite=True, strict=True)
    assert one.error() < EXACT


def image_tokens(folder, side):
    processor = tf.AutoImageProcessor.from_pretrained(folder)
    return int(processor(images=[Image.new("RGB", (side, side))])["image_grid_thw"][0].prod()) // 4


@pytest.mark.parametrize(
    "write, stated",
    [
        (llama_factory, {"image_max_pixels": 112 * 112, "image_min_pixels": 1024}),
        (swift, {"max_pixels": 112 * 112}),
        (swift, {"model_kwargs": {"image_max_token_num": 16}}),
        (axolotl_card, {"image_size": 112}),
    ],
)
def test_images_are_no_larger_than_in_training(case, write, stated):
    one = case("qwen2_5_vl").train()
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}
    (one.base / "preprocessor_config.json").write_text(json.dumps(settings))
    write(in_run(one), **stated)
    assert image_tokens(one.base, 448) == 256
    assert image_tokens(one.merge(strict=True).path, 448) == 16


def test_a_limit_on_images_is_refused_only_where_it_changes_the_number_of_tokens(case):
    one = case("llava").train()
    settings = one.base / "preprocessor_config.json"
    settings.write_text(
        json.dumps({"image_processor_type": "SiglipImageProcessor", "size": {"height": 16, "width": 16}})
    )
    llama_factory(in_run(one), image_max_pixels=589824)
    one.merge(strict=True)
    edit_json(settings, image_processor_type="LlavaNextImageProcessor", image_grid_pinpoints=[[16, 32]])
    one.found("arguments-lost", "max_pixels 589824", "LlavaNextImageProcessor")
    assert codes(one.merge(tokenizer=one.base)) == []


def test_an_adapter_that_was_trained_through_nvfp4_is_refused(trained):
    edit_json(trained.adapter_config, nvfp4_merge_aware=False)
    materialize(trained.base, trained.adapter, strict=True)
    edit_json(trained.adapter_config, nvfp4_merge_aware={"scale_mode": "fresh"})
    trained.refused("NVFP4")


@pytest.mark.parametrize(
    "value, code", [(True, "unknown-variant"), ({"bits": 4}, "unknown-variant"), (3, "unknown-field")]
)
def test_an_unknown_field_that_may_switch_something_on_is_refused(trained, value, code):
    edit_json(trained.adapter_config, fake_quantize=False, quantizer={})
    trained.merge(strict=True)
    edit_json(trained.adapter_config, fake_quantize=value)
    trained.found(code, "fake_quantize")
