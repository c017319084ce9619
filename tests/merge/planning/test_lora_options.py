import copy
import random

import pytest
import torch
import transformers as tf
from peft import IA3Config, PeftModel, TrainableTokensConfig
from support.cases import ENGINES, EXACT, edit_json, edit_tensors, lora, read_json, weights
from support.tiny_models import MAIN_FAMILIES, VOCAB, logits, save_adapter

from peft_materialize import materialize, verify
from peft_materialize.merge.compute.kernels import measure

EMBED, HEAD = "embed_tokens", "lm_head"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
OPTIONS = {
    "rslora": ("llama", dict(use_rslora=True)),
    "dora": ("llama", dict(use_dora=True)),
    "patterns": (
        "llama",
        dict(rank_pattern={"v_proj": 2}, alpha_pattern={r"^model\.layers\.1\.self_attn\.q_proj": 20}),
    ),
    "a pattern that spares the head": (
        "llama",
        dict(target_modules=["q_proj", HEAD], rank_pattern={r"model\..*": 2}, alpha_pattern={r"model\..*": 32}),
    ),
    "layers": ("llama", dict(layers_to_transform=[1])),
    "layers pattern": ("llama", dict(layers_to_transform=0, layers_pattern="layers")),
    "excluded": ("llama", dict(exclude_modules=["layers.0.self_attn.v_proj"])),
    "conv1d dora": ("gpt2", dict(target_modules=["c_attn", "c_proj"], use_dora=True)),
    "lora_bias": ("gpt2", dict(target_modules=["c_attn"], lora_bias=True)),
    "all biases": ("gpt2", dict(target_modules=["c_attn"], bias="all", modules_to_save=["ln_f"])),
    "lora_only biases": ("bert", dict(target_modules=["query", "value"], bias="lora_only", lora_bias=True)),
    "embedding": ("llama", dict(target_modules=[EMBED, HEAD])),
    "embedding dora": ("llama", dict(target_modules=[EMBED, "q_proj"], use_dora=True)),
    "scaled embedding": ("gemma3", dict(target_modules=[EMBED])),
    "saved": ("llama", dict(modules_to_save=[EMBED, HEAD, "norm"])),
    "saved experts": ("qwen3_moe", dict(modules_to_save=["experts"])),
    "tokens": ("llama", dict(trainable_token_indices=[3, 90, 5])),
    "tokens of each": ("llama", dict(trainable_token_indices={EMBED: [3, 4], HEAD: [7]})),
    "a linear as a parameter": ("llama", dict(target_modules=[], target_parameters=["o_proj.weight"])),
    "t5 head": ("t5", dict(target_modules=[HEAD, "q"])),
    "t5 embeddings": ("t5", dict(target_modules=[EMBED])),
    "t5 tokens of each": ("t5", dict(target_modules=["q"], trainable_token_indices={"shared": [3], HEAD: [5, 6]})),
    "a head whose tying scales it": ("switch", dict(target_modules=[HEAD], lora_alpha=64)),
    "an embedding whose tying scales the head": ("switch", dict(target_modules=["shared", EMBED])),
    "tokens, tied without the config's flag": (
        "nomic_bert",
        dict(target_modules=["o_proj"], trainable_token_indices=[3, 5]),
    ),
    "an embedding longer than its head": ("mllama", dict(modules_to_save=[EMBED, HEAD])),
    "tokens of such an embedding": ("mllama", dict(trainable_token_indices=[3, 5])),
    **{
        f"{family}, asked in vain to tie {options}": (family, dict(ensure_weight_tying=True, **options))
        for family, options in [
            ("llama_tied", dict(target_modules=r".*\.embed_tokens")),
            ("gpt2", dict(target_modules=["wte"])),
            ("gpt2", dict(target_modules=["c_attn"], modules_to_save=["wte"])),
            ("bert", dict(target_modules=["query"], modules_to_save=["decoder"])),
            ("t5", dict(target_modules=["shared", "q"])),
        ]
    },
    "tied by way of the head": (
        "gpt2",
        dict(target_modules=["c_attn"], modules_to_save=[HEAD], ensure_weight_tying=True),
    ),
    "bert head": ("bert", dict(target_modules=["decoder"])),
    **{
        f"experts of {family}": (family, dict(target_parameters=EXPERTS, rank_pattern={"down_proj": 2}))
        for family in ("qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe")
    },
    "one matrix of the experts": ("gpt_oss", dict(target_parameters=EXPERTS[1:])),
    "router": ("qwen3_moe", dict(target_parameters=["mlp.gate.weight", EXPERTS[0]])),
}
# options -> whether the output stays tied
TIED = {
    "head": (dict(target_modules=[HEAD]), False),
    "embedding": (dict(target_modules=[EMBED]), False),
    "both": (dict(target_modules=[EMBED, HEAD]), False),
    "ensured": (dict(target_modules=[EMBED], ensure_weight_tying=True), True),
    "saved head": (dict(modules_to_save=[HEAD]), False),
    "saved embedding": (dict(modules_to_save=[EMBED]), False),
    "both saved": (dict(modules_to_save=[EMBED, HEAD]), False),
    "saved and ensured": (dict(modules_to_save=[EMBED], ensure_weight_tying=True), True),
    "tokens": (dict(trainable_token_indices=[1, 50]), True),
    "head's tokens": (dict(trainable_token_indices={HEAD: [1, 50]}), False),
    "untouched": ({}, True),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that tiny tensors have several tiles, with a ragged last one."""
    monkeypatch.setattr(measure, "CPU_TILE", 230)


@pytest.mark.parametrize("name", OPTIONS)
def test_option_is_the_live_model(case, name):
    family, options = OPTIONS[name]
    one = case(family).train(lora(**options))
    one.check()
    assert verify(one.root / "exact-stream", logits=True).logits["kl_ratio"] < 1e-4


@pytest.mark.parametrize("name", TIED)
def test_tied_embeddings_part_only_when_training_parted_them(case, name):
    options, stays_tied = TIED[name]
    one = case("llama_tied").train(lora(**options))
    one.check()
    assert read_json(one.output / "config.json")["tie_word_embeddings"] is stays_tied
    assert ("lm_head.weight" not in weights(one.output)) is stays_tied


@pytest.mark.parametrize("options", [dict(target_modules=[EMBED]), dict(modules_to_save=[EMBED])])
def test_ensured_tying_holds_when_the_heads_copy_was_dropped(case, options):
    one = case("llama_tied").train(lora(ensure_weight_tying=True, **options))
    edit_tensors(one.adapter_file, lambda tensors: {key: value for key, value in tensors.items() if HEAD not in key})
    one.check()


def test_peft_0_18_did_not_tie_a_lora_whatever_its_config_says(case):
    one = case("llama_tied").train(lora(target_modules=[EMBED]))
    edit_json(one.adapter_config, ensure_weight_tying=True, peft_version="0.18.1")
    one.check()
    assert verify(one.root / "exact-stream", logits=True).logits["kl_ratio"] < 1e-4


@pytest.mark.parametrize("equal", [True, False])
def test_a_tied_head_that_is_also_stored(case, equal):
    one = case("llama_tied")
    file = one.base / "model.safetensors"
    edit_tensors(file, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] * (1 if equal else 2)})
    one.train(lora(trainable_token_indices=[1, 50], target_modules=["q_proj"]))
    if not equal:  # PEFT would tie the head's rows by the config, which the weights contradict
        one.train(lora(target_modules=[EMBED]))
    one.check()
    merged = weights(one.merge(rounding="stochastic").path)
    assert merged["lm_head.weight"].equal(merged["model.embed_tokens.weight"]) is equal


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
def test_trainable_tokens_as_a_method(case, family):
    case(family).train(TrainableTokensConfig(token_indices=[2, 9], target_modules=[EMBED])).check()


def test_a_saved_base_layer_replaces_the_bases(case):
    one = case()
    model = one.load()
    model.get_input_embeddings().weight.data.mul_(1.5)
    one.train(lora(target_modules=[EMBED]), model).check()


RESIZED = [
    {},
    dict(modules_to_save=[EMBED, HEAD]),
    dict(target_modules=[EMBED, HEAD]),
    dict(trainable_token_indices=[97]),
]


@pytest.mark.parametrize("options", RESIZED)
@pytest.mark.parametrize("family", ["llama", "llama_tied", "qwen3_5"])
def test_added_tokens(case, family, options):
    one = case(family)
    model, tokenizer = one.load(), tf.AutoTokenizer.from_pretrained(one.base)
    model.resize_token_embeddings(VOCAB + 4)
    one.train(lora(**options), model)
    one.live_model.save_pretrained(one.adapter, save_embedding_layers=True)
    tokenizer.add_tokens(["a", "b", "c", "d"])
    tokenizer.save_pretrained(one.adapter)
    one.check()
    assert tf.AutoConfig.from_pretrained(one.output).get_text_config().vocab_size == VOCAB + 4
    assert tf.AutoTokenizer.from_pretrained(one.output).convert_tokens_to_ids("d") == len(tokenizer) - 1
    assert verify(one.root / "exact-stream", logits=True).logits["kl_ratio"] < 1e-4


def test_added_tokens_pad_the_bias_of_the_logits(case):
    one = case("bart")
    edit_tensors(one.base / "model.safetensors", lambda tensors: tensors["final_logits_bias"].normal_())
    model = one.load()
    model.resize_token_embeddings(VOCAB + 4)
    one.train(lora(), model).check()
    assert verify(one.root / "exact-stream", logits=True).logits["kl_ratio"] < 1e-4


def test_a_tokenizer_with_more_tokens_than_the_model_is_warned_of(trained):
    tokenizer = tf.AutoTokenizer.from_pretrained(trained.base)
    tokenizer.add_tokens(["a", "b"])
    tokenizer.save_pretrained(trained.adapter)
    [warning] = trained.merge().manifest["warnings"]
    assert f"has {VOCAB + 2} tokens, and the model rows for {VOCAB}" in warning
    tokenizer.save_pretrained(trained.base)
    assert not trained.merge().manifest["warnings"]


@pytest.mark.parametrize("use", [dict(eos_token="<end>"), dict(chat_template="{{ messages[0].content }}<end>")])
def test_a_token_that_every_answer_needs_must_have_a_row(trained, use):
    tokenizer = tf.AutoTokenizer.from_pretrained(trained.base, **use)
    tokenizer.add_tokens(["<end>"])
    tokenizer.save_pretrained(trained.adapter)
    trained.found("token-without-row", "<end>")


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("saved_in", ["adapter", "base"])
def test_new_rows_without_a_tokenizer_are_warned_of(case, family, saved_in):
    one = case(family)
    model, tokenizer = one.load(), tf.AutoTokenizer.from_pretrained(one.base)
    model.resize_token_embeddings(VOCAB + 4)
    [warning] = one.train(lora(modules_to_save=[EMBED, HEAD]), model).merge().manifest["warnings"]
    assert "4 embedding rows more than the base, but no tokenizer" in warning
    tokenizer.add_tokens(["a"])  # the other rows are padding
    tokenizer.save_pretrained(getattr(one, saved_in))
    assert not one.merge().manifest["warnings"]


def test_a_smaller_vocabulary(case):
    one = case(vocab_size=VOCAB + 32)
    model = one.load()
    model.resize_token_embeddings(VOCAB)
    one.train(lora(modules_to_save=[EMBED, HEAD]), model).check()


def test_new_rows_that_were_never_saved_are_refused(case):
    one = case()
    model = one.load()
    model.resize_token_embeddings(VOCAB + 4)
    one.train(lora(target_modules=[EMBED]), model)
    edit_tensors(one.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if HEAD not in k})
    one.refused("4 new rows of lm_head.weight", "modules_to_save")


@pytest.mark.parametrize("init", ["pissa", "olora", "loftq"])
def test_initialisations_that_move_the_base(case, init):
    options = dict(loftq_config=dict(loftq_bits=4, loftq_iter=1)) if init == "loftq" else {}
    one = case(hidden_size=64).train(lora(init_lora_weights=init, **options))
    one.check()
    torch.testing.assert_close(*(weights(one.root / f"exact-{engine}") for engine in ENGINES), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scale", [0.0, 0.5, -1.5])
@pytest.mark.parametrize("options", [{}, dict(use_dora=True, modules_to_save=[EMBED, HEAD])])
def test_scale_moves_along_the_whole_change(case, engine, scale, options):
    one = case()
    model = one.load()
    if options:
        model.resize_token_embeddings(VOCAB + 4)
    full = one.train(lora(**options), model).live_model.merge_and_unload().state_dict()
    base, scaled = weights(one.base), weights(one.merge(engine=engine, scale=scale, dtype="float32").path)
    for name, before in base.items():
        old = slice(len(before))
        torch.testing.assert_close(scaled[name][old], before.float().lerp(full[name][old], scale), rtol=0, atol=1e-6)
        torch.testing.assert_close(scaled[name][len(before) :], full[name][len(before) :], rtol=0, atol=0)
    assert verify(one.output, logits=True).logits["kl"] < 1e-8


def test_peft_does_not_change_a_base_that_is_held_in_memory(case):
    one = case(dtype=torch.float32).train()
    expected = weights(one.merge(scale=0.5).path)
    torch.save(weights(one.base), one.base / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (one.base / "model.safetensors").unlink()
    torch.testing.assert_close(weights(one.merge(scale=0.5, engine="transformers").path), expected)


@pytest.mark.parametrize("engine", ["auto", "transformers"])
@pytest.mark.parametrize(
    "second",
    [
        lora(use_dora=True),
        lora(target_modules=[EMBED]),
        lora(modules_to_save=[EMBED]),
        IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    ],
)
def test_several_adapters_apply_in_order_each_with_its_scale(case, engine, second):
    one = case("llama_tied").train(lora(target_modules=["v_proj", HEAD], use_dora=True))
    first = materialize(one.base, one.adapter, one.root / "first", scale=0.5, dtype="float32").path
    one.live = logits(save_adapter(one.load(first), copy.deepcopy(second), one.root / "second"))
    materialize(one.base, [one.adapter, one.root / "second"], one.output, [0.5, 1], engine=engine, dtype="float32")
    assert one.error() < EXACT
    assert verify(one.output, logits=True).logits["kl_ratio"] < 1e-4


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0"])
@pytest.mark.parametrize("inner", [24, 32])
def test_experts_as_older_peft_transposed_them(case, version, inner):
    one = case("qwen3_moe", moe_intermediate_size=inner).train(lora(target_parameters=["experts.down_proj"]))

    def transpose(tensors):
        for key in [key for key in tensors if "experts.lora_A" in key]:
            a, b = tensors[key], tensors[partner := key.replace("lora_A", "lora_B")]
            tensors[key] = torch.cat([b[:, expert::3].T for expert in range(3)])
            tensors[partner] = torch.stack([a[4 * expert : 4 * expert + 4].T for expert in range(3)], -1).flatten(1)

    edit_tensors(one.adapter_file, transpose)
    if inner == 32:
        edit_json(one.adapter_config, peft_version=None)
        one.refused("square", "peft_version")
    edit_json(one.adapter_config, peft_version=version)
    one.check()


def draw(rng):
    family = rng.choice(list(MAIN_FAMILIES))
    text = rng.choice([["q_proj", "o_proj"], "all-linear"])
    targets = {"gpt2": ["c_attn", "c_fc"], "phi3": ["qkv_proj"], "t5": ["q", "wo"], "bert": ["query", "value"]}
    options = dict(
        r=rng.choice([1, 3, 8]), lora_alpha=rng.choice([4, 7.5, 16]), target_modules=targets.get(family, text)
    )
    is_moe = family in ("qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe")
    embedding = {"gpt2": "wte", "bert": "word_embeddings"}.get(family, EMBED)
    extras = [
        dict(use_rslora=True),
        dict(target_parameters=rng.sample(EXPERTS, rng.choice([1, 2]))) if is_moe else dict(use_dora=True),
        dict(rank_pattern={"o_proj|c_fc|wo|value": 5}, alpha_pattern={"q_proj|c_attn|q|query|qkv_proj": 11}),
        dict(bias="all"),
    ]
    for extra in rng.sample(extras, rng.randint(1, 3)):
        options |= extra
    on_embeddings = rng.choice(["none", "saved", "tokens", "lora"]) if family != "t5" else "none"
    if on_embeddings == "lora" and options["target_modules"] != "all-linear":
        options["target_modules"] = [*options["target_modules"], embedding]
    elif on_embeddings == "saved":
        options["modules_to_save"] = [embedding]
    elif on_embeddings == "tokens":
        options["trainable_token_indices"] = rng.sample(range(VOCAB), 3)
    return family, options


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(40)])
def test_drawn_families_and_options(case, seed):
    family, options = draw(random.Random(seed))
    one = case(family).train(lora(**options))
    one.check()
    reloaded = PeftModel.from_pretrained(one.load(), one.adapter).eval()
    torch.testing.assert_close(logits(reloaded), one.live)  # the file holds all that the live model has
