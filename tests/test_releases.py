"""What earlier releases stored. support/release-cf01df3 is that commit's own output, for a run of Trainer."""

import json
import shutil
from pathlib import Path

import pytest
from support.cases import read_json, snapshot

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.merge.cache.entries import list_entries

MANIFEST = "merge_manifest.json"
EVALUATE = ["sh", "-c", 'echo "{\\"score\\": 0.5}" > {results}/metrics.json']


@pytest.fixture
def stored(tmp_path, monkeypatch):
    root = shutil.copytree(Path(__file__).parent / "support" / "release-cf01df3", tmp_path / "stored")
    monkeypatch.chdir(root)
    monkeypatch.setenv("MATERIALIZE_CACHE", str(root / "cache"))
    return root


def lasting(manifest):
    """Without what tells where, when and with which libraries it was built."""
    passing = ("options", "created", "versions", "base_model", "adapter", "adapters", "a", "b")
    return {name: value for name, value in manifest.items() if name not in passing}


def test_a_merge_is_whole_a_hit_and_what_we_build_today(stored, command):
    manifest, before = read_json(stored / "merge" / MANIFEST), snapshot(stored / "merge")
    assert verify("merge", logits=True, base="base", adapter="run/checkpoint-2").manifest.items() >= manifest.items()
    hit = materialize("base", "run/checkpoint-2", "merge")
    assert hit.cached and hit.manifest.items() >= manifest.items() and snapshot(stored / "merge") == before
    assert lasting(manifest).items() <= lasting(materialize("base", "run/checkpoint-2", "again").manifest).items()
    assert command("report", "merge", "--output", "merge.html")[0] == 0


def test_a_blend_is_whole_a_hit_and_what_we_build_today(stored, command):
    manifest = read_json(stored / "blend" / MANIFEST)
    assert verify("blend").manifest.items() >= manifest.items()
    hit, again = (
        json.loads(command("blend", "base", "merge", output, "--alpha", "0.25", "--json")[1])
        for output in ("blend", "again")
    )
    assert hit["cached"] and hit["manifest"].items() >= manifest.items()
    assert lasting(manifest).items() <= lasting(again["manifest"]).items()


def test_a_cache_is_listed_hit_and_pruned(stored, command):
    [entry] = list_entries()
    hit = materialize("base", "run/checkpoint-1")
    assert hit.cached and hit.path == entry.path and verify(entry.path)
    assert command("cache", "prune", "--max-size", "0")[1] == f"removed {entry.key}\n"


def test_a_sweep_is_not_evaluated_again(stored, command):
    rows = read_json(stored / "results" / "sweep.json")["checkpoints"]
    flags = ["--base", "base", "--checkpoints", "run", "--results", "results", "--include-base", "--json"]
    code, out, err = command("sweep", *flags, "--", *EVALUATE)
    assert code == 0 and err.count("done earlier") == 3
    rows = [{key: row[key] for key in row.keys() - {"identity", "setup", "unfreed"}} for row in rows]
    assert all(old.items() <= new.items() for old, new in zip(rows, json.loads(out)["checkpoints"], strict=True))
    assert command("report", "results", "--output", "sweep.html")[0] == 0


def test_a_merge_that_is_now_corrected_is_rebuilt_around_a_harnesss_files(stored):
    (stored / "long-context-merge" / "scores.json").write_text("mine")
    with pytest.raises(MaterializeError, match="logits differ"):
        verify("long-context-merge", logits=True, base="base", adapter="long-context", tolerance=1e-5)
    assert [materialize("base", "long-context", "long-context-merge").cached for _ in range(2)] == [False, True]
    assert read_json("long-context-merge/config.json")["rope_parameters"]["factor"] == 4
    assert (stored / "long-context-merge" / "scores.json").read_text() == "mine"


def test_the_truncation_in_an_old_merge_is_corrected_under_the_same_key(stored):
    old = read_json(stored / "truncated-merge" / MANIFEST)
    assert read_json("truncated-merge/tokenizer.json")["truncation"]
    assert verify("truncated-merge", logits=True, base="base", adapter="truncated")
    result = materialize("base", "truncated", "truncated-merge", strict=True)
    assert not result.cached and result.manifest["key"] == old["key"]
    assert read_json("truncated-merge/tokenizer.json")["truncation"] is None


def test_an_old_merges_warnings_are_worked_out_afresh(stored):
    assert read_json(stored / "ppo-merge" / MANIFEST)["warnings"] == []
    with pytest.raises(MaterializeError, match="value_head"):
        materialize("base", "ppo", "ppo-merge", strict=True)
    with pytest.raises(MaterializeError, match="value_head"):
        verify("ppo-merge", logits=True, base="base", adapter="ppo", strict=True)
    assert (
        materialize("base", "ppo", "ppo-merge").cached
        and materialize("base", "run/checkpoint-2", "merge", strict=True).cached
    )
