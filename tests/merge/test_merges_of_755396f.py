"""support/release-755396f is that commit's own output for a run of Trainer, but for the folder in its paths."""

import json
import shutil
from pathlib import Path

import pytest
from support.cases import codes, read_json, snapshot

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.merge.cache.entries import list_entries

MANIFEST = "merge_manifest.json"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    root = shutil.copytree(Path(__file__).parents[1] / "support" / "release-755396f", tmp_path / "stored")
    monkeypatch.chdir(root)
    monkeypatch.setenv("MATERIALIZE_CACHE", str(root / "cache"))
    return root


def test_an_ordinary_merge_is_a_hit_and_what_we_build_today():
    before, manifest = snapshot("merge"), read_json(f"merge/{MANIFEST}")
    assert materialize("base", "run/checkpoint-2", "merge", strict=True).cached
    assert snapshot("merge") == before
    again = materialize("base", "run/checkpoint-2", "again").manifest
    assert (again["key"], again["files"]) == (manifest["key"], manifest["files"])


def test_its_record_still_checks_a_merge():
    result = verify("merge", logits=True, base="base", adapter="run/checkpoint-2", strict=True)
    assert result.logits["reference"] == "trainer"


def test_a_cache_with_shared_shards_is_hit_shared_further_and_pruned(stored, command):
    assert len(list_entries()) == 2
    assert materialize("base", "run/checkpoint-1", max_shard_size="4kB").cached
    new = materialize("base", "run/checkpoint-1", max_shard_size="4kB", scale=0.5)
    assert (new.path / min(name for name in new.manifest["files"] if name.startswith("model-"))).stat().st_nlink > 1
    assert verify(new.path)
    assert command("cache", "prune", "--max-size", "0")[0] == 0
    assert [*(stored / "cache/merges-v1").iterdir(), *(stored / "cache/shards-v1").iterdir()] == []


def test_its_notes_on_a_large_tokenizer_are_used(stored):
    tokenizer, notes = stored / "run/checkpoint-1/tokenizer.json", snapshot("cache/tokenizers-v1")
    tokenizer.write_text(tokenizer.read_text().ljust(1 << 20))
    result = materialize("base", "run/checkpoint-1", "large", strict=True)
    assert notes.items() <= snapshot("cache/tokenizers-v1").items()
    assert read_json(result.path / "tokenizer.json") == read_json("merge/tokenizer.json")


def test_a_merge_that_lost_its_change_is_refused_and_then_rebuilt():
    with pytest.raises(MaterializeError, match="change-lost"):
        verify("faint-merge")
    results = [materialize("base", "run/checkpoint-2", "faint-merge", scale=0.002) for _ in range(2)]
    assert [result.cached for result in results] == [False, True]
    assert results[0].manifest["delta_kept"] > 0.8


def test_a_merge_that_was_asked_to_round_to_nearest_needs_no_overwrite():
    before = snapshot("faint-merge")["model.safetensors"]
    result = materialize("base", "run/checkpoint-2", "faint-merge", scale=0.002, rounding="nearest")
    assert codes(result) == ["rounding-loss"]
    assert snapshot("faint-merge")["model.safetensors"] == before


def test_a_warning_that_is_now_a_refusal_is_one_for_a_stored_merge_too(command):
    for words in (["verify"], ["--base", "merge", "--adapter", "run/checkpoint-2", "--output"]):
        code, out, _ = command(*words, "doubled-merge", "--json")
        assert (code, [one["code"] for one in json.loads(out)["findings"]]) == (1, ["applied-twice"])
    assert materialize("merge", "run/checkpoint-2", "doubled-merge", accept="applied-twice").cached


def test_a_setting_that_was_only_warned_of_is_carried_over_without_overwrite():
    assert not materialize("base", "relu", "relu-merge", strict=True).cached
    assert read_json("relu-merge/config.json")["hidden_act"] == "relu"


def test_another_checkpoint_still_needs_overwrite():
    with pytest.raises(MaterializeError, match="--overwrite"):
        materialize("base", "run/checkpoint-1", "merge")
