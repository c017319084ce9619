"""support/release-75b1152-merges is that commit's own output. Its base's folder also holds a card and data."""

# ruff: noqa: F811 (fixtures are imported)
import json
import shutil
from pathlib import Path

import pytest
from support.buckets import s3, s3_server  # noqa: F401
from support.cases import cli, codes, read_json, snapshot

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.merge.cache.entries import list_entries

MANIFEST = "merge_manifest.json"
NEEDLESS = {"train.jsonl", "wandb.env"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    root = shutil.copytree(Path(__file__).parents[1] / "support" / "release-75b1152-merges", tmp_path / "stored")
    monkeypatch.chdir(root)
    monkeypatch.setenv("MATERIALIZE_CACHE", str(root / "cache"))
    return root


def model_in(folder, without=()):
    return {name: digest for name, digest in snapshot(folder).items() if name not in {MANIFEST, *without}}


def removed(result):
    [note] = [finding for finding in result.findings if finding.code == "files-removed"]
    return set(note.message.rpartition(": ")[2].split(", "))


@pytest.mark.parametrize(
    "folder, inputs, needless",
    [
        ("merge", {"adapter": "run/checkpoint-2"}, NEEDLESS),
        ("pissa-merge", {"adapter": "pissa"}, NEEDLESS),
        ("whole", {"model": "tuned"}, {*NEEDLESS, "args.json"}),
    ],
)
def test_a_merge_stays_a_hit_and_loses_what_is_not_the_model(stored, folder, inputs, needless):
    assert verify(folder)
    expected = model_in(folder, needless)
    (stored / "base" / "train.jsonl").write_text("more data")
    assert materialize("base", **inputs, output=folder, dry_run=True).cached
    assert needless <= snapshot(folder).keys()

    result = materialize("base", **inputs, output=folder, strict=True)
    assert result.cached and removed(result) == needless
    assert model_in(folder) == expected == model_in(materialize("base", **inputs, output="again").path)
    assert verify(folder).manifest["files"].keys() == expected.keys()
    again = materialize("base", **inputs, output=folder)
    assert again.cached and "files-removed" not in codes(again)


def test_its_record_and_extra_weights_still_check_a_merge():
    assert (
        verify("merge", logits=True, base="base", adapter="run/checkpoint-2", strict=True).logits["reference"]
        == "trainer"
    )


def test_a_copy_that_the_user_has_edited_is_theirs(stored):
    (stored / "merge" / "train.jsonl").write_text("mine")
    assert removed(materialize("base", "run/checkpoint-2", "merge")) == {"wandb.env"}
    assert (stored / "merge" / "train.jsonl").read_text() == "mine"
    assert verify("merge")


def test_a_cache_entry_is_found_under_its_old_key(stored):
    [entry] = list_entries()
    hit = materialize("base", "run/checkpoint-1")
    assert hit.cached and hit.path == entry.path and removed(hit) == NEEDLESS
    assert not materialize("base", "run/checkpoint-2").cached
    (entry.path / "model.safetensors").unlink()
    rebuilt = materialize("base", "run/checkpoint-1")
    assert not rebuilt.cached and verify(rebuilt.path) and len(list_entries()) == 2


def test_a_blend_stays_a_hit(command):
    assert json.loads(command("blend", "base", "whole", "blend", "--json")[1])["cached"]
    assert not NEEDLESS & snapshot("blend").keys()


@pytest.mark.parametrize(
    "folder, adapter, code, flags",
    [
        ("fisher-merge", "fisher", "weights-unknown", {"ignore_file": "fisher.pt"}),
        ("next-door-merge", "project/my_lora", "tokenizer-unknown", {"tokenizer": "base"}),
    ],
)
def test_a_merge_that_guessed_is_refused_and_then_rebuilt_without_overwrite(folder, adapter, code, flags):
    with pytest.raises(MaterializeError, match=code):
        materialize("base", adapter, folder)
    result = materialize("base", adapter, folder, **flags)
    assert not result.cached and removed(result) == NEEDLESS
    assert model_in(folder) == model_in(materialize("base", "plain", "right").path)


def test_a_merge_that_guessed_right_stays_a_hit_once_the_flag_says_so():
    assert materialize("base", "fisher", "fisher-merge", extra_weights="fisher.pt").cached
    assert materialize("base", "project/my_lora", "next-door-merge", tokenizer="project/tokenizer").cached


def test_another_merge_still_needs_overwrite_and_the_difference_is_named():
    with pytest.raises(MaterializeError, match=r"the adapter's weights file differs(?s:.*)--overwrite"):
        materialize("base", "run/checkpoint-1", "merge")
    with pytest.raises(MaterializeError, match="--dtype was auto and is float32 now"):
        materialize("base", "run/checkpoint-2", "merge", dtype="float32")


@pytest.mark.slow
def test_an_output_in_a_bucket(stored, s3):
    url = s3.put(stored / "bucket", f"{s3.url}/out")
    s3.write(f"{url}/README.md", b"my card")
    results = [materialize("base", "plain", url) for _ in range(2)]
    assert [result.cached for result in results] == [True, True] and removed(results[0]) == NEEDLESS
    files = s3.files(url)
    assert files.keys() == snapshot("bucket").keys() - NEEDLESS and files["README.md"] == b"my card"
    assert json.loads(files[MANIFEST])["input_versions"] == read_json(f"bucket/{MANIFEST}")["input_versions"]
    materialize("base", "plain", f"{s3.url}/new")
    assert s3.files(f"{s3.url}/new").keys() == files.keys()


@pytest.mark.slow
def test_an_output_on_the_hub(stored, hub):
    hub.add("me/merged", stored / "whole")
    flags = ["--base", "base", "--model", "tuned", "--json", "--push-to"]
    done = cli(*flags, "me/merged", env=hub.env)
    assert json.loads(done.stdout)["cached"] and "history" in done.stderr
    assert hub.repos["me/merged"].files.keys() == snapshot("whole").keys() - {*NEEDLESS, "args.json"}
    assert json.loads(cli(*flags, "me/merged", env=hub.env).stdout)["cached"]
    assert cli(*flags, "me/new", env=hub.env).returncode == 0
    assert not hub.repos["me/new"].files.keys() & {*NEEDLESS, "args.json"}
