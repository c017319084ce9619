"""Checkpoints that real trainers write, against the models in their memory, and RecordCallback."""

import importlib.util

import pytest
import torch
import transformers as tf
from peft import IA3Config, LoHaConfig, PeftModel, get_peft_model
from support.cases import edit_tensors, lora, need, read_json, snapshot
from support.tiny_models import logits
from support.trainers import load, plain_trainer, settings, tokenizer_of

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.trainer import RecordCallback

RECORD = "materialize_record.json"
SIZES = dict(hidden_size=64, intermediate_size=128, head_dim=16)
NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
CLASSIFIER = tf.AutoModelForSequenceClassification


def words(seed, count=6):
    return " ".join(f"t{3 + (seed * 7 + index * 11) % 90}" for index in range(count))


def trl_trainer(kind, base, folder, callbacks, model=None):
    need(importlib.util.find_spec("trl"), "TRL")
    import trl
    from datasets import Dataset

    texts = {
        "SFT": lambda seed: {"text": words(seed)},
        "GRPO": lambda seed: {"prompt": words(seed)},
    }.get(kind, lambda seed: {"prompt": words(seed) + " ", "chosen": words(seed + 1), "rejected": words(seed + 2, 4)})
    more, options = {}, {}
    if kind == "GRPO":
        more = dict(num_generations=2, max_completion_length=6)
        options = dict(reward_funcs=lambda completions, **_: [float(sum(map(ord, text))) for text in completions])
    if model is None:
        model = CLASSIFIER.from_pretrained(base, num_labels=1, dtype=torch.float32) if kind == "Reward" else load(base)
    if not isinstance(model, PeftModel):
        options["peft_config"] = lora(task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM", lora_dropout=0.1)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(**settings(folder, **more)),
        train_dataset=Dataset.from_list([texts(seed) for seed in range(8)]),
        processing_class=tokenizer_of(base),
        callbacks=callbacks,
        **options,
    )


def with_and_without_a_record(one, make):
    """Training gives the same bits either way. Returns the trainer that recorded, with `one` set to its last save."""
    trainers = []
    for name, callbacks in (("plain", []), ("recorded", [RecordCallback()])):
        tf.set_seed(0)
        trainers.append(make(one.base, one.root / name, callbacks))
        trainers[-1].train()
    plain, recorded = ([entry.get("loss") for entry in trainer.state.log_history] for trainer in trainers)
    one.adapter = one.root / "recorded" / "checkpoint-3"
    files, others = snapshot(one.adapter), snapshot(one.root / "plain" / "checkpoint-3")
    assert plain == recorded and len(set(plain)) > 2 and files.keys() - others.keys() == {RECORD}
    assert all(files[name] == others[name] for name in files if name.endswith(("safetensors", "tokenizer.json")))
    return trainers[1]


def judge_by(one, live):
    one.live = logits(live.eval())
    with live.disable_adapter():
        one.plain = logits(live)


