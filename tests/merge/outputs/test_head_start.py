"""A first merge writes a guessed plan while it learns the real one."""

import pytest
import torch
from support.cases import edit_json, edit_tensors, lora, snapshot

from peft_materialize import MaterializeError, materialize
from peft_materialize.merge.outputs.head_start import HeadStart
from peft_materialize.merge.planning import operation


@pytest.fixture
def taken(monkeypatch):
    """Every base counts as large. Lists, for each head start, whether its shards were used."""
    monkeypatch.setattr(operation, "_SLOW_TO_HASH", 0)
    outcomes, take = [], HeadStart.take
    monkeypatch.setattr(HeadStart, "take", lambda *given: outcomes.append(take(*given)) or outcomes[-1])
    return outcomes


def without_a_head_start(one, **options):
    (folder := one.root / "plain").mkdir()
    return materialize(one.base, one.adapter, folder, **options).manifest


@pytest.mark.parametrize("in_cache", [False, True])
@pytest.mark.parametrize("scale", [1, 0.002])
def test_it_gives_the_same_merge(case, taken, cache, in_cache, scale):
    one = case("llama_tied", hidden_size=256).train(lora(use_rslora=True, alpha_pattern={"v_proj": 3}))
    options = dict(max_shard_size="60kB", scale=scale)
    result = materialize(one.base, one.adapter, None if in_cache else one.output, **options)
    assert [bool(shards) for shards in taken] == [True]
    expected = without_a_head_start(one, **options)
    assert (result.manifest["files"], result.manifest["tensors"]) == (expected["files"], expected["tensors"])
    assert snapshot(result.path).items() > {name: file["sha256"] for name, file in expected["files"].items()}.items()
    assert not [*one.root.glob(".materialize-*"), *cache.glob("merges-v1/.*")]


def test_a_wrong_guess_is_not_used(case, taken):
    """GPT-2's square matrices fit the guess's shapes, but are transposed."""
    one = case("gpt2").train(lora(target_modules=["attn.c_proj"], fan_in_fan_out=True))
    one.merge()
    assert taken == [None]
    assert one.error() < 0.04


def test_a_refusal_leaves_nothing(trained, taken):
    edit_json(trained.adapter_config, target_modules=["q_proj", "v_proj", "k_proj"])
    trained.refused("no weights", output=trained.root / "new" / "parents" / "output")


def test_an_error_while_writing_is_the_merges_own(trained, taken):
    edit_tensors(trained.adapter_file, lambda tensors: tensors[min(tensors)].fill_(torch.nan))
    with pytest.raises(MaterializeError, match="diverged"):
        trained.merge()
    assert sorted(path.name for path in trained.root.iterdir()) == ["adapter", "base"]
