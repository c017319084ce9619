"""Where each trainer puts its weights, its tokenizer and its prompt. The layouts follow the trainers' source."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from safetensors.torch import save_file
from support.cases import codes, edit_json, edit_tensors, read_json, weights
from support.tiny_models import VOCAB, logits

from peft_materialize import MaterializeError, materialize, verify

TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }} {% endfor %}"


def save_tokenizer(one, folder, template="trained"):
    tf.AutoTokenizer.from_pretrained(one.base, chat_template=template).save_pretrained(folder)


def template_of(folder):
    return tf.AutoTokenizer.from_pretrained(folder).chat_template


def put_adapter(one, folder, factor=1):
    shutil.copytree(one.root / "adapter", folder, dirs_exist_ok=True)
    edit_tensors(folder / "adapter_model.safetensors", lambda tensors: {k: factor * v for k, v in tensors.items()})
    return folder


@pytest.fixture
def tuned(case):
    """`model` is a full fine-tune, which is not saved yet."""
    one = case()
    one.model = one.load()
    for parameter in one.model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    one.state = one.model.state_dict()
    return one


@pytest.mark.parametrize(
    "weights_in, tokenizer_in, named",
    [
        ("step_5/policy/weights/model", "step_5/policy/tokenizer", "step_5"),  # NeMo-RL
        ("step_5/policy/weights/model", "step_5/policy/tokenizer", "step_5/policy"),
        ("step_5/policy/weights/model", "step_5/policy/tokenizer", "step_5/policy/weights/model"),
        ("epoch_0_step_5/model", "epoch_0_step_5/model", "epoch_0_step_5"),  # Automodel
        ("global_step_5/policy/lora_adapter", "global_step_5/policy/huggingface", "global_step_5"),  # SkyRL
        ("global_step_5/actor/lora_adapter", "global_step_5/actor/huggingface", "global_step_5/actor/lora_adapter"),
        ("step_5/lora_adapters", "step_5", "step_5"),  # prime-rl
        ("step_5/lora_adapters", "step_5", "step_5/lora_adapters"),
        ("final", "final/tokenizer", "final"),
    ],
)
def test_an_adapter_gets_the_tokenizer_that_its_trainer_saved(trained, weights_in, tokenizer_in, named):
    (
        put_adapter(trained, trained.root / "run" / weights_in),
        save_tokenizer(trained, trained.root / "run" / tokenizer_in),
    )
    trained.adapter = trained.root / "run" / named
    assert template_of(trained.merge(strict=True).path) == "trained"
    assert trained.error() < 0.04


@pytest.mark.parametrize("kind", ["adapter", "model"])
@pytest.mark.parametrize("mark, is_this_runs", [("trainer_state.json", True), ("notes.txt", False)])
def test_a_template_that_only_the_runs_folder_has(tuned, kind, mark, is_this_runs):
    checkpoint = tuned.root / "run" / "checkpoint-5"
    put_adapter(tuned.train(), checkpoint) if kind == "adapter" else tuned.model.save_pretrained(checkpoint)
    save_tokenizer(tuned, checkpoint, None), save_tokenizer(tuned, checkpoint.parent), (checkpoint / mark).touch()
    flags = {kind: checkpoint, "strict": True}
    if not is_this_runs:
        with pytest.raises(MaterializeError, match=r"tokenizer-unknown(?s:.*)--tokenizer"):
            materialize(tuned.base, **flags)
        flags["tokenizer"] = checkpoint.parent
    assert template_of(materialize(tuned.base, **flags).path) == "trained"


def test_a_tokenizer_next_door_is_asked_about_only_if_it_differs(trained):
    trained.adapter = put_adapter(trained, trained.root / "project" / "my_lora")
    key = trained.merge(strict=True).manifest["key"]
    save_tokenizer(trained, trained.root / "project" / "tokenizer", None)
    edit_json(trained.root / "project/tokenizer/tokenizer_config.json", saved_again=True)
    assert trained.merge(strict=True).manifest["key"] == key
    save_tokenizer(trained, trained.root / "project" / "tokenizer", "another project's")
    assert template_of(trained.found("tokenizer-unknown", "project/tokenizer", "--tokenizer").path) is None
    assert template_of(trained.merge(strict=True, tokenizer=trained.base).path) is None
    assert template_of(trained.merge(strict=True, tokenizer=trained.root / "project/tokenizer").path) is not None
    assert verify(trained.output, logits=True, strict=True)


def test_the_flag_replaces_the_checkpoints_own_tokenizer(trained):
    save_tokenizer(trained, trained.adapter), save_tokenizer(trained, trained.root / "mine" / "fixed", "fixed")
    assert template_of(trained.merge(strict=True, tokenizer=trained.root / "mine" / "fixed").path) == "fixed"
    trained.refused("has no tokenizer", tokenizer=trained.root / "mine")


def test_a_runs_folder_that_a_later_run_has_used_is_not_this_runs(trained):
    trained.adapter = put_adapter(trained, put_adapter(trained, trained.root / "run") / "checkpoint-5")
    save_tokenizer(trained, trained.root / "run", "the later run's")
    edit_json(trained.root / "run" / "adapter_config.json", r=64)
    trained.found("tokenizer-unknown")


def test_a_template_inside_the_settings_of_the_runs_tokenizer(trained):
    trained.adapter = put_adapter(trained, put_adapter(trained, trained.root / "run") / "checkpoint-5")
    save_tokenizer(trained, trained.adapter, None), save_tokenizer(trained, trained.root / "run", None)
    edit_json(trained.root / "run" / "tokenizer_config.json", chat_template="trained")
    assert template_of(trained.merge(strict=True).path) == "trained"


def test_a_processor_that_only_the_runs_folder_has(trained):
    trained.adapter = put_adapter(trained, put_adapter(trained, trained.root / "run") / "checkpoint-5")
    tf.CLIPImageProcessorPil(size={"shortest_edge": 64}).save_pretrained(trained.root / "run")
    assert read_json(trained.merge(strict=True).path / "preprocessor_config.json")["size"] == {"shortest_edge": 64}


def test_the_bases_own_tokenizer_in_the_runs_folder_leaves_the_key_alone(trained):
    trained.adapter = put_adapter(trained, trained.root / "run" / "checkpoint-5")
    trained.merge()
    for file in trained.base.glob("tokenizer*"):
        shutil.copy(file, trained.root / "run")
    assert trained.merge(strict=True).cached


def test_the_checkpoints_own_template_wins_over_the_runs(trained):
    trained.adapter = put_adapter(trained, put_adapter(trained, trained.root / "run") / "checkpoint-5")
    save_tokenizer(trained, trained.adapter), save_tokenizer(trained, trained.root / "run", "a later run's")
    assert template_of(trained.merge(strict=True).path) == "trained"


@pytest.fixture
def two_named(trained):
    """A Trainer's checkpoint with the adapters `first`, which is the trained one, and `second`."""
    trained.adapter = trained.root / "checkpoint-5"
    put_adapter(trained, trained.adapter / "first"), put_adapter(trained, trained.adapter / "second", 3)
    torch.save(Namespace(), trained.adapter / "training_args.bin")
    return trained