@pytest.mark.parametrize(
    "kind", ["Trainer", *(pytest.param(k, marks=pytest.mark.slow) for k in ("SFT", "DPO", "GRPO", "Reward"))]
)
def test_a_real_checkpoint_gives_the_model_in_memory_with_no_warning(case, kind):
    one, auto = case(pad_token_id=None), CLASSIFIER if kind == "Reward" else None
    make = plain_trainer if kind == "Trainer" else lambda *arguments: trl_trainer(kind, *arguments)
    judge_by(one, with_and_without_a_record(one, make).model)
    for run, reference in (("plain", "peft"), ("recorded", "trainer")):
        one.adapter = one.root / run / "checkpoint-3"
        result = one.merge(strict=True, verify=True)
        assert result.manifest["logits"]["reference"] == reference and one.error(auto=auto) < 0.04
        assert read_json(one.output / "tokenizer.json")["truncation"] is None
    assert read_json(one.output / "config.json")["pad_token_id"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("quantization, kind", [(NF4, "nf4"), (dict(load_in_8bit=True), "int8")])
def test_qlora_is_recorded_and_the_wrong_base_fails(case, quantization, kind):
    def make(base, *arguments):
        model = load(
            base, quantization_config=tf.BitsAndBytesConfig(**quantization), dtype="bfloat16", device_map="cpu"
        )
        return trl_trainer("SFT", base, *arguments, model)

    one = case(**SIZES)
    with_and_without_a_record(one, make)
    result = one.merge(strict=True, verify=True)
    assert result.manifest["options"]["base_quantization"] == kind and result.manifest["logits"]["kl_ratio"] < 0.01
    by_flag = materialize(one.base, one.root / "plain" / "checkpoint-3", base_quantization=kind)
    assert by_flag.manifest["files"]["model.safetensors"] == result.manifest["files"]["model.safetensors"]
    with pytest.raises(MaterializeError, match="adapter off too") as caught:
        one.merge(verify=True, base_quantization="none" if kind == "nf4" else "nf4")
    assert caught.value.exit_code == 1


@pytest.mark.parametrize("loaded_as, more", [("float32", {}), ("float32", dict(bf16=True)), ("bfloat16", {})])
def test_the_record_allows_for_the_trainers_precision_and_fails_another_base(case, command, loaded_as, more):
    one = case(**SIZES)
    plain_trainer(one.base, one.root / "run", [RecordCallback()], load(one.base, dtype=loaded_as), **more).train()
    one.adapter = one.root / "run" / "checkpoint-3"
    report = verify(one.merge().path, logits=True).logits
    assert report["reference"] == "trainer" and report["conclusive"] and report["kl_ratio"] < 0.01
    assert "KL to the trainer's record" in command("verify", one.output, "--logits")[1]
    for options in (dict(scale=0.5), dict(target_modules="q_proj"), dict(ignore_keys=r"layers\.0\.")):
        assert one.merge(verify=True, **options).manifest["logits"]["reference"] == "peft"
    assert "cannot see" in command("verify", one.output, "--logits")[1]
    edit_tensors(
        one.base / "model.safetensors", lambda t: {k: v * (1 + 0.1 * torch.randn_like(v)) for k, v in t.items()}
    )
    with pytest.raises(MaterializeError, match="adapter off too"):
        one.merge(verify=True, accept="base-differs")


@pytest.mark.parametrize(
    "family, config, ignored",
    [
        ("llama", IA3Config(target_modules=["v_proj"], feedforward_modules=[]), r"layers\.0\."),
        ("llama", LoHaConfig(target_modules=["v_proj"]), r"layers\.0\."),
        ("llama", lora(modules_to_save=["lm_head"]), "lm_head"),
        ("qwen3_moe", lora(target_parameters=["experts.down_proj"]), "experts"),
    ],
    ids=["IA3", "LoHa", "saved head", "experts"],
)
def test_the_record_is_set_aside_only_if_a_part_of_the_model_is_ignored(case, family, config, ignored):
    one = case(family, **SIZES)
    plain_trainer(one.base, one.root / "run", [RecordCallback()], config=config).train()
    one.adapter = one.root / "run" / "checkpoint-3"
    assert one.merge(verify=True, ignore_keys=ignored).manifest["logits"]["reference"] == "peft"
    edit_tensors(one.adapter / "adapter_model.safetensors", lambda t: t | {"v_head.summary.weight": torch.ones(1, 64)})
    assert one.merge(verify=True, ignore_keys="v_head").manifest["logits"]["reference"] == "trainer"


@pytest.mark.parametrize("folder", ["run", "run/final"])
def test_the_final_save_has_the_record_of_the_checkpoint_with_its_weights(case, folder):
    one = case(initializer_range=0.2)
    stretched = load(one.base, rope_parameters=dict(rope_type="linear", factor=8.0, rope_theta=1e4))
    trainer = plain_trainer(one.base, one.root / "run", [RecordCallback()], stretched)
    trainer.train()
    one.adapter = one.root / folder
    trainer.save_model(one.adapter)
    judge_by(one, trainer.model)
    assert one.merge(strict=True, verify=True).manifest["logits"]["reference"] == "trainer" and one.error() < 0.04
    edit_tensors(one.adapter / "adapter_model.safetensors", lambda tensors: tensors[min(tensors)].mul_(2))
    assert one.merge(verify=True).manifest["logits"]["reference"] == "peft"


def classifier_run(one, model, tokenizer, callbacks):
    data = [dict(input_ids=list(range(seed, seed + 9)), labels=seed % 2) for seed in range(4, 12)]
    arguments = tf.TrainingArguments(**settings(one.root / "run", max_steps=1))
    tf.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=callbacks).train()
    one.adapter = one.root / "run" / "checkpoint-1"


@pytest.mark.parametrize("task", ["SEQ_CLS", None])
def test_a_classifier_whose_head_went_unsaved(case, task):
    one = case()
    model = CLASSIFIER.from_pretrained(one.base, dtype=torch.float32)
    model.add_adapter(lora(task_type=task))
    classifier_run(one, model, tokenizer_of(one.base), [RecordCallback()])
    one.refused("LlamaForSequenceClassification", "went unsaved")
    if task:
        (one.adapter / RECORD).unlink()
        one.found("head-unsaved", "went unsaved", "The output is a LlamaForCausalLM")


def test_a_classifier_is_checked_with_its_new_padding_token(case):
    one = case(pad_token_id=None)
    model, tokenizer = CLASSIFIER.from_pretrained(one.base, dtype=torch.float32), tokenizer_of(one.base)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model.resize_token_embeddings(len(tokenizer))
    classifier_run(one, get_peft_model(model, lora(task_type="SEQ_CLS")), tokenizer, [RecordCallback()])
    assert abs(one.merge(strict=True, verify=True, dtype="float32").manifest["logits"]["kl_ratio"]) < 1e-6


