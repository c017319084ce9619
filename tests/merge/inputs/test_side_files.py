"""The output loads with the tokenizer, template and settings of the training."""

import shutil

import pytest
import torch
import transformers as tf
from peft import get_peft_model
from support.cases import cli, edit_json, lora, read_json, snapshot

from peft_materialize import materialize, verify


@pytest.mark.parametrize("where", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_adapters_tokenizer_and_template_win(trained, where):
    (trained.base / "chat_template.jinja").write_text("base")
    (trained.base / "special_tokens_map.json").write_text('{"eos_token": "t2"}')
    (trained.base / "tokenizer.model").write_bytes(b"stale")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(trained.base / name, trained.adapter)
    edit_json(
        trained.adapter / "tokenizer_config.json",
        eos_token="t9",
        **{"chat_template": "trained"} if "json" in where else {},
    )
    if "jinja" in where:
        (trained.adapter / where).write_text("trained")
    (trained.adapter / "optimizer.pt").write_bytes(b"state")
    files = trained.merge().manifest["files"]
    tokenizer = tf.AutoTokenizer.from_pretrained(trained.output)
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("trained", "t9")
    assert not files.keys() & {"tokenizer.model", "optimizer.pt", "adapter_config.json", "README.md"}
    expected = read_json(trained.base / "generation_config.json") | {"eos_token_id": [9, 2]}
    assert read_json(trained.output / "generation_config.json") == expected


@pytest.fixture
def named(case):
    """A real Trainer run of an adapter that has a name, with a new template and end token."""
    one = case()
    tokenizer = tf.AutoTokenizer.from_pretrained(one.base, eos_token="t7", pad_token="t0", chat_template="trained")
    one.live_model = get_peft_model(one.load(), lora(task_type="CAUSAL_LM"), adapter_name="sft")
    arguments = tf.TrainingArguments(one.root / "run", max_steps=1, save_steps=1, report_to=[], use_cpu=True)
    data = [dict(input_ids=[1, 5, 7], labels=[1, 5, 7])] * 8
    tf.Trainer(one.live_model, arguments, train_dataset=data, processing_class=tokenizer).train()
    one.adapter = one.root / "run" / "checkpoint-1"
    return one


def test_a_named_adapter_has_its_checkpoints_tokenizer_and_end_token(named):
    result = named.merge()
    assert tf.AutoTokenizer.from_pretrained(result.path).chat_template == "trained"
    ends = tf.GenerationConfig.from_pretrained(result.path).eos_token_id
    assert ends == named.live_model.generation_config.eos_token_id == [7, 2]
    assert materialize(named.base, named.adapter / "sft", named.output).cached


@pytest.mark.slow
def test_a_named_adapter_on_the_hub(hub, trained):
    folder = trained.root / "repo"
    shutil.copytree(trained.adapter, folder / "sft")
    (folder / "training_args.bin").write_bytes(b"arguments")
    (folder / "chat_template.jinja").write_text("trained")
    hub.add("org/named", folder)
    for adapter, offline in (("org/named/sft", "0"), ("org/named/sft", "1"), ("org/named", "1")):
        done = cli("--adapter", adapter, "--output", trained.output, env=hub.env | {"HF_HUB_OFFLINE": offline})
        assert done.returncode == 0, done.stderr
    assert (trained.output / "chat_template.jinja").read_text() == "trained"


def test_trainers_arguments_are_searched_on_the_hub_too(hub, trained):
    (trained.adapter / "training_args.bin").write_bytes(b"paged_adamw_8bit")
    hub.add("org/trained", trained.adapter)
    done = cli("--base", trained.base, "--adapter", "org/trained", "--output", trained.output, env=hub.env)
    assert "[maybe-quantized]" in done.stderr


def test_a_tokenizer_that_only_lies_near_the_adapter_is_pointed_out(trained, caplog):
    tf.AutoTokenizer.from_pretrained(trained.base, chat_template="other").save_pretrained(trained.root)
    assert "chat_template.jinja" not in trained.merge().manifest["files"]
    assert "has no tokenizer, so the base's is used" in caplog.text


def test_a_run_with_one_checkpoint_is_not_taken_for_a_named_adapter(trained):
    shutil.copytree(trained.adapter, trained.root / "run" / "checkpoint-1")
    (trained.root / "run" / "training_args.bin").write_bytes(b"arguments")
    trained.refused("run folder", "checkpoint-1", adapter=trained.root / "run")


def test_an_unchanged_end_token_leaves_the_generation_config_alone(trained):
    edit_json(trained.base / "tokenizer_config.json", eos_token="t9")
    tf.AutoTokenizer.from_pretrained(trained.base).save_pretrained(trained.adapter)
    assert snapshot(trained.merge().path)["generation_config.json"] == snapshot(trained.base)["generation_config.json"]


def test_a_new_end_token_with_no_vocabulary_and_no_generation_config(trained):
    (trained.base / "special_tokens_map.json").write_text('{"eos_token": "t2"}')
    (trained.base / "generation_config.json").unlink()
    edit_json(shutil.copy(trained.base / "tokenizer_config.json", trained.adapter), eos_token="t7")
    output = trained.merge().path
    assert tf.AutoTokenizer.from_pretrained(output).eos_token == "t7"
    assert read_json(output / "generation_config.json") == dict(bos_token_id=1, eos_token_id=[7, 2], pad_token_id=0)


@pytest.fixture
def llava(case):
    one = case("llava").train()
    tokenizer = tf.AutoTokenizer.from_pretrained(one.base)
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16})
    tf.LlavaProcessor(images, tokenizer, image_token="t9", patch_size=8).save_pretrained(one.base)
    one.processor = lambda: tf.AutoProcessor.from_pretrained(one.merge().path)
    return one


def test_the_adapters_image_settings_win_over_those_inside_the_bases_processor(llava):
    tf.CLIPImageProcessorPil(size={"shortest_edge": 64}).save_pretrained(llava.adapter)
    processor = llava.processor()
    assert (processor.image_processor.size["shortest_edge"], processor.patch_size) == (64, 8)


def test_a_processors_template_changes_only_if_the_tokenizers_did(llava):
    (llava.base / "chat_template.json").write_text('{"chat_template": "with images"}')
    edit_json(llava.base / "tokenizer_config.json", chat_template="text")
    tf.AutoTokenizer.from_pretrained(llava.base).save_pretrained(llava.adapter)
    assert llava.processor().chat_template == "with images"
    (llava.adapter / "chat_template.jinja").unlink()
    edit_json(llava.adapter / "tokenizer_config.json", chat_template="trained")
    assert llava.processor().chat_template == "trained"
    edit_json(llava.base / "processor_config.json", chat_template="inside")
    assert llava.processor().chat_template == "trained"


def test_weights_that_loaders_need_travel_and_unknown_ones_are_named(trained):
    needed = ["spk_dict.pt", "2_Dense/model.safetensors", "speech_tokenizer/model.safetensors"]
    for name in [*needed, "projector.pt", "optimizer.pt", "consolidated.safetensors"]:
        (trained.base / name).parent.mkdir(exist_ok=True)
        torch.save({"name": name}, trained.base / name)
    manifest = trained.merge().manifest
    assert {name for name in manifest["files"] if not name.endswith(".json")} == {*needed, "model.safetensors"}
    assert manifest["warnings"] == ["weights beside the base's own were not copied: projector.pt"]
    assert verify(trained.output).manifest == manifest and trained.merge().cached