def test_two_named_adapters_need_a_choice(two_named):
    two_named.refused("first, second", "--adapter-name")
    two_named.refused("no adapter named third", adapter_name="third")


def test_adapter_name_chooses_and_verify_finds_that_adapter_again(two_named):
    two_named.merge(adapter_name="first", strict=True)
    assert two_named.error() < 0.04
    assert verify(two_named.output, logits=True).logits["kl_ratio"] < 1e-2


def test_adapter_name_is_refused_where_it_chooses_nothing(trained):
    trained.refused("no adapter named policy", adapter_name="policy")


def test_a_reference_adapter_is_passed_over(two_named):
    (two_named.adapter / "second").rename(two_named.adapter / "reference")
    two_named.merge(strict=True)
    assert two_named.error() < 0.04


def test_trls_arguments_name_the_policy(two_named):
    torch.save(Namespace(model_adapter_name="first"), two_named.adapter / "training_args.bin")
    two_named.merge(strict=True)
    assert two_named.error() < 0.04


@pytest.fixture
def above_frozen(trained):
    trained.adapter = put_adapter(trained, shutil.copytree(trained.base, trained.root / "step_5") / "my_lora").parent
    return trained


def test_an_adapter_in_a_subfolder_of_frozen_weights(above_frozen):
    above_frozen.merge(strict=True)
    assert above_frozen.error() < 0.04


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fine_tune_that_equals_its_base_is_wrong(case, dtype):
    one = case("llama_tied")
    one.load().to(dtype).save_pretrained(one.root / "frozen")
    one.adapter = None
    one.found("equals-base", model=one.root / "frozen")


