"""The served model stops at the end of its turn, and can pad a batch."""

import pytest
import torch
import transformers as tf
from support.cases import codes, edit_json
from support.tiny_models import VOCAB

from peft_materialize import materialize

END_OF_TURN = 7


def save_tokenizer(one, folder, closing, **roles):
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}" + closing + "\n{% endfor %}"
    tokenizer = tf.AutoTokenizer.from_pretrained(one.base, chat_template=template)
    tokenizer.add_special_tokens({"eos_token": "t2", "additional_special_tokens": [f"t{END_OF_TURN}"]} | roles)
    tokenizer.save_pretrained(folder)


def stops(folder):
    return set(torch.tensor(tf.GenerationConfig.from_pretrained(folder).eos_token_id).flatten().tolist())


def test_the_token_that_closes_a_turn_stops_the_model(trained):
    save_tokenizer(trained, trained.base, "t7")
    assert stops(trained.found("stop-token-added", "t7").path) == {2, END_OF_TURN}


def test_a_full_model_and_a_combination_stop_there_too(trained):
    save_tokenizer(trained, trained.base, "t7")
    combined = materialize(trained.base, [trained.adapter] * 2, combine="mean")
    trained.live_model.merge_and_unload().save_pretrained(trained.root / "full")
    full = materialize(trained.base, model=trained.root / "full")
    for result in (combined, full):
        assert codes(result) == ["stop-token-added"]
        assert stops(result.path) == {2, END_OF_TURN}


@pytest.mark.parametrize("closing", ["{{ eos_token }}", "t2", "t7 t2", "t9", ""])
def test_a_turn_that_stops_already_or_ends_in_plain_text_changes_nothing(trained, closing):
    save_tokenizer(trained, trained.base, closing)
    result = trained.merge()
    assert codes(result) == []
    assert stops(result.path) == {2}


def test_a_stop_token_that_the_generation_settings_list_is_enough(trained):
    save_tokenizer(trained, trained.base, "t7")
    edit_json(trained.base / "generation_config.json", eos_token_id=[2, END_OF_TURN])
    assert codes(trained.merge()) == []


@pytest.mark.parametrize("pad_of_base, expected", [({"pad_token": "t0"}, 0), ({}, 2)])
def test_a_new_pad_token_without_a_row_gives_way_to_one_that_has(trained, pad_of_base, expected):
    save_tokenizer(trained, trained.base, "t2", **pad_of_base)
    save_tokenizer(trained, trained.adapter, "t2", pad_token="<pad>")
    assert tf.AutoTokenizer.from_pretrained(trained.adapter).pad_token_id == VOCAB
    output = trained.found("pad-token-replaced", "<pad>", f"t{expected}").path
    batch = tf.AutoTokenizer.from_pretrained(output).pad({"input_ids": [[5, 6], [5]]}, return_tensors="pt")
    assert expected in batch.input_ids[1]
    assert trained.load(output)(**batch).logits.isfinite().all()