def test_a_stage_that_was_merged_in_memory_must_be_given(trained):
    first, moved = trained.adapter, trained.live_model.merge_and_unload()
    plain_trainer(trained.base, trained.root / "run", [RecordCallback(prompts=[words(1, 30)])], moved).train()
    trained.adapter = trained.root / "run" / "checkpoint-3"
    assert [sample["text"] for sample in read_json(trained.adapter / RECORD)["samples"]] == [words(1, 30)]
    with pytest.raises(MaterializeError, match="earlier --adapter"):
        trained.merge()
    assert materialize(trained.base, [first, trained.adapter], verify=True, strict=True)
    (trained.adapter / "tokenizer.json").unlink()
    with pytest.raises(MaterializeError, match="tokenizer-differs"):
        materialize(trained.base, [first, trained.adapter])


@pytest.mark.slow
def test_dpo_that_continued_the_sft_adapter(trained):
    model = PeftModel.from_pretrained(load(trained.base), trained.adapter, is_trainable=True)
    trainer = trl_trainer("DPO", trained.base, trained.root / "run", [RecordCallback()], model)
    trainer.args.learning_rate = 1e-3
    trainer.train()
    first, trained.adapter = trained.adapter, trained.root / "run" / "checkpoint-3"
    judge_by(trained, trainer.model)
    assert (trained.adapter / "ref").exists() and trained.merge(strict=True, verify=True) and trained.error() < 0.04
    trained.adapter = [first, trained.adapter]
    trained.found("applied-twice", "already holds")


def test_a_compiled_model_is_recorded(case):
    one = case()
    trainer = plain_trainer(one.base, one.root / "run", [RecordCallback()])
    trainer.callback_handler.model = torch.compile(trainer.model, backend="eager")
    trainer.train()
    one.adapter = one.root / "run" / "checkpoint-3"
    assert one.merge(strict=True, verify=True).manifest["logits"]["reference"] == "trainer"


def test_dynamic_rope_is_left_as_training_had_it(case):
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)
    one = case(rope_parameters=rope, max_position_embeddings=32)
    trainer = plain_trainer(one.base, one.root / "run", [RecordCallback()])
    trainer.train()
    assert trainer.model.base_model.model.model.rotary_emb.max_seq_len_cached == 40


def test_a_record_that_fails_ends_no_run_and_a_damaged_one_is_named(case, caplog, monkeypatch):
    one = case()
    trainer = plain_trainer(one.base, one.root / "run", [RecordCallback()])
    trainer.model.base_model.model.lm_head.register_forward_pre_hook(
        lambda *_: None if torch.is_grad_enabled() else 1 / 0
    )
    assert trainer.train().global_step == 3 and caplog.text.count("gets no logits: ZeroDivisionError") == 3
    one.adapter = one.root / "run" / "checkpoint-3"
    assert read_json(one.adapter / RECORD)["fingerprints"]
    assert one.merge(strict=True, verify=True).manifest["logits"]["reference"] == "peft"
    (one.adapter / RECORD).write_text('{"schema": "materialize_record_v1"}')
    one.found("unreadable-settings", RECORD, "was not used")


@pytest.mark.slow
def test_sentence_transformers(case):
    need(importlib.util.find_spec("sentence_transformers"), "sentence-transformers")
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses, modules

    def make(base, folder, callbacks):
        layers = [modules.Transformer(str(base)), modules.Pooling(32, "cls"), modules.Dense(32, 8)]
        model = st.SentenceTransformer(modules=layers, device="cpu", prompts={"query": "t9 "}).float()
        model.add_adapter(lora(target_modules=["query", "value"], task_type="FEATURE_EXTRACTION"))
        data = Dataset.from_dict({name: [words(seed + len(name)) for seed in range(8)] for name in ("a", "bb")})
        arguments = st.SentenceTransformerTrainingArguments(**settings(folder))
        loss = losses.MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, arguments, data, loss=loss, callbacks=callbacks)

    one = case("bert", initializer_range=0.2)
    tf.BertModel.from_pretrained(one.base, dtype=torch.float32).save_pretrained(one.base)
    tokenizer_of(one.base).save_pretrained(one.base)
    live, texts = with_and_without_a_record(one, make).model, [words(seed, 3 + seed) for seed in range(4)]
    result = one.merge(strict=True, verify=True)
    assert result.manifest["logits"]["reference"] == "trainer"
    loaded = st.SentenceTransformer(str(one.output), device="cpu")
    torch.testing.assert_close(*(model.encode(texts, prompt_name="query") for model in (loaded, live)))
