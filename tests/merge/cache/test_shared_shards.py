"""The checkpoints of a run share the shards that they leave alone."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.cases import snapshot

from peft_materialize import materialize, verify
from peft_materialize.common.files import digests
from peft_materialize.common.files import disk as files
from peft_materialize.merge.cache import shared_shards
from peft_materialize.merge.cache.entries import disk_usage, list_entries
from peft_materialize.merge.checks import hashes


def merge(one, scale, **options):
    return materialize(one.base, one.adapter, scale=scale, **{"max_shard_size": "12kB"} | options)


def shared(first, second):
    return [path for path in sorted(first.path.iterdir()) if path.samefile(second.path / path.name)]


def overwrite_last_byte(path, byte):
    """Damage a file, and keep its size and mtime."""
    status = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(byte)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def on_disk(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())


@pytest.fixture(autouse=True)
def without_reflinks(monkeypatch):
    monkeypatch.setattr(shared_shards, "_reflink", lambda source, target: source.stat() and False)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_only_what_changed_is_written_again(trained, command, cache, dtype):
    first, second = (merge(trained, scale, dtype=dtype) for scale in (1, 2))
    common = {path.name for path in shared(first, second)}
    places = json.loads((second.path / "model.safetensors.index.json").read_text())["weight_map"]
    assert {name for name, shard in places.items() if shard not in common} == second.manifest["tensors"].keys()
    assert all(not (first.path / name).stat().st_mode & 0o222 for name in common) and verify(second.path)
    listed = json.loads(command("cache", "list", "--json")[1])
    assert listed["size"] == on_disk(cache / "merges-v1") < sum(entry["size"] for entry in listed["entries"])
    assert listed["entries"][0]["own_size"] == listed["size"] - listed["entries"][1]["size"]

    own = merge(trained, 2, dtype=dtype, output=trained.output)
    assert own.manifest["files"] == second.manifest["files"]
    assert all(
        path.stat().st_nlink == 1 and path.stat().st_mode & 0o200
        for path in [*own.path.iterdir(), *trained.base.iterdir()]
    )


def test_another_base_shares_nothing_and_one_shard_stays_one(trained):
    first, file = merge(trained, 1), trained.base / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-2] + b"\0\0")
    assert shared(first, merge(trained, 1)) == []
    assert [name for name in merge(trained, 1, max_shard_size=None).manifest["files"] if "model" in name] == [
        "model.safetensors"
    ]


def test_removing_an_entry_harms_no_other_and_frees_the_last_copy(trained, command, cache, monkeypatch):
    first, second = (merge(trained, scale) for scale in (1, 2))
    assert command("cache", "remove", first.manifest["key"])[0] == 0 and verify(second.path)
    hashed, hash_file = [], digests.LocalFile.hash
    monkeypatch.setattr(
        digests.LocalFile, "hash", lambda self, *more: (hashed.append(self.path), hash_file(self, *more))[1]
    )
    assert shared(second, merge(trained, 3)) and not [path for path in hashed if path.is_relative_to(cache)]
    command("cache", "prune", "--max-size", "0")
    assert not list((cache / "shards-v1").iterdir()) and not list((cache / "merges-v1").iterdir())


def test_a_damaged_shard_does_not_spread_though_its_size_and_mtime_are_kept(trained):
    first, second = (merge(trained, scale) for scale in (1, 2))
    damaged, *sound = shared(first, second)
    overwrite_last_byte(damaged, b"\x7f")
    third = merge(trained, 3)
    assert verify(third.path) and shared(first, third) == sound
    assert not merge(trained, 1, rehash=True).cached and verify(first.path)


def test_the_budget_and_the_free_space_count_real_bytes(trained, monkeypatch, caplog):
    merge(trained, 1), merge(trained, 2)
    two = disk_usage(list_entries())
    added = two - list_entries()[0].size
    monkeypatch.setenv("MATERIALIZE_CACHE_MAX_SIZE", str(two + added + 1000))
    monkeypatch.setattr(files.shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 0, added))
    assert [merge(trained, scale) and len(list_entries()) for scale in (3, 4)] == [3, 3] and not caplog.text


def test_prune_clears_what_a_kill_left_and_notes_of_files_that_are_gone(trained, command, cache, monkeypatch):
    monkeypatch.setattr(digests, "REMEMBER_FROM", 0)
    monkeypatch.setattr(digests, "_SETTLE_NS", 0)
    whole, cut, with_results = (merge(trained, scale).path for scale in (1, 2, 3))
    (cut / "merge_manifest.json").unlink(), (with_results / "merge_manifest.json").unlink()
    (with_results / "scores.json").write_text("mine")
    (cache / "digests-v1" / ".0123456789abcdef.tmp").touch()
    shutil.rmtree(trained.adapter)
    assert command("cache", "prune")[0] == 0 and verify(whole) and not cut.exists()
    assert snapshot(with_results).keys() == {"scores.json"}
    noted = {json.loads(path.read_text()).get("path", "") for path in (cache / "digests-v1").iterdir()}
    assert set(map(str, trained.base.iterdir())) <= noted and not [path for path in noted if "adapter" in path]
    assert list((cache / "layouts-v1").iterdir())
    command("cache", "prune", "--older-than", "0s")
    assert not list((cache / "layouts-v1").iterdir())


@pytest.mark.parametrize("large_from", [0, 1 << 20])
def test_no_entry_that_shares_a_patched_shard_is_a_hit(trained, monkeypatch, large_from):
    monkeypatch.setattr(hashes, "REMEMBER_FROM", large_from)
    first, second = merge(trained, 1), merge(trained, 2)
    shard = shared(first, second)[0]
    overwrite_last_byte(shard, b"\x55")
    results = [merge(trained, scale) for scale in (2, 1)]
    assert [result.cached for result in results] == [False, False]
    assert all(verify(result.path) for result in results)


def test_sharing_a_shard_does_not_make_a_hit_read_it(trained, monkeypatch):
    monkeypatch.setattr(hashes, "REMEMBER_FROM", 0)
    first, second = merge(trained, 1), merge(trained, 2)
    read, original = [], digests.LocalFile.hash
    monkeypatch.setattr(digests.LocalFile, "hash", lambda file, *more: read.append(file.path) or original(file, *more))
    assert merge(trained, 1).cached
    assert not {*read} & {*shared(first, second)}


KILLED_PRUNE = """
import os, shutil
from peft_materialize.merge.cache import entries, pruning
def die(*arguments):
    os._exit(9)
{}
pruning.prune(0, None)
"""


@pytest.mark.parametrize(
    "moment",
    ["shutil.rmtree = die", "real = entries.remove_folders; entries.remove_folders = lambda own, _: real(own, die)"],
    ids=["while deleting", "after moving aside"],
)
def test_the_next_prune_frees_what_a_killed_one_left(trained, command, cache, moment):
    merge(trained, 1), merge(trained, 2)
    assert subprocess.run([sys.executable, "-c", KILLED_PRUNE.format(moment)]).returncode == 9
    os.link(next(cache.glob("shards-v1/" + "?" * 64)), cache / "shards-v1" / ".0123456789abcdef.tmp")
    assert command("cache", "prune", "--max-size", "0")[0] == 0
    assert [*(cache / "merges-v1").iterdir(), *(cache / "shards-v1").iterdir()] == []


def test_an_output_takes_the_digests_of_unchanged_shards_from_an_earlier_copy(trained, cache):
    merge(trained, 1, output=trained.root / "first")
    notes = list((cache / "digests-v1").iterdir())
    assert len(notes) > 1
    notes[0].write_text(json.dumps(json.loads(notes[0].read_text()) | {"sha256": "0" * 64}))
    assert verify(merge(trained, 2, output=trained.root / "second").path)