def test_a_fine_tune_that_differs_in_its_last_value_passes(case):
    one = case(vocab_size=200)
    path = shutil.copytree(one.base, one.root / "tuned") / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors["lm_head.weight"][-1, -1].add_(1))
    assert codes(materialize(one.base, model=path.parent)) == []


def test_a_copy_with_pefts_keys_is_an_adapter(trained):
    (folder := trained.root / "global_step_5" / "actor" / "huggingface").mkdir(parents=True)
    (
        save_file(trained.live_model.state_dict(), folder / "model.safetensors"),
        shutil.copy(trained.base / "config.json", folder),
    )
    (folder.parent / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 8}')
    trained.adapter = trained.root / "global_step_5"
    trained.refused("unmerged", "--adapter", adapter=None, model=trained.adapter)
    assert trained.check(strict=True).manifest["layers_merged"] == 4


def save_two_ranks(state, folder):
    """As torch's HuggingFaceStorageWriter and Automodel write them, cut by rows."""
    folder.mkdir(parents=True)
    for rank in range(2):
        blocks = {name: values.chunk(2)[rank].clone() for name, values in state.items()}
        places = {name: {"saved_offsets": [rank * len(one)] + [0] * (one.ndim - 1)} for name, one in blocks.items()}
        name = f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file(blocks, folder / name, {"DCP_SHARDING_INFO": json.dumps(places)})


def save_with_torch(state, folder):
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True), no_dist=True)


def save_with_optimizer(state, folder):
    dcp.save({"app": {"model": state, "optimizers": {"step": torch.ones(2)}}}, checkpoint_id=folder, no_dist=True)


@pytest.mark.parametrize(
    "save, weights_in, tokenizer_in",
    [
        (save_two_ranks, "policy/weights/model", "policy/tokenizer"),  # NeMo-RL
        (save_with_torch, "model", "model/.hf_metadata"),  # Automodel
        (save_with_optimizer, "trainer", "tokenizer"),  # prime-rl
    ],
)
def test_a_full_model_in_a_trainers_shards(tuned, save, weights_in, tokenizer_in):
    save(tuned.state, tuned.root / "step_5" / weights_in), save_tokenizer(tuned, tuned.root / "step_5" / tokenizer_in)
    output = materialize(tuned.base, model=tuned.root / "step_5", strict=True).path
    torch.testing.assert_close(weights(output), dict(tuned.state), rtol=0, atol=0)
    assert template_of(output) == "trained"


@pytest.mark.parametrize("rank", [1, 2])
def test_sharded_safetensors_that_lack_a_rank_are_refused(tuned, rank):
    save_two_ranks(tuned.state, folder := tuned.root / "shards")
    next(folder.glob(f"shard-0000{rank}-*")).unlink()
    with pytest.raises(MaterializeError, match=r"do not make up|makes it"):
        materialize(tuned.base, model=folder)


@pytest.mark.parametrize("flag", ["adapter", "model"])
@pytest.mark.parametrize("file", ["mp_rank_00/model_optim_rng.pt", "actor/dist_ckpt/common.pt", "common.pt"])
def test_megatrons_shards_are_refused_with_their_converter(case, flag, file):
    one = case()
    (path := one.root / "saved" / file).parent.mkdir(parents=True)
    path.touch()
    one.refused("Megatron Bridge", **{"adapter": None, flag: one.root / "saved"})


