"""The logit check of a model that is too large to hold, and of a full fine-tune."""

import pytest
import transformers as tf
from support.cases import edit_tensors, lora
from support.trainers import load, plain_trainer, settings

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.merge.checks import logits, memory
from peft_materialize.trainer import RecordCallback


@pytest.fixture
def by_layer(monkeypatch):
    monkeypatch.setattr(memory, "_BY_LAYER_FROM", 0)
    monkeypatch.delattr(logits, "load_model")


@pytest.mark.parametrize(
    "family, targets",
    [
        ("llama", "all-linear"),
        ("llama_tied", ["q_proj"]),
        ("gpt2", ["c_attn"]),
        ("gemma2", ["q_proj"]),
        ("mixtral", ["q_proj"]),
        ("gpt_oss", ["q_proj"]),
        ("gemma3", r".*language_model.*q_proj"),
        ("qwen3_5", ["q_proj"]),
    ],
)
def test_a_layer_at_a_time_gives_the_figures_of_the_whole_model(case, request, family, targets):
    one = case(family).train(lora(target_modules=targets))
    whole = verify(one.merge(scale=0.5).path, logits=True).logits
    request.getfixturevalue("by_layer")
    figures = verify(one.output, logits=True).logits
    for name in ("kl", "base_kl", "top1_agreement", "positions"):
        assert figures[name] == pytest.approx(whole[name], rel=0.02), name


@pytest.mark.parametrize("more", [{}, dict(bf16=True)])
def test_it_holds_the_files_to_a_record(case, by_layer, more):
    one = case(hidden_size=64)
    plain_trainer(one.base, one.root / "run", [RecordCallback()], **more).train()
    one.adapter = one.root / "run/checkpoint-3"
    assert one.merge(verify=True).manifest["logits"]["reference"] == "trainer"
    edit_tensors(one.adapter / "adapter_model.safetensors", lambda all: {k: v * 1.5 for k, v in all.items()})
    with pytest.raises(MaterializeError, match="do not give the model"):
        one.merge(verify=True)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_full_fine_tune_is_held_to_its_record(case, request, is_large):
    one, tokens = case(), list(range(40))
    if is_large:
        request.getfixturevalue("by_layer")
    arguments, data = tf.TrainingArguments(**settings(one.root / "run")), [dict(input_ids=tokens, labels=tokens)] * 6
    tf.Trainer(load(one.base), arguments, train_dataset=data, callbacks=[RecordCallback()]).train()
    last, options = one.root / "run/checkpoint-3", dict(verify=True, dtype="bfloat16")
    result = materialize(one.base, model=last, **options)
    assert result.manifest["logits"]["kl_ratio"] < 0.01
    assert verify(result.path, logits=True).logits == result.manifest["logits"]
    (one.root / "run/checkpoint-1/model.safetensors").replace(last / "model.safetensors")
    with pytest.raises(MaterializeError, match="differ from the trainer's"):
        materialize(one.base, model=last, **options)
    (last / "materialize_record.json").unlink()
    with pytest.raises(MaterializeError, match="without a trainer's record"):
        materialize(one.base, model=last, **options)