@pytest.mark.parametrize("wrapped", ["module._orig_mod.{}", "_fsdp_wrapped_module.{}"])
def test_wrappers_names_leave_a_transformers_folder(tuned, wrapped):
    tuned.model.save_pretrained(folder := tuned.root / "tuned")
    edit_tensors(folder / "model.safetensors", lambda tensors: {wrapped.format(k): v for k, v in tensors.items()})
    assert weights(materialize(tuned.base, model=folder).path).keys() == tuned.state.keys()


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("stated", ["FSDPLlamaForCausalLM", "OptimizedModule"])
def test_the_config_names_the_real_class(tuned, stated, with_base):
    tuned.model.save_pretrained(folder := tuned.root / "tuned")
    edit_json(folder / "config.json", architectures=[stated])
    output = materialize(tuned.base if with_base else None, model=folder).path
    assert read_json(output / "config.json")["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_5_moe"])
def test_a_text_tower_goes_back_into_its_container(case, family, has_config):
    one = case(family)
    container = one.load()
    text = tf.AutoModelForCausalLM.from_config(container.config.text_config, dtype=torch.float32)
    text.model, text.lm_head = container.model.language_model, container.lm_head
    one.plain = logits(container)
    for parameter in text.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    one.live = logits(container)
    text.save_pretrained(folder := one.root / "text")
    if not has_config:
        (folder / "config.json").unlink()
    materialize(one.base, output=one.output, model=folder, strict=True)
    assert one.error() < 1e-3
    assert read_json(one.output / "config.json")["architectures"] == [type(container).__name__]


def test_a_vision_tower_goes_back_into_its_container(case):
    one = case("llava")
    tower = one.load().model.vision_tower
    for parameter in tower.parameters():
        parameter.data += 0.02
    tower.save_pretrained(one.root / "tower")
    output = materialize(one.base, model=one.root / "tower", strict=True).path
    torch.testing.assert_close(one.load(output).model.vision_tower.state_dict(), tower.state_dict())


def swift_arguments(folder, **arguments):
    (folder / "args.json").write_text(json.dumps({"swift_version": "4"} | arguments))


def prompt_of(folder, *messages):
    chat = [{"role": role, "content": text} for role, text in messages]
    return tf.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize("kind", ["adapter", "model"])
@pytest.mark.parametrize("system", ["Sort tickets.", 'Say "{{ 1 }}" %} \\n\nin Ünïcode 🙂'])
def test_swifts_system_prompt_is_the_default(tuned, kind, system):
    (tuned.base / "chat_template.jinja").write_text(TEMPLATE)
    tuned.train() if kind == "adapter" else tuned.model.save_pretrained(tuned.adapter)
    swift_arguments(tuned.adapter, system=system)
    output = materialize(tuned.base, **{kind: tuned.adapter}, strict=True).path
    assert prompt_of(output, ("user", "hi")) == f"[system] {system} [user] hi "
    assert prompt_of(output, ("system", "Other."), ("user", "hi")) == "[system] Other. [user] hi "


@pytest.mark.parametrize("template", [None, "{{ messages[-1].content }}"])
def test_a_system_prompt_that_the_template_cannot_take_is_wrong(trained, template):
    edit_json(trained.base / "tokenizer_config.json", chat_template=template)
    swift_arguments(trained.adapter, system="Sort tickets.")
    trained.found("prompt-lost", "Sort tickets.")


def test_the_tokens_in_a_file_that_swift_names_are_added(trained):
    swift_arguments(trained.adapter, new_special_tokens=[str(path := trained.root / "tokens.txt")])
    trained.found("arguments-lost", "tokens.txt")
    path.write_text("<a>\r\n<b>\r\n")
    assert tf.AutoTokenizer.from_pretrained(trained.merge().path)("<b>").input_ids == [VOCAB + 1]


def test_the_rope_factor_is_derived_as_swift_derives_it(trained):
    swift_arguments(trained.adapter, rope_scaling="yarn")
    trained.found("arguments-lost", "yarn")
    length = read_json(trained.base / "config.json")["max_position_embeddings"]
    swift_arguments(trained.adapter, rope_scaling="yarn", max_model_len=2 * length + 1)
    rope = read_json(trained.merge(strict=True).path / "config.json")["rope_parameters"]
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("yarn", 3, length)
